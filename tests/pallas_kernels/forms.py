"""The XLA versions have one form for a CPU and one for a GPU. Both run here."""

import contextlib

import jax
import pytest

from pallas_kernels import dispatch


@contextlib.contextmanager
def gpu_forms():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_takes_cpu_forms", lambda: False)
        jax.clear_caches()
        yield
    jax.clear_caches()

"""The XLA versions have one form for a CPU and one for a GPU. Both run here."""

import contextlib
import sys

import jax
import pytest

from pallas_kernels import dispatch


@contextlib.contextmanager
def gpu_forms():
    with pytest.MonkeyPatch.context() as patch:
        for module in list(sys.modules.values()):
            if module is not dispatch and getattr(module, "__dict__", {}).get("on_cpu") is dispatch.on_cpu:
                patch.setattr(module, "on_cpu", lambda: False)
        jax.clear_caches()
        yield
    jax.clear_caches()

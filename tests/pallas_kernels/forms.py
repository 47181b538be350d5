"""Each op has a kernel and an XLA version, which has one form for a CPU and one for a GPU. All run here."""

import contextlib

import jax
import pytest

from pallas_kernels import dispatch
from tests.interpreter import needs_pallas, race_free

both_versions = pytest.mark.parametrize(
    "kernels", ["xla", pytest.param("pallas", marks=[pytest.mark.interpreted, needs_pallas])]
)


def running(kernels):
    return race_free() if kernels == "pallas" else contextlib.nullcontext()


@contextlib.contextmanager
def gpu_forms():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_takes_cpu_forms", lambda: False)
        jax.clear_caches()
        yield
    jax.clear_caches()

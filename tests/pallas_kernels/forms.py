"""Each op has Hopper and CPU kernels, and an XLA version with one form for a CPU and one for a GPU. All run here."""

import contextlib

import jax
import pytest

from pallas_kernels import dispatch
from pallas_kernels.native import library
from tests.interpreter import needs_pallas, race_free

_COMPILED = library.best_target() and library.library_path(library.best_target()).exists()
needs_native = pytest.mark.skipif(not _COMPILED, reason="the CPU kernels are not compiled")
NATIVE = pytest.param("auto", id="native", marks=needs_native)
every_version = pytest.mark.parametrize(
    "kernels",
    [
        "xla",
        NATIVE,
        pytest.param("pallas", marks=[pytest.mark.interpreted, needs_pallas]),
    ],
)


def running(kernels):
    return race_free() if kernels == "pallas" else contextlib.nullcontext()


def gpu_forms():
    return _never(dispatch, "_takes_cpu_forms")


def cpu_forms():
    """As if the CPU kernels had not been compiled."""
    return _never(library, "available")


@contextlib.contextmanager
def _never(module, question):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, question, lambda: False)
        jax.clear_caches()
        yield
    jax.clear_caches()

import contextlib

import pytest

from pallas_kernels.common import compat
from tests.pallas_kernels.forms import cpu_forms, gpu_forms


@pytest.fixture(autouse=True)
def _any_cpu(monkeypatch):
    """Whatever the machine, the CPU's bfloat16 products are tested on a new JAX and its float32 ones on 0.10."""
    monkeypatch.setattr(compat, "multiplies_bfloat16", lambda: not compat.UPCASTS_BFLOAT16)


@pytest.fixture(params=["native", "for a CPU", "for a GPU"])
def forms(request):
    with {"native": contextlib.nullcontext, "for a CPU": cpu_forms, "for a GPU": gpu_forms}[request.param]():
        yield

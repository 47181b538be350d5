import contextlib

import pytest

from tests.kernels.forms import gpu_forms


@pytest.fixture(params=["for a CPU", "for a GPU"])
def forms(request):
    with gpu_forms() if request.param == "for a GPU" else contextlib.nullcontext():
        yield

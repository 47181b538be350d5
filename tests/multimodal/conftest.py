import pytest

from tests import tiny_vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return tiny_vision.write_checkpoint(tmp_path_factory.mktemp("seeing"))

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A softmax layer between two lightning ones, the last of which decays too slowly for bfloat16."""
    folder = tmp_path_factory.mktemp("hybrid")
    return tiny.write_checkpoint(folder, "hybrid", num_hidden_layers=3, attn_type_list=[0, 1, 0])


@pytest.fixture(scope="session")
def m2(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("m2"), "m2", num_hidden_layers=1)

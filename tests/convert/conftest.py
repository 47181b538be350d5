import shutil

import pytest

from convert import convert_checkpoint
from tests import tiny


@pytest.fixture(scope="session")
def fp8_folders(tmp_path_factory):
    """The FP8 model in both formats, not to be changed."""
    root = tmp_path_factory.mktemp("fp8")
    source = tiny.write_checkpoint(root / "hf", "m2-fp8")
    return {"hf": source, "orbax": convert_checkpoint(source, root / "orbax")}


@pytest.fixture
def converted(fp8_folders, tmp_path):
    """An Orbax folder for the test to spoil."""
    return shutil.copytree(fp8_folders["orbax"], tmp_path / "converted")

"""Checkpoints in object storage. Every URL here is opened only while the stand-in's variables are set."""

import jax
import numpy as np
import pytest
import tensorstore

from convert import CheckpointError, convert_checkpoint, export_checkpoint, open_checkpoint
from convert.metadata import open_metadata
from convert.orbax.buckets import kvstore_spec
from tests import bucket, tiny
from tests.training.helpers import write_adapter

EXPERTS = "layers.0.block_sparse_moe.experts.w1.weight"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    with bucket.serving(tmp_path / "bucket") as (variables, log):
        for name, value in (variables | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        yield log


@pytest.fixture
def stored(source, tmp_path):
    return convert_checkpoint(source, tmp_path / "bucket" / "team" / "m2")


def read_all(source):
    checkpoint = open_checkpoint(source)
    return checkpoint.read(dict.fromkeys(checkpoint.tensors, jax.sharding.SingleDeviceSharding(jax.devices()[0])))


@pytest.mark.parametrize("url", ["s3://models/team/m2", "gs://models/team/m2/"])
def test_it_is_the_folder_that_was_uploaded_and_no_credentials_are_sent(stored, log, url, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    jax.tree.map(np.testing.assert_array_equal, read_all(url), read_all(stored))
    assert open_metadata(url).tensors == open_metadata(stored).tensors
    assert (open_checkpoint(url).folder / "tokenizer.json").read_bytes() == (stored / "tokenizer.json").read_bytes()
    assert [key for key, *_ in log].count("team/m2/tokenizer.json") == 1
    assert not any(name.lower() == "authorization" for *_, headers in log for name in headers)


def test_a_slice_costs_only_its_own_bytes(tmp_path, log):
    source = tiny.write_checkpoint(tmp_path / "wide", "m2", num_hidden_layers=1, intermediate_size=512)
    convert_checkpoint(source, tmp_path / "bucket" / "wide")
    weights = open_checkpoint("s3://models/wide")._weights
    for index in [(slice(2, 4), slice(0, 512), slice(0, 64)), (slice(0, 8), slice(256, 512), slice(0, 64))]:
        log.clear()
        values = weights.read(EXPERTS, index)
        assert values.nbytes < sum(size for _, size, _ in log) < 1.01 * values.nbytes


def test_export_and_adapters(stored, source, tmp_path):
    jax.tree.map(
        np.testing.assert_array_equal,
        read_all(export_checkpoint("s3://models/team/m2", tmp_path / "hf")),
        read_all(source),
    )
    here, _ = write_adapter("s3://models/team/m2", tmp_path / "adapter")
    beside, _ = write_adapter(stored, stored.with_name("tuned"))
    expected = read_all(beside)
    (tmp_path / "bucket" / "team").rename(tmp_path / "bucket" / "moved")
    jax.tree.map(np.testing.assert_array_equal, read_all("gs://models/moved/tuned"), expected)
    (tmp_path / "bucket" / "moved").rename(tmp_path / "bucket" / "team")
    jax.tree.map(np.testing.assert_array_equal, read_all(here), expected)


def flip(path):
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("minimax-jax.json", "unlink", "There is no s3://models/team/m2/minimax-jax.json. A bucket must hold"),
        ("config.json", flip, "m2/config.json is not the file that was converted"),
        (f"state/{EXPERTS}/zarr.json", "unlink", f"{EXPERTS} cannot be read"),
        (f"state/{EXPERTS}/c.0.0.0", "unlink", f"{EXPERTS} cannot be read"),
        (f"state/{EXPERTS}/c.0.0.0", flip, f"{EXPERTS} cannot be read .*Digest mismatch"),
    ],
)
def test_a_missing_or_damaged_object_is_named(stored, name, spoil, message):
    (stored / name).unlink() if spoil == "unlink" else spoil(stored / name)
    with pytest.raises(CheckpointError, match=message):
        read_all("s3://models/team/m2")


def test_what_a_bucket_is_not_for(stored, tmp_path):
    with pytest.raises(CheckpointError, match="only a converted model"):
        convert_checkpoint("s3://models/team/m2", tmp_path / "again")
    with pytest.raises(CheckpointError, match="revision is for a Hub id"):
        open_checkpoint("s3://models/team/m2", revision="main")


def test_with_no_endpoint_each_cloud_has_its_own_driver(monkeypatch):
    """These are only parsed."""
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_NO_SIGN_REQUEST", "STORAGE_EMULATOR_HOST"):
        monkeypatch.delenv(name, raising=False)
    for url, driver in [("gs://models/m2", "gcs"), ("s3://models/m2", "s3")]:
        spec = tensorstore.KvStore.Spec(kvstore_spec(url)).to_json()
        assert (spec["driver"], spec["bucket"], spec["path"]) == (driver, "models", "m2/")
        assert not spec.keys() & {"endpoint", "aws_credentials"}

"""M3.1's `dspark/` folder travels with its model."""

import pytest
from orbax.checkpoint.experimental import v1 as ocp

from convert import CheckpointError, check_checkpoint, convert_checkpoint, export_checkpoint, open_checkpoint
from convert.drafts.opening import inspect_draft
from tests import tiny, tiny_drafts
from tests.convert.helpers import contents, flip_bit


@pytest.fixture
def source(tmp_path):
    tiny_drafts.write_draft(tmp_path / "source" / "dspark", "dspark")
    return tiny.write_checkpoint(tmp_path / "source", "m3", num_hidden_layers=2)


def test_it_is_converted_found_and_exported_byte_for_byte(source, tmp_path):
    check_checkpoint(converted := convert_checkpoint(source, tmp_path / "converted"))
    assert "lm_head.weight" in ocp.load(converted)
    draft = inspect_draft("dspark", converted, None, open_checkpoint(converted).config)
    draft.download()
    assert draft.stored["fc.weight"].path == converted / "dspark" / "model.safetensors"
    assert contents(export_checkpoint(converted, tmp_path / "exported") / "dspark") == contents(source / "dspark")

    flip_bit(converted / "dspark" / "model.safetensors", -1)
    for use in (
        draft.download,
        lambda: check_checkpoint(converted),
        lambda: export_checkpoint(converted, tmp_path / "new"),
    ):
        with pytest.raises(CheckpointError, match=r"dspark/model\.safetensors"):
            use()


def test_one_that_was_not_downloaded_is_left_out_aloud(source, tmp_path, caplog):
    (source / "dspark" / "model.safetensors").unlink()
    assert not (convert_checkpoint(source, tmp_path / "converted") / "dspark").exists()
    assert "Leaving out dspark/" in caplog.text

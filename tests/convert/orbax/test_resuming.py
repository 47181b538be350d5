"""Whatever stops a conversion, the same call finishes it, and what it left never loads."""

import errno
import json
import os
import shutil
import signal

import pytest

from convert import CheckpointError, check_checkpoint, convert_checkpoint, open_checkpoint, plan_conversion
from convert.io import space
from convert.orbax import layout, writing
from tests import tiny
from tests.convert.helpers import SHARD, assert_same_bits, contents, flip_bit, read_all, run_python, stored_tensors

EMBEDDING = "state/embed_tokens.weight"


def interrupt(source, destination, share=0.7, **options):
    """Presses Ctrl-C once this share is written, and returns the folder that is left."""

    def progress(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(source, destination, progress=progress, **options)
    return destination.with_name(f"{destination.name}.partial")


def resume(source, destination):
    """Returns the bytes that were not written again."""
    calls = []
    convert_checkpoint(source, destination, progress=lambda done, total: calls.append(done))
    check_checkpoint(destination)
    assert_same_bits(read_all(open_checkpoint(destination)), stored_tensors("m2", num_hidden_layers=1))
    assert not list(destination.parent.glob("*.partial"))
    return calls[0]


def test_twenty_kills(tmp_path):
    import orbax.checkpoint.experimental.v1 as ocp

    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "hidden_size": 160, "intermediate_size": 300}
    source = tiny.write_checkpoint(tmp_path / "source", "m2", **sizes)
    code = "import sys, pathlib, tests.convert.orbax.kills as k; k.main(*map(pathlib.Path, sys.argv[1:]), kills=20)"
    result = run_python(code, source, tmp_path)
    trials = list(map(json.loads, result.stdout.splitlines()))

    assert_same_bits(read_all(open_checkpoint(tmp_path / "whole-None")), stored_tensors("m2", **sizes))
    assert len(trials) == 20
    for trial in trials:
        assert (trial["killed"], trial["appeared"], trial["status"]) == (-signal.SIGKILL, False, 0), result.stderr
        assert contents(tmp_path / f"{trial['seed']}-resumed") == contents(tmp_path / f"whole-{trial['quantize']}")
        with pytest.raises(CheckpointError, match=r"unfinished conversion|no config\.json|no folder"):
            open_checkpoint(left := tmp_path / f"{trial['seed']}-left.partial")
        if (left / "orbax.checkpoint").exists() and (left / "state/_METADATA").exists():
            # Orbax knows nothing of the journal, so by the time that it could load the folder all must be there.
            assert_same_bits(ocp.load(left), ocp.load(tmp_path / f"whole-{trial['quantize']}"))
    assert not list(tmp_path.glob("*resumed.partial"))
    assert len({trial["resumed"] for trial in trials}) >= 6


def test_finished_arrays_are_not_written_again(source, tmp_path):
    partial = interrupt(source, tmp_path / "out")
    written = (partial / EMBEDDING / "c.0.0").stat()
    for call in (open_checkpoint, check_checkpoint):
        with pytest.raises(CheckpointError, match="unfinished conversion"):
            call(partial)
    plan = plan_conversion(source, tmp_path / "out")
    assert 0 < plan.finished_bytes == resume(source.rename(tmp_path / "moved"), tmp_path / "out") < plan.total_bytes
    assert (tmp_path / "out" / EMBEDDING / "c.0.0").stat().st_mtime_ns == written.st_mtime_ns


def test_with_nothing_finished_nothing_is_left(source, tmp_path):
    interrupt(source, tmp_path / "out", share=0)
    assert list(tmp_path.iterdir()) == [source]


def test_a_full_disk_is_resumed(source, tmp_path, monkeypatch):
    write = writing.write_durably

    def fill(path, data):
        if path.parent.name.endswith("w3.weight"):
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(writing, "write_durably", fill)
        with pytest.raises(CheckpointError, match=r"No space left on device\. Free some space and run the same"):
            convert_checkpoint(source, tmp_path / "out")
    assert resume(source, tmp_path / "out") > 0


def test_a_write_that_the_system_cuts_short_is_resumed(source, tmp_path):
    code = """
import resource, sys, convert
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
try:
    convert.convert_checkpoint(*sys.argv[1:])
except convert.CheckpointError as error:
    print(error)
"""
    result = run_python(code, source, tmp_path / "out")
    assert result.stdout.startswith(f"Cannot write {tmp_path / 'out'}: File too large. ")
    assert result.stderr == ""
    assert resume(source, tmp_path / "out") > 0


def test_space_is_checked_first_and_counts_what_is_already_written(source, tmp_path, monkeypatch):
    plan = plan_conversion(source, tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(space, "free_bytes", lambda place: plan.needed_bytes - 1)
        for call in (plan_conversion, convert_checkpoint):
            with pytest.raises(CheckpointError, match=r"not enough disk space: the result needs \d"):
                call(source, tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [source]

    interrupt(source, tmp_path / "out")
    monkeypatch.setattr(space, "free_bytes", lambda place: plan.needed_bytes - plan.total_bytes // 2)
    resume(source, tmp_path / "out")
    assert sum(path.stat().st_blocks * 512 for path in (tmp_path / "out").rglob("*")) <= plan.needed_bytes


@pytest.mark.parametrize("fault", ["torn journal", "lost array", "short piece"])
def test_what_a_power_cut_could_spoil_is_written_again(source, tmp_path, fault):
    partial = interrupt(source, tmp_path / "out")
    finished = plan_conversion(source, tmp_path / "out").finished_bytes
    if fault == "lost array":
        shutil.rmtree(partial / EMBEDDING)
    else:
        path = partial / ("conversion.journal" if fault == "torn journal" else f"{EMBEDDING}/c.0.0")
        os.truncate(path, path.stat().st_size - 9)
    assert 0 < resume(source, tmp_path / "out") < finished


@pytest.mark.parametrize("change", ["option", "weights", "weights but not their time", "version"])
def test_work_on_something_else_is_refused_and_kept(source, tmp_path, monkeypatch, change):
    partial = interrupt(source, tmp_path / "out")
    before, status = sorted(partial.rglob("*")), (source / SHARD).stat()
    if change.startswith("weights"):
        flip_bit(source / SHARD, -1)
        os.utime(source / SHARD, ns=(0, status.st_mtime_ns + (change == "weights")))
    elif change == "version":
        monkeypatch.setattr(layout, "_TILE_SIDE", 40)

    cause = {"option": "begun with quantize=None", "version": "version"}.get(change, f"source has changed.*{SHARD}")
    for call in (plan_conversion, convert_checkpoint):
        with pytest.raises(CheckpointError, match=f"cannot be resumed, because .*{cause}.*delete that folder"):
            call(source, tmp_path / "out", quantize="fp8" if change == "option" else None)
    assert sorted(partial.rglob("*")) == before


def test_a_source_that_changes_midway_gives_no_checkpoint(source, tmp_path):
    with pytest.raises(CheckpointError, match="changed during the conversion"):
        convert_checkpoint(source, tmp_path / "out", progress=lambda done, _: os.utime(source / SHARD, (0, done)))
    assert not (tmp_path / "out").exists()


def test_a_second_run_at_once_is_refused_and_harms_nothing(source, tmp_path):
    refusals = []

    def rival(done, total):
        with pytest.raises(CheckpointError, match="Another conversion is writing"):
            convert_checkpoint(source, tmp_path / "out")
        refusals.append(done)

    folder = convert_checkpoint(source, tmp_path / "out", progress=rival)
    assert len(refusals) > 10
    check_checkpoint(folder)


@pytest.mark.parametrize("mine", ["out.partial", "out.partial/notes.txt"])
def test_someone_elses_files_are_never_taken_for_unfinished_work(source, tmp_path, mine):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text("mine")
    with pytest.raises(CheckpointError, match="something else is there"):
        convert_checkpoint(source, tmp_path / "out")
    assert (tmp_path / mine).read_text() == "mine"

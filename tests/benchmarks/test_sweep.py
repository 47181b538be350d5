"""The sweep of tile sizes."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.gpu_check import sweep
from tests.interpreter import needs_pallas
from tests.support import run_python


def test_only_a_clear_gain_that_is_right_and_whole_is_kept():
    tried = list(sweep.trials("lightning", "shards"))
    times = {"as it is": 1.0, "blocks_per_sm=2": 0.5, "min_segment=128": 0.6, "min_segment=512": 0.9}
    results = {
        task.name: {"pallas": {"ms": times.get(task.name.rpartition(", ")[2], 0.99)}}
        for trial in tried
        for task in trial.tasks
    }

    def chosen():
        return [(trial.change, round(gain, 2)) for trial, gain in sweep.winners(tried, results)]

    assert chosen() == [({"blocks_per_sm": 2}, 0.5)]
    results[tried[1].tasks[0].name] = {"failed": "differs from XLA"}
    results[tried[2].tasks[-1].name] = {"skipped": "out of time"}
    assert chosen() == [({"min_segment": 512}, 0.1)]


@pytest.mark.parametrize("op", sweep.OPS)
def test_every_size_can_be_timed_and_patched(op, tmp_path):
    table, tried = sweep.table(op), list(sweep.trials(op, "shards"))
    assert all(trial.tasks for trial in tried)
    others = {name: value for trial in tried for name, value in trial.change.items()}
    assert others.keys() == {field.name for field in dataclasses.fields(table.TILES) if field.metadata}

    (copy := tmp_path / f"pallas_kernels/{op}/tiles.py").parent.mkdir(parents=True)
    shutil.copy(table.__file__, copy)
    subprocess.run(["git", "apply"], input=sweep.patch(tried), text=True, cwd=tmp_path, check=True)
    patched = {"__name__": table.__name__}
    exec(copy.read_text(), patched)
    assert vars(patched["TILES"]) == vars(table.TILES) | others


@needs_pallas
@pytest.mark.interpreted
@pytest.mark.exhaustive
def test_the_command_stops_at_its_limit_and_writes_only_to_its_folder(tmp_path):
    source = Path(sweep.table("matmul").__file__)
    before = source.read_text()
    run = run_python("-m", "benchmarks.gpu_check.sweep", "--interpret", "--minutes", 0.5, "--output", tmp_path)
    assert run.returncode == 1, run.stdout + run.stderr
    assert "not reached" in run.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.txt", "results.json", sweep.PATCH]
    assert source.read_text() == before

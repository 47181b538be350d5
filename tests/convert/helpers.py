"""Ways to look into checkpoints, and to spoil them, that do not go through the code under test."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from tests import tiny

SHARD = "model-00001-of-00004.safetensors"
INDEX = "model.safetensors.index.json"


def is_unused(name: str) -> bool:
    return name.startswith(("vision_tower.", "multi_modal_projector.", "patch_merge_mlp.")) or "input_global" in name


def stacked(released: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Hugging Face tensors, with experts in order, as they should be stored."""
    parts = defaultdict(list)
    for name, values in released.items():
        if is_unused(name):
            continue
        parts[re.sub(r"experts\.\d+", "experts", name.removeprefix("language_model.").removeprefix("model."))].append(
            values
        )
    return {name: np.stack(values) if ".experts." in name else values[0] for name, values in parts.items()}


def stored_tensors(name: str, **overrides) -> dict[str, np.ndarray]:
    return stacked(tiny.make_tensors(tiny.make_config(name, **overrides)))


def read_all(checkpoint) -> dict[str, jax.Array]:
    return checkpoint.read(
        dict.fromkeys(checkpoint.tensors, jax.NamedSharding(Mesh(jax.devices()[:1], ("a",)), jax.P()))
    )


def assert_same_bits(actual, expected) -> None:
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (values.shape, values.dtype), name
        assert np.asarray(actual[name]).tobytes() == np.asarray(values).tobytes(), name


def edit_json(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rename_shard(folder: Path, name: str) -> None:
    """Makes the index, and only the index, call one shard by another name."""
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map={key: name if shard == SHARD else shard for key, shard in weight_map.items()})


def run_python(code: str, *arguments, devices: int = 1, **environment: str) -> subprocess.CompletedProcess:
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


def contents(folder: Path) -> dict[str, bytes]:
    """Every file of a converted checkpoint, less the time at which it was written."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    if "minimax-jax.json" in files:
        files["minimax-jax.json"] = re.sub(rb'.*"_CHECKPOINT_METADATA".*', b"", files["minimax-jax.json"])
    return files | {"_CHECKPOINT_METADATA": b""}


def flip_bit(path: Path, place: int) -> None:
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)

"""From a model in memory to a folder that every command takes."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint import Checkpoint, open_place
from convert.hf.code import read_small_files
from convert.hf.files import CONFIG_FILE, with_quantization
from convert.io.files import StrPath
from convert.io.staging import check_destination, resolve_destination, writing_to
from convert.lora.adapters import is_adapter
from convert.tensors.repacking import Repacking
from convert.tensors.table import expected_tensors
from convert.tuning import save_adapter, save_whole, without_adapter
from minimax_jax.config.engine import LoadOptions
from minimax_jax.errors import InputError
from minimax_jax.loading.prepare import describe_model
from minimax_jax.loading.weights import as_held, read_variables, without_spare_experts
from minimax_jax.model.meshes import own_mesh
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import check_alike, named_weights

logger = logging.getLogger(__name__)


def save(model: MiniMax, path: StrPath) -> Path:
    """Write a model to a new folder: its adapter alone, if it has one and all else is as it was loaded.

    What the model does not hold, such as its tokenizer, is copied from where it came from, so that must still be there.
    """
    with writing_to(destination := resolve_destination(path)):
        check_destination(destination)
    origin, config, variables = model.origin, model.config, named_weights(model)
    stored = open_place(origin.place) if origin.place else None
    if config.quantization and not stored:
        raise InputError("Random quantized weights cannot be saved. Make the model with `init`, which quantizes none.")
    base = stored and without_adapter(stored)
    tensors = base.tensors if base else expected_tensors(config)
    described = named_weights(describe_model(config, tensors, model.mesh, LoadOptions(dtype=model.dtype)))
    check_alike({name: each for name, each in variables.items() if not is_adapter(name)}, described, "its config")

    with own_mesh():
        arrays = {name: without_spare_experts(each, config) for name, each in variables.items()}
        adapter = {name: each.astype(np.float32) for name, each in arrays.items() if is_adapter(name)}
        quantized = Repacking(config, tensors).sources
        if base and (name := next(_changed(model, base, described, quantized), None)):
            raise InputError(f"{name} has changed, and quantized weights are saved only as they were. Use an adapter.")
        plain = [name for name in described if name not in quantized]
        changed = next(_changed(model, base, described, plain), None) if base and adapter else "its base"
    if stored and origin.place and not changed:
        save_adapter(destination, stored, origin.place, adapter)
        return destination

    if adapter:
        logger.warning("No checkpoint has %s as it is now, so the whole model is saved, adapter merged.", changed)
    files = read_small_files(origin.folder) if origin.folder else {CONFIG_FILE: origin.config or b""}
    files = files if config.quantization else with_quantization(files, None)
    save_whole(destination, config, {name: arrays[name] for name in plain} | adapter, base, files, model.dtype.name)
    return destination


def _changed(model: MiniMax, base: Checkpoint, described: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Those that differ from what loading `base` would give. It holds one more weight at a time."""
    source, own = as_held(base, described), named_weights(model)
    for name in names:
        read_variables(source, {name: (loaded := described[name].copy())}, model.mesh)
        was, now = (np.asarray(without_spare_experts(each, model.config)) for each in (loaded, own[name]))
        if was.astype(now.dtype).tobytes() != now.tobytes():
            yield name

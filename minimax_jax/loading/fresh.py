"""Weights that are yet to be trained: a whole model's, or an adapter's."""

import functools
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from convert.config.dialects import parse_config
from convert.config.generation import GenerationConfig
from convert.io.files import StrPath, read_file
from convert.lora.adapters import LORA_A, LORA_B, adapter_tensors, is_adapter
from convert.metadata import open_metadata
from convert.tensors.table import expected_tensors
from convert.tensors.vision import VISION
from minimax_jax.config.declaring import takes
from minimax_jax.config.engine import LoadOptions, SourceOptions
from minimax_jax.errors import InputError, check_integer
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.kernels import for_device
from minimax_jax.loading.prepare import PreparedModel
from minimax_jax.loading.tokenizers import choose_tokenizer
from minimax_jax.loading.weights import read_variables
from minimax_jax.model.layers.linear import Linear
from minimax_jax.model.meshes import own_mesh
from minimax_jax.model.origin import Origin
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import Blueprint, Frozen, named_weights

_DEVIATION = 0.02
"""The `initializer_range` of MiniMax's configs."""


@dataclass(frozen=True)
class FreshWeights(RandomWeights):
    """Each tensor's values depend on the key and its name, and not on the mesh."""

    key: Any = None

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, Array]:
        return {name: self._make(name, sharding) for name, sharding in shardings.items()}

    def _make(self, name: str, sharding: jax.sharding.Sharding) -> Array:
        shape = self.tensors[name].shape
        mean, deviation = 0.0, _DEVIATION
        if name.endswith(("bias", LORA_B)):
            deviation = 0
        elif name.endswith(LORA_A):
            deviation = (3 * shape[-1]) ** -0.5  # That of peft's uniform values.
        elif len(shape) == 1:
            mean, deviation = 1.0 - (0 if name.startswith(VISION) else self.config.norm_offset), 0
        bits = jax.device_get(jax.random.key_data(jax.random.fold_in(self.key, zlib.crc32(name.encode()))))
        return _normal(sharding)(jax.random.wrap_key_data(bits), float(mean), float(deviation), shape)


@functools.cache
def _normal(sharding: jax.sharding.Sharding) -> Any:
    def normal(key: PRNGKeyArray, mean: float, deviation: float, shape: tuple[int, ...]) -> Array:
        return mean + deviation * jax.random.normal(key, shape, jnp.float32)

    return jax.jit(normal, static_argnums=3, out_shardings=sharding)


@takes(LoadOptions, without=("load_format", "fp8_activations"))
def init(
    config: StrPath | Mapping[str, Any], key: PRNGKeyArray, *, mesh: jax.sharding.Mesh | None = None, **options: Any
) -> MiniMax:
    """A model to train from the start, with nothing quantized.

    `config` is a `config.json` or its contents, or a folder or a Hub id, whose tokenizer the model then has too.
    """
    loading = for_device(LoadOptions(**options), jax.devices()[0].device_kind)
    if isinstance(config, Mapping):
        parsed, generation, origin = (
            parse_config(config),
            GenerationConfig(),
            Origin(config=json.dumps(config).encode()),
        )
    else:
        found = open_metadata(config, loading.revision)
        parsed, generation = found.config, found.generation
        origin = Origin(found.folder) if found.folder else Origin(config=read_file(Path(os.path.expanduser(config))))
    parsed = replace(parsed, quantization=None)
    source = FreshWeights(parsed, expected_tensors(parsed), generation, origin.folder, key)
    tokenizer = choose_tokenizer(source, SourceOptions())
    with own_mesh():
        return PreparedModel(source, loading, tokenizer=tokenizer, origin=origin).on(mesh).load()


def add_lora(model: MiniMax, rank: int, key: PRNGKeyArray) -> MiniMax:
    """A model that computes the same and shares these weights. Only its adapter's factors are `nnx.Param`s."""
    check_integer("rank", rank, least=1)
    if any(map(is_adapter, named_weights(model))):
        raise InputError("The model has an adapter already. Train that, or merge it in with `export` first.")
    tensors, twin = adapter_tensors(model.config, rank), jax.tree.map(lambda array: array, model)
    blueprint = Blueprint(model.config, tensors, model.mesh, model.dtype)
    for path, module in list(nnx.iter_modules(twin)):
        for name, variable in list(vars(module).items()):
            if isinstance(variable, nnx.Param):
                setattr(
                    module,
                    name,
                    Frozen(variable.get_value(), axes=variable.axes, declared_dtype=variable.declared_dtype),
                )
        if isinstance(module, Linear) and LORA_A in (own := blueprint / ".".join(map(str, path))):
            module.adapt(own)
    factors = {name: variable for name, variable in named_weights(twin).items() if is_adapter(name)}
    source = FreshWeights(model.config, tensors, GenerationConfig(), None, key)
    with own_mesh():
        read_variables(
            source.with_experts({name: each.shape[0] for name, each in factors.items()}), factors, model.mesh
        )
    return twin

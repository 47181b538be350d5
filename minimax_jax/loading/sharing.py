"""An engine's weights from a model that is already in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from convert.checkpoint import split_place
from convert.config.generation import GenerationConfig, read_generation_config
from minimax_jax.config.declaring import fields_of
from minimax_jax.config.engine import HostOptions, Limits, LoadOptions, SourceOptions
from minimax_jax.config.speculation import SpeculativeConfig
from minimax_jax.errors import InputError
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.prepare import PreparedModel
from minimax_jax.loading.speculation import prepare_speculation
from minimax_jax.loading.tokenizers import choose_tokenizer
from minimax_jax.loading.weights import cast, without_spare_experts
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.fusing import fused
from minimax_jax.model.meshes import own_mesh
from minimax_jax.model.sharding import sharding
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import check_alike, named_weights


@dataclass(frozen=True, kw_only=True)
class SharedModel(PreparedModel):
    model: MiniMax

    def describe(self) -> MiniMax:
        return described(self.model)

    @property
    def resident_bytes(self) -> int:
        """All but the matrices that an engine joins, or casts, into copies of its own."""
        held, own = named_weights(self.model), named_weights(fused(self.describe()))
        return bytes_per_device([each for name, each in own.items() if name in held and held[name].dtype == each.dtype])

    def _fill(self, model: MiniMax, for_engine: bool) -> None:
        take_weights(model, self.model)


def prepare_shared(
    model: MiniMax, options: Mapping[str, Any], limits: Limits, speculative: SpeculativeConfig | None
) -> SharedModel:
    settled = {field.name for field in fields_of([LoadOptions, HostOptions])} | {"quantization"}
    if given := sorted(settled & options.keys()):
        raise InputError(f"{given[0]} is for loading a checkpoint, and this model is loaded already. Leave it out.")
    origin = model.origin
    generation = read_generation_config(origin.folder) if origin.folder else GenerationConfig()
    source = RandomWeights(model.config, {}, generation, origin.folder)
    if speculative and speculative.method != "ngram" and not (speculative.model or origin.place):
        raise InputError("This model has no checkpoint to find a draft in. Give speculative_config a `model`.")
    return SharedModel(
        source=source,
        options=LoadOptions(),
        limits=limits,
        tokenizer=choose_tokenizer(source, SourceOptions.among(options), of_bytes=not origin.place),
        speculation=prepare_speculation(
            speculative, *split_place(origin.place or ""), model.config, needs_weights=True
        ),
        origin=origin,
        routed_experts=options.get("enable_return_routed_experts", False),
        model=model,
    )


def described(model: MiniMax) -> MiniMax:
    """As it was declared, whatever dtypes and shardings training has left its arrays in."""
    twin = jax.tree.map(lambda array: array, model)
    for variable in named_weights(twin).values():
        placed = sharding(model.mesh, variable.axes)
        variable.set_value(jax.ShapeDtypeStruct(variable.shape, variable.declared_dtype, sharding=placed))
    return twin


def take_weights(target: MiniMax, source: MiniMax) -> None:
    """Give a described model the values of another. Those that lie as it wants them are shared, and not copied."""
    if not isinstance(source, MiniMax):
        raise InputError(f"The weights must come as a MiniMax, such as `load` gives, not {type(source).__name__}.")
    wanted, given = named_weights(target), named_weights(source)
    check_alike(given, wanted, "the engine's model")
    if source.config != target.config:
        raise InputError("The model has another config than the engine's. Make a new LLM from it.")
    if any(each.get_value().is_deleted() for each in given.values()):
        raise InputError("The model's weights have been donated to a step. Give the model that the step returned.")
    with own_mesh():
        for name, variable in wanted.items():
            array = given[name].get_value()
            if array.shape != variable.shape:
                spare = [(0, variable.shape[0] - source.config.num_experts)] + [(0, 0)] * (array.ndim - 1)
                array = jnp.pad(without_spare_experts(given[name], source.config), spare, mode="edge")
            variable.set_value(cast(name, jax.device_put(array, variable.get_value().sharding), variable.dtype))

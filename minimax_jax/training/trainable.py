"""Which weights a run trains, and whether there is room to."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from convert.checkpoint import Checkpoint
from convert.io.files import StrPath
from convert.lora.adapters import adapter_rank, is_adapter, is_indexer
from convert.tuning import merged, with_new_adapter
from minimax_jax.config.training import LORA_RANK, TrainingOptions
from minimax_jax.engine.sizing import DoesNotFit, usable_memory
from minimax_jax.errors import InputError
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.sharding import DATA_AXIS, ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights
from minimax_jax.runtime import format_bytes, host_memory


def made_trainable(checkpoint: Checkpoint, source: StrPath, recipe: TrainingOptions) -> Checkpoint:
    """With an adapter, or for full fine-tuning with nothing quantized."""
    if recipe.full:
        return merged(checkpoint, "Full fine-tuning")
    if (rank := adapter_rank(checkpoint.tensors)) is None:
        return with_new_adapter(checkpoint, source, recipe.lora_rank or LORA_RANK, recipe.seed)
    if recipe.lora_rank not in (None, rank):
        raise InputError(f"{source} has an adapter of rank {rank}, which would train on. Leave lora_rank out.")
    return checkpoint


def trained_names(model: MiniMax, full: bool) -> list[str]:
    def trains(name: str, variable: nnx.Variable) -> bool:
        return isinstance(variable, nnx.Param) and not is_indexer(name) if full else is_adapter(name)

    return [name for name, variable in named_weights(model).items() if trains(name, variable)]


def moment_sharding(weight: Any) -> NamedSharding:
    """As the weight's. What the groups would each hold of it, they share out instead, if some axis divides."""
    mesh, local = weight.sharding.mesh, weight.sharding.shard_shape(weight.shape)
    spec = [*weight.sharding.spec, *[None] * weight.ndim][: weight.ndim]
    axes = [(each,) if isinstance(each, str) else each or () for each in spec]
    dividing = [at for at, size in enumerate(local) if size % ways(mesh, "batch") == 0]
    if ways(mesh, "batch") == 1 or not dividing or any(DATA_AXIS in each for each in axes):
        return weight.sharding
    spec[dividing[0]] = (*axes[dividing[0]], DATA_AXIS)
    return NamedSharding(mesh, PartitionSpec(*spec))


def count_trained(model: MiniMax, full: bool) -> int:
    weights = named_weights(model)
    return sum(weights[name].size for name in trained_names(model, full))


def spare_memory(model: MiniMax, full: bool, pool_fraction: float) -> int:
    """What a device has left for activations. It refuses a described model that cannot train."""
    if model.dtype == "float16":
        raise InputError("Gradients underflow in float16. Give dtype bfloat16 or float32.")
    weights = named_weights(model)
    trained = [weights[name].get_value().update(dtype=jnp.float32) for name in trained_names(model, full)]
    # A weight that trains is a float32, and so are its gradient and its two moments.
    moments = [each.update(sharding=moment_sharding(each)) for each in trained]
    needed = bytes_per_device(model) + 2 * bytes_per_device((trained, moments))
    if needed > (memory := usable_memory(model, 1, pool_fraction) or host_memory() // model.mesh.size):
        remedy = "LoRA in place of full fine-tuning" if full else "a lower lora_rank"
        raise DoesNotFit(
            f"The weights and the optimiser need {format_bytes(needed)} a device, and there is "
            f"{format_bytes(memory)}. Use more devices, or {remedy}."
        )
    return memory - needed


def kept_bytes(model: MiniMax, tokens: int) -> int:
    """A generous estimate of what the backward pass keeps, on each device, if it recomputes no layer."""
    config, size, groups = model.config, ways(model.mesh, "heads"), ways(model.mesh, "batch")
    mixer, lone = 16 * config.num_heads * config.head_dim // size, config.num_experts == 1
    experts = 2 * groups * config.experts_per_token * config.expert_width // ways(model.mesh, "expert_width")
    mlp = 8 * max(config.dense_width, config.shared_width, config.expert_width * lone) // size
    # Products keep the weights as they multiplied them, which may be in float32.
    weights = [each for name, each in named_weights(model).items() if lone or ".experts." not in name]
    widened = sum(4 * bytes_per_device(each) // each.dtype.itemsize for each in weights)
    return 4 * tokens * config.num_layers * ((12 + groups) * config.hidden_size + mixer + experts + mlp) + widened

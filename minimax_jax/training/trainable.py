"""Which weights a run trains, and whether there is room to."""

from flax import nnx

from convert.checkpoint import Checkpoint
from convert.io.files import StrPath
from convert.lora.adapters import adapter_rank, is_adapter, is_indexer
from convert.tuning import merged, with_new_adapter
from minimax_jax.config.training import LORA_RANK, TrainingOptions
from minimax_jax.engine.sizing import DoesNotFit, usable_memory
from minimax_jax.errors import InputError
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights
from minimax_jax.runtime import format_bytes, host_memory

# A weight that trains is a float32, and so are its gradient and its two moments.
_BYTES_TO_TRAIN = 16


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


def count_trained(model: MiniMax, full: bool, pool_fraction: float) -> int:
    """Refuses a described model that cannot train. Activations come on top of this, and follow `batch_tokens`."""
    if model.dtype == "float16":
        raise InputError("Gradients underflow in float16. Give dtype bfloat16 or float32.")
    weights = named_weights(model)
    trained = [weights[name] for name in trained_names(model, full)]
    needed = bytes_per_device(model) + _BYTES_TO_TRAIN * sum(bytes_per_device(x) // x.dtype.itemsize for x in trained)
    if needed > (memory := usable_memory(model, 1, pool_fraction) or host_memory() // model.mesh.size):
        remedy = "LoRA in place of full fine-tuning" if full else "a lower lora_rank"
        raise DoesNotFit(
            f"The weights and the optimiser need {format_bytes(needed)} a device, and there is "
            f"{format_bytes(memory)}. Use more devices, or {remedy}."
        )
    return sum(weight.size for weight in trained)

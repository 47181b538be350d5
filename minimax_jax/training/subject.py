"""The model that a run starts from."""

import os
from pathlib import Path

from flax import nnx

from convert import open_checkpoint
from convert.adapters import adapter_rank, is_adapter, is_indexer
from convert.survey import require_space
from convert.tuning import identify, widened, with_new_adapter
from minimax_jax.cache import bytes_per_device
from minimax_jax.engine.sizing import DoesNotFit, usable_memory
from minimax_jax.errors import InputError
from minimax_jax.filling import fill_model, stop_tokens
from minimax_jax.loading import LoadOptions, choose_kernels, describe_model, find_tokenizer
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights
from minimax_jax.runtime import format_bytes
from minimax_jax.sharding import make_mesh
from minimax_jax.training.settings import LORA_RANK, Recipe

# A weight that trains is a float32, and so are its gradient and its two moments.
_BYTES_TO_TRAIN = 16


def trained_names(model: MiniMax, full: bool) -> list[str]:
    def trains(name: str, variable: nnx.Variable) -> bool:
        return isinstance(variable, nnx.Param) and not is_indexer(name) if full else is_adapter(name)

    return [name for name, variable in named_weights(model).items() if trains(name, variable)]


class Subject:
    """No weight is read until `load`."""

    def __init__(self, source: str | os.PathLike[str], recipe: Recipe, options: LoadOptions) -> None:
        checkpoint, self._full = open_checkpoint(source, revision=options.revision), recipe.full
        self.fingerprint, rank = identify(checkpoint), adapter_rank(checkpoint.tensors)
        if recipe.full:
            checkpoint = widened(checkpoint, "Full fine-tuning")
        elif rank is None:
            checkpoint = with_new_adapter(checkpoint, source, recipe.lora_rank or LORA_RANK, recipe.seed)
        elif recipe.lora_rank not in (None, rank):
            raise InputError(f"{source} has an adapter of rank {rank}, which would train on. Leave lora_rank out.")
        if (tokenizer := find_tokenizer(checkpoint)) is None:
            raise InputError("Fine-tuning needs a tokenizer, and this checkpoint has none. Add its tokenizer.json.")
        self.checkpoint, self.tokenizer, self.stop_token_ids = checkpoint, tokenizer, stop_tokens(checkpoint, tokenizer)

        self._mesh = make_mesh(checkpoint.config, options.tensor_parallel_size, options.expert_parallel_size)
        self._options = options.for_device(self._mesh.devices.flat[0].device_kind)
        model = self._describe()
        if model.dtype == "float16":
            raise InputError("Gradients underflow in float16. Give dtype bfloat16 or float32.")
        self.dtype, self._trained = model.dtype.name, trained_names(model, recipe.full)
        self.trained_count = sum(named_weights(model)[name].size for name in self._trained)

    def check_room(self, output: Path, pool_fraction: float, resuming: bool) -> None:
        """For the weights and the optimiser. Activations come on top, and follow `batch_tokens`."""
        model = self._describe()
        weights = named_weights(model)
        trained = sum(bytes_per_device(weights[name]) // weights[name].dtype.itemsize for name in self._trained)
        needed, memory = bytes_per_device(model) + _BYTES_TO_TRAIN * trained, usable_memory(model, 1, pool_fraction)
        if memory is None:
            memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // model.mesh.size
        if needed > memory:
            remedy = "LoRA in place of full fine-tuning" if self._full else "a lower lora_rank"
            raise DoesNotFit(
                f"The weights and the optimiser need {format_bytes(needed)} a device, and there is "
                f"{format_bytes(memory)}. Use more devices, or {remedy}."
            )
        # An old checkpoint stays until the new one is whole. The result is smaller than either.
        require_space({"the run": (output, (1 if resuming else 2) * 12 * self.trained_count)})

    def load(self) -> MiniMax:
        model = self._describe()
        choose_kernels(model, model.dtype)
        fill_model(model, self.checkpoint, self.tokenizer)
        return model

    def _describe(self) -> MiniMax:
        return describe_model(self.checkpoint.config, self.checkpoint.tensors, self._mesh, self._options)

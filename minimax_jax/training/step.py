"""One step of AdamW. The weights that train are float32, and are narrowed only on their way into a product."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from minimax_jax.config.training import TrainingOptions
from minimax_jax.model.batch import Batch
from minimax_jax.model.sequences import with_media
from minimax_jax.model.sharding import by_group, sharding, ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights
from minimax_jax.multimodal.embedding import fill
from minimax_jax.training.batches import Packed, Packer
from minimax_jax.training.examples import Example
from minimax_jax.training.objective import Losses, Scalar, losses
from minimax_jax.training.trainable import moment_sharding, trained_names
from pallas_kernels.common.compat import compiler_options

Arrays = dict[str, Array]
FINAL_SHARE = 0.1


class TrainState(NamedTuple):
    weights: Arrays
    optimizer: Any


def make_optimizer(recipe: TrainingOptions) -> optax.GradientTransformation:
    """The rate rises in a straight line, then falls along a cosine to a tenth. Norms' weights do not decay."""
    peak, warm_up = recipe.peak_rate, recipe.warm_up
    schedule = optax.warmup_cosine_decay_schedule(peak / (warm_up + 1), peak, warm_up, recipe.steps, FINAL_SHARE * peak)
    adamw = optax.adamw(
        schedule,
        b2=0.95,
        weight_decay=recipe.weight_decay,
        mask=lambda weights: {name: weight.ndim > 1 for name, weight in weights.items()},
    )
    return optax.chain(optax.clip_by_global_norm(recipe.max_grad_norm), adamw)


class Trainer:
    """It takes over the weights that train, so the model must not be used or kept afterwards."""

    def __init__(self, model: MiniMax, recipe: TrainingOptions, recompute: bool = True) -> None:
        self._recompute = recompute
        self._vision, self._hidden_size, model.vision = model.vision, model.config.hidden_size, None
        self.groups = ways(model.mesh, "batch")
        leaves, self._structure = jax.tree.flatten(model)
        self._names, self._recipe, self._optimizer = list(named_weights(model)), recipe, make_optimizer(recipe)
        self._frozen = dict(zip(self._names, leaves, strict=True))
        weights = {name: self._frozen.pop(name) for name in trained_names(model, recipe.full)}

        everywhere, own = sharding(model.mesh), {name: weight.sharding for name, weight in weights.items()}
        moments = optax.tree_map_params(
            self._optimizer,
            lambda _, weight: moment_sharding(weight),
            jax.eval_shape(self._optimizer.init, weights),
            weights,
            transform_non_params=lambda _: everywhere,
        )
        placed, options = TrainState(own, moments), compiler_options(model.mesh)
        self.state: TrainState = jax.jit(self._begin, out_shardings=placed)(weights)
        self._step = jax.jit(
            self._learn, donate_argnums=0, out_shardings=(placed, everywhere), compiler_options=options
        )
        self._measure = jax.jit(self._losses, compiler_options=options)

    def pack(self, packer: Packer, groups: list[list[Example]]) -> Packed:
        """As many as the mesh has groups of devices go side by side, and empty ones fill the last of those."""
        packed = self._with_media(packer, [*groups, *[[]] * (-len(groups) % self.groups)])
        return jax.tree.map(lambda array: array.reshape(len(array) // self.groups, -1, *array.shape[2:]), packed)

    def _with_media(self, packer: Packer, groups: list[list[Example]]) -> Packed:
        """The tower is frozen, so it runs apart from the step."""
        if self._vision is None:
            return packer.pack(groups)
        media = np.zeros((len(groups), packer.tokens, self._hidden_size), self._vision.dtype)
        for rows, group in zip(media, groups, strict=True):
            for start, example in zip(np.cumsum([0, *(len(each.tokens) for each in group)]), group, strict=False):
                fill(rows[start:], self._vision, example.placeholders())
        return packer.pack(groups)._replace(media=media)

    def step(self, batches: Packed) -> tuple[float, float]:
        """Learn from several batches as from one. Returns the mean loss and the gradient's norm, before the change."""
        self.state, found = self._step(self.state, self._frozen, batches)
        return float(found[0]), float(found[1])

    def measure(self, batches: Iterable[Packed]) -> float:
        """The mean loss over these, each of which holds one batch."""
        singles = (jax.tree.map(lambda array: array[0], each) for each in batches)
        found = [jax.device_get(self._measure(self.state.weights, self._frozen, each)) for each in singles]
        return sum(float(each.total) for each in found) / sum(float(each.tokens) for each in found)

    def gradients(self, weights: Arrays, frozen: Arrays, batches: Packed) -> tuple[Scalar, Arrays]:
        """Every token counts alike, whichever batch it is in."""

        def objective(weights: Arrays, packed: Packed) -> tuple[Scalar, Losses]:
            found, balancing = self._losses(weights, frozen, packed), self._recipe.balancing
            return found.total + (balancing * found.tokens * found.imbalance if balancing else 0), found

        def add(total: Arrays, packed: Packed) -> tuple[Arrays, Losses]:
            gradients, found = jax.grad(objective, has_aux=True)(weights, packed)
            return optax.tree.add(total, gradients), found

        total, found = lax.scan(add, optax.tree.zeros_like(weights), batches, unroll=len(batches.tokens) == 1)
        count = found.tokens.sum()
        return found.total.sum() / count, optax.tree.scale(1 / count, total)

    def _begin(self, weights: Arrays) -> TrainState:
        weights = optax.tree.cast(weights, jnp.float32)
        return TrainState(weights, self._optimizer.init(weights))

    def _learn(self, state: TrainState, frozen: Arrays, batches: Packed) -> tuple[TrainState, tuple[Scalar, Scalar]]:
        loss, gradients = self.gradients(state.weights, frozen, batches)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.weights)
        return TrainState(optax.apply_updates(state.weights, updates), optimizer), (loss, optax.tree.norm(gradients))

    def _losses(self, weights: Arrays, frozen: Arrays, packed: Packed) -> Losses:
        arrays = frozen | weights
        model = jax.tree.unflatten(self._structure, [arrays[name] for name in self._names])
        tokens, learned, lengths, media = jax.tree.map(jnp.asarray, packed)
        batch = with_media(model.config, by_group(model.mesh, Batch.packed)(tokens, lengths), media, tokens.shape)
        return losses(model, batch, learned, self._recompute)

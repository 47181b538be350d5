"""Join the results of attending to separate parts of a context.

One block     one head of one token, a dimension to a thread
Shared        nothing, so there is no barrier or commit to get wrong
Registers     the running sum, and a few partial results whose loads are all in flight together
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.softmax import MASKED
from pallas_kernels.attention.tiles import HEAD_DIM, TILES
from pallas_kernels.common.mosaic import Interpret, Ref, kernel


def merge_splits(
    partial: Float32[Array, "slots group dim"],
    log_totals: Float32[Array, "slots group"],
    first: Int32[Array, " pairs"],
    counts: Int32[Array, " pairs"],
    members: int,
    dtype: DTypeLike,
    interpret: Interpret,
) -> Float[Array, "pairs members dim"]:
    """Weigh the results of `attend_pages` by their denominators, for the first `members` queries of each group.

    Pair p has `counts[p]` slots from `first[p]` on, and gets zeros if it has none. No other slot is read.
    """
    body = functools.partial(_merge, min(pl.cdiv(len(partial), len(first)), TILES.merge_splits))
    out = jax.ShapeDtypeStruct((len(first), members, HEAD_DIM), dtype)
    merge = kernel(body, interpret, {"head": len(first) * members}, out, kernel_name="attention_merge")
    return merge(partial, log_totals, first, counts)


def _merge(
    at_once: int,
    partial: Float32[Ref, "slots group dim"],
    log_totals: Float32[Ref, "slots group"],
    firsts: Int32[Ref, " pairs"],
    counts: Int32[Ref, " pairs"],
    out: Float[Ref, "pairs members dim"],
) -> None:
    pair, member = lax.div(lax.axis_index("head"), out.shape[1]), lax.rem(lax.axis_index("head"), out.shape[1])
    first, count = firsts[pair], counts[pair]
    last = first + count - 1

    def step(index: Int32[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        merged, peak, total = carry
        # Slots past the last repeat it with no weight, so that the loads need no branch and all wait together.
        slots = [first + index * at_once + offset for offset in range(at_once)]
        logs = [jnp.where(slot <= last, log_totals[jnp.minimum(slot, last), member], -jnp.inf) for slot in slots]
        parts = [partial[jnp.minimum(slot, last), member] for slot in slots]
        new_peak = functools.reduce(jnp.maximum, logs, peak)
        weights, shrink = [jnp.exp2(log - new_peak) for log in logs], jnp.exp2(peak - new_peak)
        merged = sum((weight * part for weight, part in zip(weights, parts, strict=True)), shrink * merged)
        return merged, new_peak, sum(weights, shrink * total)

    nothing = jnp.zeros(HEAD_DIM, jnp.float32), jnp.float32(MASKED), jnp.float32(0)
    merged, _, total = lax.fori_loop(0, pl.cdiv(count, at_once), step, nothing)
    out[pair, member] = (merged / jnp.maximum(total, 0.5)).astype(out.dtype)  # The heaviest slot alone adds one.

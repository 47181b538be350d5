"""What XLA does before and after the prefill kernel.

A visit is one token's query group attending to one of its blocks. Loading a page for each would move 64 KiB for the
sake of 4 KiB of queries. So the visits are sorted by page, each leaves a partial result, and those are merged token by
token. Tokens are taken a chunk at a time, which bounds the memory for partial results.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.attention.packing import Packing, locate_tokens
from pallas_kernels.attention.pages import PAGE_SIZE, Blocks
from pallas_kernels.attention.softmax import MASKED
from pallas_kernels.sparse.tiles import TILES

# The sorted visits among which the kernel looks for the end of a run, one to a thread. A chunk is whole windows.
WINDOW = 128


class Visits(NamedTuple):
    seen: Bool[Array, "chunks size kv_heads chosen"]
    """Whether each entry of the lists is a visit, and not padding or in the future."""
    targets: Int32[Array, "chunks visits"]
    """Sorted. The digits are chunk plus row, KV head, and block. The block one past the table's end means no visit."""
    slots: Int32[Array, "chunks visits"]
    """Where in its chunk each stood before the sort. The digits are token, KV head, and place in the list."""


def sort_visits(blocks: Blocks, packing: Packing) -> Visits:
    (tokens, kv_heads, chosen), width = blocks.shape, packing.page_table.shape[1]
    chunks, multiple = math.ceil(tokens / TILES.prefill_tokens), WINDOW // math.gcd(WINDOW, kv_heads * chosen)
    size = math.ceil(tokens / (chunks * multiple)) * multiple
    blocks = jnp.pad(blocks, ((0, chunks * size - tokens), (0, 0), (0, 0)))
    row, position = (x[:, None, None] for x in locate_tokens(len(blocks), *packing.spans))
    seen = (blocks >= 0) & (blocks <= position // PAGE_SIZE)

    # Chunks and rows both rise along the tokens, so one sort by their sum moves no visit out of its chunk.
    token, head, _ = jnp.indices(blocks.shape, jnp.int32, sparse=True)
    targets = ((token // size + row) * kv_heads + head) * (width + 1) + jnp.where(seen, blocks, width)
    slots = jnp.arange(targets.size, dtype=jnp.int32) % (size * kv_heads * chosen)
    # A visit's result does not depend on its neighbours, so their order is free.
    ordered = lax.sort_key_val(targets.ravel().astype(jnp.int32), slots, is_stable=False)
    return Visits(seen.reshape(chunks, size, kv_heads, chosen), *(x.reshape(chunks, -1) for x in ordered))


def merge_visits(
    partial: Float[Array, "visits group dim"],
    log_totals: Float32[Array, "visits group"],
    seen: Bool[Array, "size kv_heads chosen"],
) -> Float32[Array, "size kv_heads group dim"]:
    """Weigh each token's partial results by their denominators. A slot with no visit may hold anything."""
    log_totals = jnp.where(seen[..., None], log_totals.reshape(*seen.shape, -1), MASKED)
    weights = jnp.exp2(log_totals - log_totals.max(2, keepdims=True))
    weights = lax.optimization_barrier(weights / weights.sum(2, keepdims=True))  # or each dimension recomputes them
    terms = jnp.where(seen[..., None, None], partial.reshape(*weights.shape, -1) * weights[..., None], 0)
    # A sum of slices is one pass that writes straight into the output, as a reduction is not.
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=2))

"""Generation as pure functions of pytrees, for scripts that do their own `jax.jit`.

Bad values raise where they are known. Under `jit` they are not, so there a bad row gets NaN logits and the token -1.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float32, Int, PRNGKeyArray

from minimax_jax.config.dtypes import cache_dtype
from minimax_jax.engine.sampler import NO_TOKEN, Options, choose
from minimax_jax.errors import InputError, check_integer, check_token_ids, known
from minimax_jax.model.batch import Batch
from minimax_jax.model.cache import LayerCaches, allocate, describe_caches, pages_for
from minimax_jax.model.meshes import on_own_mesh
from minimax_jax.model.sequences import Media, with_media
from minimax_jax.model.sharding import by_group, sharding, ways
from minimax_jax.model.stack import MiniMax, forward, whole_logits
from pallas_kernels.attention.packing import Packing

Logits = Float32[Array, "batch vocab"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """The engine's KV pages and state pool, with a fixed share for each row of a batch.

    Every array's first axis is the batch, so `jax.tree.map(lambda x: x[order], cache)` reorders, repeats or drops rows.
    """

    layers: LayerCaches
    lengths: Int[Array, " batch"]
    """The number of tokens that each row holds."""
    max_length: int = field(metadata={"static": True})


@on_own_mesh
def init_cache(model: MiniMax, batch_size: int, max_length: int, *, kv_cache_dtype: DTypeLike = "auto") -> Cache:
    """An empty cache for `batch_size` sequences of up to `max_length` tokens, sharded like the model."""
    check_integer("batch_size", batch_size, least=1)
    check_integer("max_length", max_length, least=1)
    if batch_size % (groups := ways(model.mesh, "batch")):
        raise InputError(f"A batch of {batch_size} rows does not divide among data_parallel_size={groups} groups.")
    dtype = cache_dtype(kv_cache_dtype, model.dtype, model.mesh.devices.flat[0])
    row = describe_caches(model.config, model.mesh, model.dtype, dtype, pages=pages_for(max_length), slots=1)

    def for_each_row(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        (pages, *page), (batch, *rest) = array.shape, array.sharding.spec
        placed = jax.NamedSharding(model.mesh, jax.P(batch, None, *rest))
        return jax.ShapeDtypeStruct((batch_size, pages // groups, *page), array.dtype, sharding=placed)

    lengths = jax.ShapeDtypeStruct((batch_size,), jnp.int32, sharding=sharding(model.mesh, ("batch",)))
    return Cache(allocate(jax.tree.map(for_each_row, row)), allocate(lengths), max_length)


@on_own_mesh
def prefill(
    model: MiniMax,
    cache: Cache,
    tokens: Int[ArrayLike, "batch length"],
    lengths: Int[ArrayLike, " batch"],
    media: Media | None = None,
) -> tuple[Logits, Cache]:
    """Append the first `lengths[b]` tokens of each row to the cache, and return the logits that follow them.

    Call it again to feed a long prompt in chunks; a row given length 0 keeps its cache and gets NaN logits.
    Ids that must never be sampled, such as rows that have no token, get minus infinity.
    """
    tokens, lengths = _check_prompts(model, tokens, lengths, cache.lengths)
    _check_room(cache, lengths)
    return _extend(model, cache, tokens, lengths, media, decode=False)


@on_own_mesh
def decode_step(model: MiniMax, cache: Cache, tokens: Int[ArrayLike, " batch"]) -> tuple[Logits, Cache]:
    """Append one token to each row, and return the logits that follow it, as `prefill` does."""
    check_token_ids("tokens", tokens, ndim=1, vocab_size=model.config.vocab_size)
    tokens = jnp.asarray(tokens, jnp.int32)
    _check_rows(tokens, cache.lengths)
    ones = np.ones(len(tokens), np.int32)
    _check_room(cache, ones)
    return _extend(model, cache, tokens[:, None], ones, decode=True)


@on_own_mesh
def generate(
    model: MiniMax,
    tokens: Int[ArrayLike, "batch length"],
    lengths: Int[ArrayLike, " batch"],
    key: PRNGKeyArray,
    max_new_tokens: int = 32,
    *,
    stop_token_ids: Sequence[int] | Int[Array, " stops"] | None = None,
    temperature: ArrayLike = 0.0,
    top_p: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    min_p: ArrayLike = 0.0,
    kv_cache_dtype: DTypeLike = "auto",
    media: Media | None = None,
) -> tuple[Int[Array, "batch max_new_tokens"], Int[Array, " batch"]]:
    """Continue right-padded prompts in one program, which ends as soon as every row has stopped.

    Returns the new tokens, padded with zeros, and how many each row has, counting its stop token.
    `stop_token_ids` defaults to the model's own; pass `()` for none. Under `jit`, `max_new_tokens` must be static.
    """
    check_integer("max_new_tokens", max_new_tokens, least=1)
    tokens, lengths = _check_prompts(model, tokens, lengths, context=None)
    stops = model.stop_token_ids if stop_token_ids is None else stop_token_ids
    if len(stops):
        check_token_ids("stop_token_ids", stops, ndim=1, vocab_size=model.config.vocab_size)
    options = Options.spread(len(tokens), temperature, top_p, top_k, min_p)
    dtype = cache_dtype(kv_cache_dtype, model.dtype, model.mesh.devices.flat[0])
    return _generate(model, tokens, lengths, media, key, jnp.asarray(stops, jnp.int32), options, max_new_tokens, dtype)


@functools.partial(jax.jit, static_argnames="decode")
def _extend(
    model: MiniMax, cache: Cache, tokens: Array, lengths: Array, media: Media | None = None, *, decode: bool
) -> tuple[Logits, Cache]:
    def describe(tokens: Array, lengths: Array, context: Array) -> Batch:
        slots = jnp.arange(len(tokens), dtype=jnp.int32)
        page_table = jnp.arange(len(tokens) * pages_for(cache.max_length), dtype=jnp.int32).reshape(len(tokens), -1)
        packing = Packing(page_table, slots * width, lengths, context)
        return Batch.build(tokens.ravel(), packing, slots, decode=decode).ends_only()

    width = tokens.shape[1]
    sound = (model.vocabulary.contains(tokens) | (jnp.arange(width) >= lengths[:, None])).all(axis=1)
    sound &= (lengths >= 0) & (lengths <= width) & (cache.lengths + lengths <= cache.max_length)
    lengths = jnp.where(sound, lengths, 0)

    batch = with_media(
        model.config, by_group(model.mesh, describe)(tokens, lengths, cache.lengths), media, tokens.shape
    )
    hidden, pools = forward(model, batch, jax.tree.map(lambda x: lax.collapse(x, 0, 2), cache.layers))
    layers = jax.tree.map(lambda pool, before: pool.reshape(before.shape), pools, cache.layers)
    logits = model.vocabulary.mask(whole_logits(model, by_group(model.mesh, Batch.last_of)(batch, hidden)))
    # A row that has lost tokens counts as overfull from now on, so it never gives plausible logits again.
    held = jnp.where(sound, cache.lengths + lengths, cache.max_length + 1)
    return jnp.where((lengths > 0)[:, None], logits, jnp.nan), replace(cache, layers=layers, lengths=held)


class _Loop(NamedTuple):
    step: Int[Array, ""]
    cache: Cache
    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, " batch"]
    running: Bool[Array, " batch"]


@functools.partial(jax.jit, static_argnames=("limit", "kv_dtype"))
def _generate(
    model: MiniMax,
    prompts: Array,
    lengths: Array,
    media: Media | None,
    key: PRNGKeyArray,
    stops: Array,
    options: Options,
    limit: int,
    kv_dtype: jnp.dtype,
) -> tuple[Array, Array]:
    rows, width = prompts.shape

    def emit(loop: _Loop, logits: Logits, cache: Cache) -> _Loop:
        token = choose(logits, jax.random.split(jax.random.fold_in(key, loop.step), rows), options)
        tokens = loop.tokens.at[:, loop.step].set(jnp.where(loop.running, token, 0))
        running = loop.running & (token != NO_TOKEN) & ~jnp.isin(token, stops)
        return _Loop(loop.step + 1, cache, tokens, loop.lengths + loop.running, running)

    def advance(loop: _Loop) -> _Loop:
        latest = loop.tokens[:, loop.step - 1, None]
        return emit(loop, *_extend(model, loop.cache, latest, loop.running.astype(jnp.int32), decode=True))

    cache = init_cache(model, rows, width + limit, kv_cache_dtype=kv_dtype)
    loop = _Loop(jnp.int32(0), cache, jnp.zeros((rows, limit), jnp.int32), cache.lengths, jnp.ones(rows, bool))
    loop = emit(loop, *_extend(model, cache, prompts, lengths, media, decode=False))
    loop = lax.while_loop(lambda loop: (loop.step < limit) & loop.running.any(), advance, loop)
    return loop.tokens, loop.lengths


def _check_prompts(model: MiniMax, tokens: ArrayLike, lengths: ArrayLike, context: Array | None) -> tuple[Array, Array]:
    counts, held = known(lengths), 0 if context is None else known(context)
    lengths = jnp.asarray(lengths)
    check_token_ids("tokens", tokens, ndim=2, vocab_size=model.config.vocab_size, lengths=counts)
    tokens = jnp.asarray(tokens, jnp.int32)
    if lengths.shape != tokens.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise InputError(
            f"lengths must hold one integer for each of {len(tokens)} rows, not {lengths.dtype}{list(lengths.shape)}."
        )
    if context is not None:
        _check_rows(tokens, context)
    if counts is not None and (counts.min() < 0 or counts.max() > tokens.shape[1]):
        raise InputError(f"lengths must lie between 0 and the padded length {tokens.shape[1]}, not {counts.tolist()}.")
    if counts is not None and held is not None and (empty := np.flatnonzero(counts + held == 0)).size:
        raise InputError(f"The prompt in row {empty[0]} is empty. Give at least one token.")
    return tokens, lengths.astype(jnp.int32)


def _check_rows(tokens: Array, context: Array) -> None:
    if len(tokens) != len(context):
        raise InputError(f"tokens has {len(tokens)} rows, but the cache was made with batch_size={len(context)}.")


def _check_room(cache: Cache, lengths: ArrayLike) -> None:
    held, added = known(cache.lengths), known(lengths)
    if added is not None and (needed := np.max(added if held is None else held + added)) > cache.max_length:
        raise InputError(f"A row needs {needed} tokens, but the cache was made with max_length={cache.max_length}.")

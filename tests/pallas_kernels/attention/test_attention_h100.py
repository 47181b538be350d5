"""Compiled for an H100, a step writes its tokens into the donated cache and attends, and never copies the cache.

`python -m tests.pallas_kernels.attention.test_attention_h100` prints the bytes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import PAGE_SIZE, empty_pages, paged_decode, paged_prefill, write_pages
from tests import h100

# XLA writes one token by another route than many. The cache is so large that even its scales dwarf the temporaries.
STEPS = [("decode", 1, "float8_e4m3fn"), ("decode", 32, "bfloat16"), ("prefill", 2048, "float8_e4m3fn")]
PAGES, KV_HEADS = 8192, 8


def step(phase, cache, q, k, v, table, positions):
    cache = write_pages(cache, k, v, table[0, positions // PAGE_SIZE], positions, k[:, :1])
    if phase == "decode":
        return paged_decode(q, cache, table, positions + 1, kernels="pallas"), cache
    return paged_prefill(q, cache, table, *table[:, :3].T, kernels="pallas"), cache


def arguments(phase, tokens, stored):
    q, kv = jnp.zeros((tokens, 48, 128), jnp.bfloat16), jnp.zeros((tokens, KV_HEADS, 128))
    table = jnp.zeros((tokens if phase == "decode" else 4, 256), jnp.int32)
    return empty_pages(PAGES, KV_HEADS, 128, stored, index_dim=128), q, kv, kv, table, jnp.zeros(tokens, jnp.int32)


def compile_steps():
    gpu, found = jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), ("gpu",)), jax.P()), []
    for phase, tokens, stored in STEPS:
        shapes = jax.eval_shape(functools.partial(arguments, phase, tokens, stored))
        shapes = jax.tree.map(lambda x: x.update(sharding=gpu), shapes)
        compiled = h100.build(jax.jit(functools.partial(step, phase), donate_argnums=0), *shapes).compiled
        sizes, memory = [x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes[0])], compiled.memory_analysis()
        found.append([sum(sizes), min(sizes), memory.alias_size_in_bytes, memory.temp_size_in_bytes])
    return found


@pytest.mark.h100
def test_the_cache_is_updated_in_place():
    for cache, smallest_array, aliased, temporaries in h100.isolated(compile_steps):
        assert aliased == cache
        assert temporaries < smallest_array / 4


if __name__ == "__main__":
    for settings, (cache, _, aliased, temporaries) in zip(STEPS, h100.isolated(compile_steps), strict=True):
        print(*settings, f"cache {cache:,}, aliased {aliased:,}, temporaries {temporaries:,}")

"""Lightning decoding on a CPU's own kernel, which updates each state where it lies."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.lightning import xla
from pallas_kernels.lightning.segments import Pool, Rows, Slopes, Tokens
from pallas_kernels.lightning.xla import commit, prefill, verify
from pallas_kernels.native.library import call, differentiated_as

__all__ = ["activate_and_decode", "commit", "decode", "prefill", "verify"]


def _decode(
    q: Tokens, k: Tokens, v: Tokens, slopes: Slopes, pool: Pool, initial_index: Rows, final_index: Rows
) -> tuple[Float32[Array, "T H D"], Pool]:
    results = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (q, pool)]
    arrays = *(x.astype(jnp.float32) for x in (q, k, v)), jnp.expm1(-slopes), pool, initial_index, final_index
    out, pool = call("lightning", results, *arrays, aliases={4: 1})
    return out, pool


decode = functools.partial(differentiated_as, xla.decode, _decode)
activate_and_decode = functools.partial(xla.activate_and_decode, decode=decode)

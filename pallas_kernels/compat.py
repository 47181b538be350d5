"""Ways round XLA's CPU backend, which widens a whole FP8 array in order to touch a part of it.

In JAX 0.10 it does the same to bfloat16. Nor does it choose its dtypes or its vectors by the CPU at hand.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from pallas_kernels.dispatch import on_cpu

WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11)


def cpu_product_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which a CPU does best to multiply numbers that have `dtype`."""
    return jnp.dtype(dtype if dtype == jnp.bfloat16 and multiplies_bfloat16() else jnp.float32)


def multiplies_bfloat16() -> bool:
    """With these instructions a bfloat16 product is twice as fast as a float32 one, and without them it is slower."""
    return not WIDENS_BFLOAT16 and _cpu_has("avx512_bf16")


def compiler_options(device_kind: str) -> dict[str, Any]:
    """For `jax.jit`. XLA's loops use only half of an AVX-512 register unless they are told otherwise."""
    return {"xla_cpu_prefer_vector_width": 512} if device_kind == "cpu" and _cpu_has("avx512f") else {}


@functools.cache
def _cpu_has(feature: str) -> bool:
    listing = Path("/proc/cpuinfo")
    return listing.exists() and feature in listing.read_text().split()


def pin_to_loop(array: Array, counter: Int[Array, ""], always: bool = False) -> Array:
    """Tie `array` to a loop's counter, so that XLA cannot hoist a widened copy of it out of the loop.

    With `always`, it is tied whatever its dtype, for a loop that views it as another.
    """
    widens = on_cpu() and (always or array.dtype.itemsize == 1 or WIDENS_BFLOAT16)
    return jax.lax.optimization_barrier((array, counter))[0] if widens else array


def set_in_pages(stored: Array, pages: Int[Array, " tokens"], offsets: Int[Array, " tokens"], new: Array) -> Array:
    """`stored[pages, :, offsets] = new`, in place if `stored` is donated. A page out of range drops its token."""
    if stored.dtype.itemsize > 1 or not on_cpu():
        # With the heads as a slice, XLA's GPU backend would transpose the whole cache, and then transpose it back.
        index = pages[:, None], np.arange(stored.shape[1]), offsets[:, None]
        return stored.at[index].set(new, mode="drop", wrap_negative_indices=False)
    # NumPy does the write, on XLA's own buffer. Holding the cache as plain bytes would also avoid the copy, but then
    # its dtype would no longer name its format.
    result = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
    return buffer_callback(_set_on_host, result, input_output_aliases={0: 0})(stored, pages, offsets, new)


def _set_on_host(_context: Any, *buffers: Any) -> None:
    result, _, pages, offsets, new = map(np.asarray, buffers)
    kept = (pages >= 0) & (pages < len(result))
    result[pages[kept], :, offsets[kept]] = new[kept]

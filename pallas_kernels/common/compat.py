"""Ways round XLA's CPU backend, which upcasts a whole FP8 array in order to touch a part of it.

In JAX 0.10 it does the same to bfloat16. Nor does it choose its dtypes or its vectors by the CPU at hand.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from pallas_kernels.dispatch import is_cuda, is_host, with_cpu_form
from pallas_kernels.native.library import cpu_features

UPCASTS_BFLOAT16 = jax.__version_info__ < (0, 11)

_CAPTURED_OPTION = "xla_gpu_enable_command_buffer"
_CAPTURED_BY_DEFAULT = ["FUSION", "CONDITIONAL", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION"]
_CAPTURED_BY_DEFAULT += ["COLLECTIVES_KERNEL"] * (jax.__version_info__ >= (0, 12, 1))


def cpu_product_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which a CPU does best to multiply numbers that have `dtype`."""
    return jnp.dtype(dtype if dtype == jnp.bfloat16 and multiplies_bfloat16() else jnp.float32)


def multiplies_bfloat16() -> bool:
    """With these instructions a bfloat16 product is twice as fast as a float32 one, and without them it is slower."""
    return not UPCASTS_BFLOAT16 and "avx512_bf16" in cpu_features()


def compiler_options(mesh: Any) -> dict[str, Any]:
    """For `jax.jit`. XLA's loops use only half of an AVX-512 register unless they are told otherwise.

    On NVIDIA's GPUs, a loop outside a CUDA graph asks the host at every turn whether to go on.
    """
    if is_cuda(mesh) and _CAPTURED_OPTION not in os.environ.get("XLA_FLAGS", ""):
        return {_CAPTURED_OPTION: ",".join(["WHILE", *_CAPTURED_BY_DEFAULT])}
    return {"xla_cpu_prefer_vector_width": 512} if is_host(mesh) and "avx512f" in cpu_features() else {}


def _pin_on_cpu(array: Array, counter: Int[Array, ""], always: bool = False) -> Array:
    upcasts = always or array.dtype.itemsize == 1 or UPCASTS_BFLOAT16
    return jax.lax.optimization_barrier((array, counter))[0] if upcasts else array


@with_cpu_form(_pin_on_cpu)
def pin_to_loop(array: Array, counter: Int[Array, ""], always: bool = False) -> Array:
    """Tie `array` to a loop's counter, so that XLA cannot hoist an upcast copy of it out of the loop.

    With `always`, it is tied whatever its dtype, for a loop that views it as another.
    """
    return array


def _scatter(stored: Array, pages: Int[Array, " tokens"], offsets: Int[Array, " tokens"], new: Array) -> Array:
    """`stored[pages, :, offsets] = new`, in place if `stored` is donated. A page out of range drops its token."""
    # With the heads as a slice, XLA's GPU backend would transpose the whole cache, and then transpose it back.
    index = pages[:, None], np.arange(stored.shape[1]), offsets[:, None]
    return stored.at[index].set(new, mode="drop", wrap_negative_indices=False)


def _scatter_on_cpu(stored: Array, *written: Array) -> Array:
    """NumPy writes FP8, on XLA's own buffer. Plain bytes would avoid the copy too, but would not name their format."""
    if stored.dtype.itemsize > 1:
        return _scatter(stored, *written)
    result = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
    return buffer_callback(_set_on_host, result, input_output_aliases={0: 0})(stored, *written)


set_in_pages = with_cpu_form(_scatter_on_cpu)(_scatter)


def _set_on_host(_context: Any, *buffers: Any) -> None:
    result, _, pages, offsets, new = map(np.asarray, buffers)
    kept = (pages >= 0) & (pages < len(result))
    result[pages[kept], :, offsets[kept]] = new[kept]

"""The dtypes that the options name."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from minimax_jax.errors import check_choice
from pallas_kernels.attention.pages import FP8_FORMATS, WIDE_FORMATS

_WIDE = {dtype.name: dtype for dtype in WIDE_FORMATS}
_FP8 = {dtype.name.replace("float8", "fp8"): dtype for dtype in FP8_FORMATS}


def model_dtype(value: DTypeLike, auto: DTypeLike) -> jnp.dtype:
    return _choose("dtype", value, {"auto": jnp.dtype(auto), **_WIDE})


def cache_dtype(value: DTypeLike, auto: DTypeLike, device: jax.Device | None = None) -> jnp.dtype:
    """The format of the KV cache. "fp8" is the one that the device's hardware has."""
    fnuz = str(getattr(device, "compute_capability", "")).startswith("gfx942")
    native = _FP8["fp8_e4m3fnuz" if fnuz else "fp8_e4m3fn"]
    return _choose("kv_cache_dtype", value, {"auto": jnp.dtype(auto), **_WIDE, "fp8": native, **_FP8})


def _choose(option: str, value: DTypeLike, choices: dict[str, jnp.dtype]) -> jnp.dtype:
    name = jnp.dtype(value).name.replace("float8", "fp8") if isinstance(value, type | jnp.dtype) else value
    check_choice(option, name, choices)
    return choices[str(name)]

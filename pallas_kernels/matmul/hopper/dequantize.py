"""From a quantized slab in shared memory to 16-bit operands in registers.

As in the XLA version, a value is multiplied by its scale in float32 and rounded once.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, UInt16

from pallas_kernels.common.mosaic import WGMMA, Ref
from pallas_kernels.matmul.quantized import QuantizedWeight
from pallas_kernels.matmul.tiles import CHUNK, SLAB

# What `_decode` leaves out: the difference between the exponent biases of float16 and E2M1.
_E2M1_FACTOR = 2.0**14


def load_scales(
    weight: QuantizedWeight, expert: Int32[Array, ""], row: Int32[Array, ""], column: Int32[Array, ""], width: int
) -> list[Float32[Array, "*slab"]]:
    """The scales of a slab's next `width` columns, left to right. Each is one number, or one for each row."""
    rows, columns = weight.block
    first = lax.div(column, columns)

    def load(index: Int32[Array, ""]) -> Float32[Array, "*slab"]:
        if rows > 1:
            return weight.scales[expert, lax.div(row, rows), index]
        stored: Ref = weight.scales.at[expert, pl.ds(row, SLAB), index]
        scales = plgpu.load(stored, layout=WGMMA.reduce(1), optimized=False)
        if scales.dtype == jnp.uint8:
            return lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        return scales.astype(jnp.float32)

    if columns < CHUNK:
        scales = [load(first + offset) for offset in range(width // columns)]
    elif columns % width == 0:
        scales = [load(first)]
    else:
        scales = [load(lax.div(column + offset, columns)) for offset in range(0, width, CHUNK)]
    if weight.divisor is None:
        return scales
    factor = 1 / weight.divisor[expert, 0]
    return [scale * factor for scale in scales]


def dequantize(
    slab: Ref, chunk: int, scales: list[Float32[Array, "*slab"]], dtype: DTypeLike
) -> Float[Array, "slab chunk"]:
    """One chunk of a slab's columns, given the scales of them all. NVFP4 comes out in the order of `arrange`."""
    packed = slab.dtype == jnp.uint8
    width = CHUNK // 2 if packed else CHUNK
    values = plgpu.load(slab.at[:, pl.ds(chunk * width, width)], layout=WGMMA)
    span = slab.shape[1] // len(scales)
    own = scales[chunk * width // span :][: max(1, width // span)]
    if not packed:
        return _scale(values.astype(jnp.float32), own).astype(dtype)
    codes, own = values.astype(jnp.uint16), [scale * _E2M1_FACTOR for scale in own]
    return jnp.concatenate([_scale(_decode(half), own).astype(dtype) for half in (codes, codes >> 4)], axis=1)


def arrange(x: Float[Array, "rows in"]) -> Float[Array, "rows in"]:
    """Each chunk's even columns and then its odd ones, so that no nibble of NVFP4 has to change threads."""
    return x.reshape(len(x), -1, CHUNK // 2, 2).swapaxes(2, 3).reshape(x.shape)


def _decode(codes: UInt16[Array, "slab half"]) -> Float32[Array, "slab half"]:
    """The low nibbles over `_E2M1_FACTOR`. Moved into a float16's fields, even the subnormal code is right."""
    return lax.bitcast_convert_type((codes & 7) << 9 | (codes & 8) << 12, jnp.float16).astype(jnp.float32)


def _scale(values: Float32[Array, "slab width"], scales: list[Float32[Array, "*slab"]]) -> Float32[Array, "slab width"]:
    shape = (SLAB, values.shape[1] // len(scales))
    spread = [lax.broadcast_in_dim(scale, shape, tuple(range(scale.ndim))) for scale in scales]
    return values * jnp.concatenate([plgpu.layout_cast(part, WGMMA) for part in spread], axis=1)

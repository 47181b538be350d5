"""From a quantized slab in shared memory to 16-bit operands in registers.

As in the XLA version, a value's product with its scale is rounded once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, UInt8, UInt16

from pallas_kernels.common.mosaic import WGMMA, Ref
from pallas_kernels.matmul.quantized import QuantizedWeight, Weight
from pallas_kernels.matmul.tiles import CHUNK, SLAB

# What `_decode` leaves out: the difference between the exponent biases of float16 and E2M1.
_E2M1_FACTOR = 2.0**14
# The bits of 128 and of 1024: the powers of two from which these dtypes count in ones.
_COUNTS_FROM = {"bfloat16": 0x4300, "float16": 0x6400}


class Group(NamedTuple):
    """What a run of a slab's columns shares. Each is one number, or one for each row."""

    scale: Float[Array, "*slab"]
    zero: UInt8[Array, " slab"] | None = None


def load_groups(
    weight: QuantizedWeight, expert: Int32[Array, ""], row: Int32[Array, ""], column: Int32[Array, ""], width: int
) -> list[Group]:
    """Those of a slab's next `width` columns, left to right."""
    rows, columns = weight.block
    first = lax.div(column, columns)
    factor = None if weight.divisor is None else 1 / weight.divisor[expert, 0]

    def by_row(table: Ref, index: Int32[Array, ""]) -> Array:
        return plgpu.load(table.at[expert, pl.ds(row, SLAB), index], layout=WGMMA.reduce(1), optimized=False)

    def load(index: Int32[Array, ""]) -> Group:
        scale = weight.scales[expert, lax.div(row, rows), index] if rows > 1 else by_row(weight.scales, index)
        if scale.dtype == jnp.uint8:
            scale = lax.bitcast_convert_type(scale.astype(jnp.uint32) << 23, jnp.float32)
        if factor is not None:
            scale = scale.astype(jnp.float32) * factor
        return Group(scale, None if weight.zeros is None else by_row(weight.zeros, index))

    if width % columns == 0:
        return [load(first + offset) for offset in range(width // columns)]
    if columns % width == 0:
        return [load(first)]
    return [load(lax.div(column + offset, columns)) for offset in range(0, width, CHUNK)]


def dequantize(slab: Ref, chunk: int, groups: list[Group], dtype: DTypeLike) -> Float[Array, "slab chunk"]:
    """One chunk of a slab's columns, given the groups of them all. Packed codes come out in the order of `arrange`."""
    width = CHUNK // (2 * slab.dtype.itemsize if jnp.issubdtype(slab.dtype, jnp.integer) else 1)
    values = plgpu.load(slab.at[:, pl.ds(chunk * width, width)], layout=WGMMA)
    span = slab.shape[1] // len(groups)
    own = groups[chunk * width // span :][: max(1, width // span)]
    if slab.dtype == jnp.uint16:
        return _from_integers(values, own, jnp.dtype(dtype))
    if slab.dtype != jnp.uint8:
        return (values.astype(jnp.float32) * _spread([group.scale for group in own], width)).astype(dtype)
    codes, scales = values.astype(jnp.uint16), _spread([group.scale * _E2M1_FACTOR for group in own], width)
    return jnp.concatenate([(_decode(half) * scales).astype(dtype) for half in (codes, codes >> 4)], axis=1)


def arrange(x: Float[Array, "rows in"], weight: Weight) -> Float[Array, "rows in"]:
    """In each chunk, the first nibbles' columns, then the second's and so on, so that no code changes threads."""
    if not isinstance(weight, QuantizedWeight) or weight.packing == 1:
        return x
    return x.reshape(len(x), -1, CHUNK // weight.packing, weight.packing).swapaxes(2, 3).reshape(x.shape)


def _from_integers(words: UInt16[Array, "slab quarter"], groups: list[Group], dtype: jnp.dtype) -> Array:
    """Codes and zeros become floats by being put under an exponent, so most steps take two codes an instruction.

    Scales in another dtype multiply in float32, which float16 widens to faster than bfloat16 does.
    """
    narrow, wide = (dtype, dtype) if groups[0].scale.dtype == dtype else (jnp.dtype("float16"), jnp.dtype("float32"))

    def counted(integers: Array) -> Array:
        return lax.bitcast_convert_type(integers | _COUNTS_FROM[narrow.name], narrow)

    width, zeros = words.shape[1], [counted(each.astype(jnp.uint16)) for _, each in groups if each is not None]
    zero = _spread(zeros, width) if zeros else 2 ** jnp.finfo(narrow).nmant + 8
    scale = _spread([group.scale.astype(wide) for group in groups], width)
    steps = [counted(words >> shift & 15) - zero for shift in range(0, 16, 4)]
    return jnp.concatenate([(each.astype(wide) * scale).astype(dtype) for each in steps], axis=1)


def _decode(codes: UInt16[Array, "slab half"]) -> Float32[Array, "slab half"]:
    """The low nibbles over `_E2M1_FACTOR`. Moved into a float16's fields, even the subnormal code is right."""
    return lax.bitcast_convert_type((codes & 7) << 9 | (codes & 8) << 12, jnp.float16).astype(jnp.float32)


def _spread(by_group: Sequence[Float[Array, "*slab"]], width: int) -> Float[Array, "slab width"]:
    shape = (SLAB, width // len(by_group))
    spread = [lax.broadcast_in_dim(each, shape, tuple(range(each.ndim))) for each in by_group]
    return jnp.concatenate([plgpu.layout_cast(part, WGMMA) for part in spread], axis=1)

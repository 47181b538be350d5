"""The decode kernel: one read and one write of each state, and no tensor cores, so nothing is rounded to 16 bits.

One block     one head of one row, with one warpgroup
Shared        that head's float32 state, in bands of rows. All bands are requested at once, and each is updated
              and sent back while the next arrives.
Registers     one band, and the running sum of q * state
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.dispatch import launcher
from pallas_kernels.lightning.hopper.chunk import WGMMA, Ref, zeros
from pallas_kernels.lightning.tiles import TILES


@launcher
def decode(
    q: Float[Array, "B H D"],
    k: Float[Array, "B H D"],
    v: Float[Array, "B H D"],
    slopes: Float32[Array, " H"],
    pool: Float32[Array, "R H D D"],
    initial_index: Int32[Array, " B"],
    final_index: Int32[Array, " B"],
    *,
    interpret: plgpu.InterpretGPUParams | None,
) -> tuple[Float32[Array, "B H D"], Float32[Array, "R H D D"]]:
    """One step of the recurrence for each row."""
    rows, heads, dim = q.shape
    bands = dim // TILES.decode_rows
    pool_ref = jax.new_ref(pool)
    out = plgpu.kernel(
        _lightning_decode,
        out_type=jax.ShapeDtypeStruct(q.shape, jnp.float32),
        scratch_types=[plgpu.SMEM((bands, TILES.decode_rows, dim), jnp.float32), plgpu.Barrier(num_barriers=bands)],
        grid=(rows, heads),
        grid_names=("row", "head"),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=4096),
        interpret=interpret,
    )(*(x.astype(jnp.float32) for x in (q, k, v)), jnp.expm1(-slopes), initial_index, final_index, pool_ref)
    return out, jax.freeze(pool_ref)


def _lightning_decode(
    q: Float32[Ref, "B H D"],
    k: Float32[Ref, "B H D"],
    v: Float32[Ref, "B H D"],
    shrink: Float32[Ref, " H"],
    initial_index: Int32[Ref, " B"],
    final_index: Int32[Ref, " B"],
    pool: Float32[Ref, "R H D D"],
    out: Float32[Ref, "B H D"],
    smem: Float32[Ref, "bands height D"],
    arrived: Ref,
) -> None:
    row, head = lax.axis_index("row"), lax.axis_index("head")
    source, target = initial_index[row], final_index[row]
    bands, height, dim = smem.shape
    spans = [pl.ds(band * height, height) for band in range(bands)]

    @pl.when(source >= 0)
    def _() -> None:
        for band, span in enumerate(spans):
            plgpu.copy_gmem_to_smem(pool.at[source, head, span], smem.at[band], arrived.at[band])

    def along(axis: int, vector: Ref) -> Float32[Array, "height D"]:
        values = plgpu.load(vector, layout=WGMMA.reduce(1 - axis), optimized=False)
        return lax.broadcast_in_dim(values, (height, dim), (axis,))

    def incoming(band: int) -> Float32[Array, "height D"]:
        def load() -> Float32[Array, "height D"]:
            plgpu.barrier_wait(arrived.at[band])
            return plgpu.load(smem.at[band], layout=WGMMA)

        return lax.cond(source >= 0, load, lambda: zeros((height, dim)))

    def send(band: int, state: Float32[Array, "height D"]) -> None:
        @pl.when(target >= 0)
        def _() -> None:
            smem[band] = state
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem.at[band], pool.at[target, head, spans[band]])

    values, sums = along(1, v.at[row, head]), []
    for band, span in enumerate(spans):
        queries, keys = along(0, q.at[row, head, span]), along(0, k.at[row, head, span])
        state = incoming(band)
        # As in the XLA version, expm1 keeps the digits that a decay near 1 would lose.
        state = state + shrink[head] * state + keys * values
        send(band, state)
        sums.append((queries * state).sum(0))
    out[row, head] = sum(sums[1:], sums[0])
    plgpu.wait_smem_to_gmem(0)

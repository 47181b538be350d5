"""The router's scores, top-k and routing weights in one kernel.

One block     one token. Its scores are dealt out to the 128 threads or, if they do not divide, to each group of four.
Shared        only what a reduction across warps needs, which Mosaic synchronises
Registers     the scores, and the same with the bias, from which each expert is struck once it is chosen

The float32 product is XLA's. For few tokens it has to be split along the columns to fill the GPU, and the kernel adds
the parts up, which would otherwise be a launch.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, kernel
from pallas_kernels.dispatch import launcher
from pallas_kernels.matmul.dense import einsum
from pallas_kernels.router.xla import Chosen, Hidden, Weight

_PART_COLUMNS, _FEW_TOKENS = 384, 256


def choose_experts(
    x: Hidden, weight: Weight, bias: Array | None, first: Array, live: Array, count: int, scoring: str
) -> Chosen:
    parts = x.shape[1] // _PART_COLUMNS if len(x) <= _FEW_TOKENS and x.shape[1] % _PART_COLUMNS == 0 else 1
    logits = einsum("tpk,epk->pte", x.reshape(len(x), parts, -1), weight.reshape(len(weight), parts, -1))
    return launcher(functools.partial(_launch, count, scoring))(logits, bias, first, live)


def _launch(count: int, scoring: str, logits: Array, *rest: Array | None, interpret: Interpret) -> Chosen:
    out = [jax.ShapeDtypeStruct((logits.shape[1], count), dtype) for dtype in (jnp.int32, jnp.float32)]
    body, grid = functools.partial(_body, scoring), {"token": logits.shape[1]}
    # Scores can differ in their last digits alone, so this takes no fast approximations.
    chosen, weights = kernel(body, interpret, grid, out, compiler_params=None, kernel_name="choose_experts")(
        logits, *rest
    )
    return chosen, weights


def _body(
    scoring: str,
    logits: Float32[Ref, "parts tokens experts"],
    bias: Float32[Ref, " experts"] | None,
    first: Int32[Ref, " 1"],
    live: Int32[Ref, " tokens"],
    chosen: Int32[Ref, "tokens chosen"],
    weights: Float32[Ref, "tokens chosen"],
) -> None:
    token, experts = lax.axis_index("token"), logits.shape[2]
    layout = WGMMA.reduce(0) if experts % 128 else plgpu.Layout.WG_STRIDED((experts,), vec_size=1)
    parts = (plgpu.load(logits.at[part, token], layout=layout, optimized=False) for part in range(logits.shape[0]))
    own = functools.reduce(jnp.add, parts)
    if scoring == "softmax":
        scores = jnp.exp(own - own.max())
        scores = scores / scores.sum()
    else:
        scores = 1 / (1 + jnp.exp(-own))
    ranked = scores if bias is None else scores + plgpu.load(bias, layout=layout, optimized=False)

    expert, picked = plgpu.broadcasted_iota(jnp.int32, (experts,), 0, layout=layout), []
    for place in range(chosen.shape[1]):
        best = jnp.where(ranked == ranked.max(), expert, experts - 1).min()
        picked.append(jnp.where(expert == best, scores, 0).sum())
        ranked = jnp.where(expert == best, -jnp.inf, ranked)
        chosen[token, place] = jnp.where(live[token] > 0, best - first[0], -1)
    total = functools.reduce(jnp.add, picked)
    for place, score in enumerate(picked):
        weights[token, place] = score / total

"""Both versions of the matmul ops against a float64 loop.

`python -m tests.pallas_kernels.matmul.test_matmul` prints their errors.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.matmul import MLPWeights, QuantizedWeight, SwiGLU, linear, mlp, routed_mlp, xla
from pallas_kernels.matmul.quantized import AdaptedWeight
from pallas_kernels.matmul.tiles import TILES
from tests.pallas_kernels.forms import every_version, gpu_forms, running
from tests.support import exhaustive

BOUND, FP8_PRODUCT_BOUND, FP8_MLP_BOUND = 0.005, 0.03, 0.06
SILU, CLAMPED = SwiGLU(), SwiGLU(alpha=1.702, limit=1.5, offset=1.0)
FP8 = "FP8 blocks"
BLOCKS = {FP8: (128, 128), "MXFP8": (1, 32), "NVFP4": (1, 16), "MXFP4": (1, 32), "FP8 by row": None}
INT4 = {"int4": (32, jnp.bfloat16), "int4, zeros": (32, jnp.bfloat16), "AWQ": (128, "f2"), "int4 by row": (None, "f4")}
BLOCKS |= {name: (1, group) for name, (group, _) in INT4.items()}
E4M3 = jnp.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True, scope="module")
def _small_gpu():
    """On this, small arrays make blocks take several items, reuse stages, split columns and leave a band short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "multiprocessors", lambda: 3)
        for name, value in {"most_stages": 2, "least_split": 128, "band": 5}.items():
            patch.setattr(TILES, name, value)
        jax.clear_caches()
        yield
    jax.clear_caches()


def exact(weight):
    if isinstance(weight, AdaptedWeight):
        return exact(weight.base) + np.float64(weight.b) @ np.float64(weight.a)
    if not isinstance(weight, QuantizedWeight):
        return np.float64(weight)
    values, scales, divisor, zeros, g_idx = jax.tree.map(np.asarray, weight)
    if values.dtype == np.uint16:
        codes = np.stack([values // 16**place % 16 for place in range(4)], -1).reshape(len(values), -1)
        group = np.arange(codes.shape[1]) * scales.shape[1] // codes.shape[1] if g_idx is None else g_idx
        return (np.float64(codes) - (8 if zeros is None else zeros[:, group])) * np.float64(scales)[:, group]
    if values.dtype == np.uint8:
        values = np.stack([E2M1[values % 16], E2M1[values // 16]], -1).reshape(len(values), -1)
        values /= 1 if divisor is None else divisor[0]
    return np.float64(values) * np.kron(np.float64(scales), np.ones(np.array(values.shape) // scales.shape))


def to_fp8(x, group):
    groups = x.reshape(-1, group)
    scales = np.maximum(np.abs(groups).max(1, keepdims=True), 1e-20) / 448
    return (np.float64((groups / scales).astype(E4M3)) * scales).reshape(x.shape)


def mlp_loop(x, weights, activation, groups=None):
    """With `groups`, the inputs and the activations are rounded to FP8."""
    x = to_fp8(np.float64(x), groups[0]) if groups else np.float64(x)
    limit = activation.limit or np.inf
    gate, up = np.minimum(x @ exact(weights.gate).T, limit), np.clip(x @ exact(weights.up).T, -limit, limit)
    activations = gate / (1 + np.exp(-activation.alpha * gate)) * (up + activation.offset)
    return (to_fp8(activations, groups[1]) if groups else activations) @ exact(weights.down).T


def routed_loop(x, experts, routing_weights, weights, activation, groups=None):
    out = np.zeros(x.shape)
    for expert in range(weights.gate.shape[0]):
        tokens, places = np.nonzero(experts == expert)
        if len(tokens):
            outputs = mlp_loop(x[tokens], one(weights, expert), activation, groups)
            np.add.at(out, tokens, routing_weights[tokens, places, None] * outputs)
    return out


def one(stacks, expert=0):
    return jax.tree.map(lambda stack: stack[expert], stacks)


def stacks(name, hidden, width, count=3):
    rng = np.random.default_rng(0)

    def stack(rows, columns):
        values, size = rng.normal(size=(count, rows, columns)), columns**-0.5
        if name not in BLOCKS:
            return (values * size).astype(name)
        block = (1, columns) if "by row" in name else np.gcd(BLOCKS[name], (rows, columns))
        scales = 2 ** rng.uniform(-1.5, 1, (count, rows // block[0], columns // block[1]))
        codes = rng.integers(0, 256, (count, rows, columns // 2), np.uint8) if "4" in name or name in INT4 else None
        if name in INT4:
            zeros = None if name == "int4" else rng.integers(0, 16, scales.shape, np.uint8)
            return QuantizedWeight(codes.view(np.uint16), (scales * size / 5).astype(INT4[name][1]), zeros=zeros)
        if name == "MXFP4":
            return QuantizedWeight(codes, (scales * size / 3).astype(jnp.float8_e8m0fnu))
        if name == "NVFP4":
            return QuantizedWeight(codes, scales.astype(E4M3), np.float32(rng.uniform(2, 4, (count, 1)) / size))
        return QuantizedWeight(
            values.astype(E4M3), (scales * size).astype(jnp.float8_e8m0fnu if name == "MXFP8" else "f4")
        )

    return MLPWeights(stack(width, hidden), stack(width, hidden), stack(hidden, width))


def draw(tokens, hidden, dtype=jnp.bfloat16):
    """Each 128 columns have a peak of their own, so that a scale from the wrong ones shows.

    The peaks' digits are prime. Otherwise values fall midway between FP8 neighbours, where either would be right.
    """
    rng = np.random.default_rng(tokens)
    peaks = rng.choice([101, 127, 151, 199, 251], (tokens, hidden // 128)) / 64
    x = np.clip(rng.normal(size=(tokens, hidden)) / 3, -1, 1) * peaks.repeat(128, 1)
    x[:, ::128] = peaks
    return x.astype(dtype)


def poisoned(x, experts, weights):
    """The arguments of `routed_mlp`, with NaN in each token, share and expert that no choice in the stack needs."""
    count = weights.gate.shape[0]
    here, unused = (experts >= 0) & (experts < count), ~np.isin(np.arange(count), experts)
    x, weights = x.copy(), jax.tree.map(np.copy, weights)
    x[~here.any(1)] = np.nan
    for stack in jax.tree.leaves(weights):
        stack[unused] = 255 if stack.dtype.kind == "u" else np.nan
    routing_weights = np.where(here, np.random.default_rng(0).uniform(0.2, 1, experts.shape), np.nan)
    return x, experts, np.float32(routing_weights), weights


def run(op, kernels, *arguments, launches=None, **options):
    with running(kernels) as launched:
        out = np.asarray(op(*arguments, kernels=kernels, **options))
    assert out.dtype == np.float32
    assert kernels != "pallas" or launches in (None, len(launched))
    return out


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


ROUTINGS = {
    "random": np.random.default_rng(0).integers(0, 3, (37, 2)),
    "empty experts": np.random.default_rng(1).choice([0, 2], (37, 2)),
    "all on one expert": np.full((37, 2), 1),
    "some elsewhere": np.vstack([[-1, 3], np.random.default_rng(2).integers(-3, 6, (36, 2))]),
}


@every_version
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing_is_two_launches_and_nothing_unused_reaches_the_result(routing, kernels):
    arguments = poisoned(draw(37, 128), ROUTINGS[routing], stacks("bfloat16", 128, 192))
    out = run(routed_mlp, kernels, *arguments, total_experts=12, launches=2)
    assert error(out, routed_loop(*arguments, SILU)) < BOUND


@every_version
@pytest.mark.parametrize(("routing", "count"), [("some elsewhere", 3), ("all on one expert", 3), ("random", 70)])
def test_a_decode_steps_choices_are_sorted_and_rounded_in_one_launch_more(routing, count, kernels):
    experts = ROUTINGS[routing][:12] * (count // 3 + 10 * (count > 64))
    x, *rest = poisoned(draw(12, 128), experts, stacks("bfloat16", 128, 64, count))
    out = run(routed_mlp, kernels, np.float32(x), *rest, total_experts=4 * count, dtype=x.dtype, launches=3)
    assert error(out, routed_loop(x, *rest, SILU)) < BOUND


@every_version
def test_a_narrow_projection_is_the_float32_one_rounded(kernels):
    x, weight = draw(8, 256), one(stacks(FP8, 256, 256).up)
    with running(kernels):
        wide, narrow = jax.device_get([linear(x, weight, kernels=kernels, narrow=each) for each in (False, True)])
    assert narrow.dtype == x.dtype
    np.testing.assert_allclose(np.float32(narrow), wide, rtol=2**-8, atol=1e-5)


def test_amds_grouped_product_has_no_loop(monkeypatch):
    monkeypatch.setattr(xla, "has_grouped_product", lambda: True)
    x, experts, routing_weights, _ = poisoned(
        draw(37, 128), ROUTINGS["some elsewhere"], weights := stacks("bfloat16", 128, 64)
    )
    arguments = x, experts, routing_weights, weights
    assert error(run(routed_mlp, "xla", *arguments), routed_loop(*arguments, SILU)) < BOUND
    assert "while" not in str(jax.make_jaxpr(routed_mlp)(*arguments))


@every_version
def test_no_choice_in_the_stack_gives_zeros(kernels):
    arguments = poisoned(draw(37, 128), np.full((37, 2), -1), stacks("bfloat16", 128, 192))
    assert not run(routed_mlp, kernels, *arguments, total_experts=12).any()


# A width of 192 cuts FP8 blocks in half, as M2's would be over eight devices, and leaves the last item a slab short.
FORMATS = {
    "float16": (jnp.float16, [[2, 5, 0, -1]], 128, 64),
    FP8: (jnp.bfloat16, ROUTINGS["random"][:11], 384, 192),
    "MXFP8": (jnp.bfloat16, ROUTINGS["some elsewhere"][:11], 128, 192),
    "NVFP4": (jnp.float16, ROUTINGS["empty experts"][:11], 256, 64),
    "int4": (jnp.bfloat16, ROUTINGS["empty experts"][:11], 256, 64),
    "AWQ": (jnp.float16, ROUTINGS["empty experts"][:1], 256, 192),
}


@every_version
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_with_the_clamped_activation(name, kernels):
    dtype, experts, hidden, width = FORMATS[name]
    arguments = poisoned(draw(len(experts), hidden, dtype), np.array(experts), stacks(name, hidden, width))
    assert error(run(routed_mlp, kernels, *arguments, CLAMPED), routed_loop(*arguments, CLAMPED)) < BOUND


@every_version
def test_fp8_activations_in_large_tiles_on_a_device_with_some_of_the_experts(kernels):
    experts = np.random.default_rng(0).choice([0, 2, 9], (301, 2), p=[0.25, 0.05, 0.7])
    x = draw(301, 256)
    x[np.nonzero(experts == 0)[0][0]] = 0
    arguments = poisoned(x, experts, stacks(FP8, 256, 256))
    out = run(routed_mlp, kernels, *arguments, total_experts=12, fp8_activations=True, launches=3)
    assert error(out, routed_loop(*arguments, SILU, groups=(128, 128))) < BOUND
    assert BOUND < error(out, routed_loop(*arguments, SILU)) < FP8_MLP_BOUND


@every_version
@pytest.mark.parametrize("fp8_activations", [False, True])
def test_a_narrow_dense_mlp_that_is_split_along_its_columns(fp8_activations, kernels):
    x, weights = draw(3, 384), one(stacks(FP8, 384, 64))
    out = run(mlp, kernels, x, weights, CLAMPED, fp8_activations=fp8_activations)
    assert error(out, mlp_loop(x, weights, CLAMPED, (128, 64) if fp8_activations else None)) < BOUND


@every_version
@pytest.mark.parametrize(
    ("name", "tokens", "rows"),
    [
        ("MXFP8", 1, 64),
        ("NVFP4", 259, 256),
        ("MXFP4", 1, 64),
        ("FP8 by row", 1, 64),
        ("int4, zeros", 40, 64),
        ("AWQ", 3, 64),
        ("int4 by row", 1, 64),
    ],
)
def test_a_quantized_projection(name, tokens, rows, kernels):
    x, weight = draw(tokens, 512), one(stacks(name, 512, rows, 1).up)
    assert error(run(linear, kernels, x, weight, launches=1), np.float64(x) @ exact(weight).T) < BOUND


@every_version
def test_float16_sums_may_pass_its_range(kernels):
    x, weight = np.full((1, 128), 1e4, np.float16), one(stacks("NVFP4", 128, 64, 1).up)
    weight = weight._replace(divisor=weight.divisor / 100)
    expected = np.float64(x) @ exact(weight).T
    assert np.abs(expected).max() > 1e6
    assert error(run(linear, kernels, x, weight), expected) < BOUND


@every_version
def test_a_projection_of_fp8_activations_is_within_half_a_step_of_each(kernels):
    x, weight = draw(50, 256), one(stacks(FP8, 256, 256).up)
    out, x, weight = run(linear, kernels, x, weight, fp8_activations=True), np.float64(x), exact(weight)
    assert error(out, to_fp8(x, 128) @ weight.T) < BOUND < error(out, x @ weight.T) < FP8_PRODUCT_BOUND
    assert (np.abs(out - x @ weight.T) < np.abs(x) @ np.abs(weight).T / 16).all()


@every_version
@pytest.mark.parametrize("kept", [0, xla.MOST_KEPT])
def test_the_gradient_matches_the_loops_finite_differences(kernels, kept, monkeypatch):
    monkeypatch.setattr(xla, "MOST_KEPT", kept)
    x, experts, routing_weights, weights = poisoned(draw(37, 128), ROUTINGS["random"], stacks("bfloat16", 128, 192))
    d_out = np.random.default_rng(0).normal(size=x.shape)

    def loss(primals):
        x, routing_weights, weights = primals
        return (routed_mlp(x, experts, routing_weights, weights, total_experts=12, kernels=kernels) * d_out).sum()

    leaves, tree = jax.tree.flatten((x, routing_weights, weights))
    for index, gradient in enumerate(jax.tree.leaves(jax.jit(jax.grad(loss))((x, routing_weights, weights)))):
        step = np.float64(gradient) * 1e-6
        ends = []
        for moved in (np.float64(leaves[index]) + step, np.float64(leaves[index]) - step):
            first, *rest = tree.unflatten([*leaves[:index], moved, *leaves[index + 1 :]])
            ends.append((routed_loop(first, experts, *rest, SILU) * d_out).sum())
        assert step.any()
        assert (ends[0] - ends[1]) / 2 == pytest.approx((step * np.float64(gradient)).sum(), rel=0.01)


@gpu_forms()
@every_version
@pytest.mark.parametrize(("name", "tokens"), [("int4", 12), ("bfloat16", 1), *exhaustive((FP8, 37))])
def test_experts_with_an_adapter(name, tokens, kernels):
    def adapted(base, rng=np.random.default_rng(0)):  # noqa: B008
        count, rows, columns = base.shape
        a, b = rng.normal(size=(count, 4, columns)) / columns**0.5, rng.normal(size=(count, rows, 4)) / 2
        return AdaptedWeight(base, *(np.float32(each.astype(jnp.bfloat16)) for each in (a, b)))

    weights = MLPWeights._make(map(adapted, stacks(name, 128, 128)))
    arguments = poisoned(draw(tokens, 128), ROUTINGS["some elsewhere" if tokens > 1 else "random"][:tokens], weights)
    out = run(routed_mlp, kernels, *arguments, total_experts=12, launches=3 if tokens == 12 else 2)
    assert error(out, routed_loop(*arguments, SILU)) < BOUND


def print_errors():
    for name, fp8 in [*((name, False) for name in ("bfloat16", *FORMATS)), (FP8, True)]:
        x = draw(37, 512, jnp.float16 if name == "float16" else jnp.bfloat16)
        arguments = poisoned(x, ROUTINGS["random"], stacks(name, 512, 256))
        outs = [run(routed_mlp, kernels, *arguments, fp8_activations=fp8) for kernels in ("xla", "pallas")]
        print(name, "with FP8 activations" * fp8, *(f"{error(out, routed_loop(*arguments, SILU)):.1e}" for out in outs))


if __name__ == "__main__":
    print_errors()

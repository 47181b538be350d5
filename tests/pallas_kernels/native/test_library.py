"""Building and choosing the CPU's kernels, and what JAX's transformations make of them."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import paged_decode, paged_prefill
from pallas_kernels.lightning import select_kernels
from pallas_kernels.matmul import MLPWeights, QuantizedWeight, linear, mlp, routed_mlp
from pallas_kernels.native import building, library
from pallas_kernels.sparse import select_blocks, sparse_attention
from tests.pallas_kernels.forms import needs_native
from tests.pallas_kernels.matmul.test_matmul import stacks
from tests.pallas_kernels.paged import random_contents, scattered_cache

AVX512, AVX2 = building.TARGETS
X, WEIGHT = np.float32(np.random.RandomState(0).randn(2, 8, 24))

SANITIZED = """
import sys, pytest
from pathlib import Path
from pallas_kernels.native import building
building.library_path = lambda target: Path(sys.argv[1])
sys.exit(pytest.main([sys.argv[2], "-q", "-x", "-s", "-p", "no:cacheprovider"]))
"""


@pytest.fixture
def loading_again(caplog):
    caplog.set_level(logging.INFO)
    library.available.cache_clear()
    yield
    library.available.cache_clear()


def calls_a_kernel(function, *arrays):
    return "minimax_jax_" in str(jax.make_jaxpr(function)(*arrays))


@pytest.mark.skipif(not library.best_target() or not shutil.which("g++"), reason="needs g++, AVX2")
def test_where_they_can_be_compiled_the_installation_has_them():
    assert library.available()


@pytest.mark.parametrize(("features", "taken"), [(AVX512.features, AVX512), (AVX512.features[:-1], AVX2)])
def test_the_widest_vectors_that_the_cpu_has_are_taken(features, taken, monkeypatch, loading_again):
    monkeypatch.setattr(library, "cpu_features", lambda: frozenset(features))
    monkeypatch.setattr(library, "register", (paths := []).append)
    assert library.available()
    assert paths == [building.library_path(taken)]


@pytest.mark.parametrize(
    ("features", "contents", "cause"),
    [(("avx",), None, "need Linux and AVX2"), (AVX2.features, None, "not compiled"), (AVX2.features, "", "not load")],
)
def test_without_them_xla_runs_and_the_log_says_why(
    features, contents, cause, tmp_path, monkeypatch, caplog, loading_again
):
    if contents is not None:
        (tmp_path / "kernels.so").write_text(contents)
    monkeypatch.setattr(library, "cpu_features", lambda: frozenset(features))
    monkeypatch.setattr(library, "library_path", lambda target: tmp_path / "kernels.so")
    assert not calls_a_kernel(lambda *arrays: linear(*arrays), X, WEIGHT)
    np.testing.assert_allclose(linear(X, WEIGHT), X @ WEIGHT.T, atol=1e-5)
    assert caplog.text.count(cause) == 1


def test_a_library_from_other_sources_is_not_taken(tmp_path, monkeypatch):
    shutil.copytree(building.FOLDER, tmp_path / "native")
    before = building.library_path(AVX2).name
    monkeypatch.setattr(building, "FOLDER", tmp_path / "native")
    assert building.library_path(AVX2).name == before
    (tmp_path / "native" / "dot.h").write_text("")
    assert building.library_path(AVX2).name != before


@needs_native
def test_only_auto_takes_them():
    assert [calls_a_kernel(lambda *arrays, k=k: linear(*arrays, kernels=k), X, WEIGHT) for k in ("auto", "xla")] == [
        1,
        0,
    ]
    assert select_kernels("auto", head_dim=128, dtype=jnp.bfloat16) == "xla"


@needs_native
@pytest.mark.parametrize(
    "change",
    [
        {"scales": np.ones((5, 3), np.float32)},
        {"scales": np.ones((8, 6), np.float32)},
        {"zeros": np.ones((8, 1), np.uint8)},
        {"divisor": np.ones(0, np.float32)},
    ],
)
def test_a_weight_whose_parts_do_not_fit_never_reaches_the_kernel(change, monkeypatch):
    monkeypatch.setattr("pallas_kernels.matmul.xla.linear", lambda x, *_: x)
    weight = QuantizedWeight(np.ones((8, 6), np.uint16), np.ones((8, 3), np.float32))
    assert [calls_a_kernel(lambda *a: linear(*a), X, each) for each in (weight, weight._replace(**change))] == [1, 0]


@needs_native
def test_derivatives_are_those_of_xla_and_vmap_works():
    weights, experts = stacks("float32", 24, 16), np.arange(16).reshape(8, 2) % 4

    def gradients(kernels):
        def total(x, shares, weights):
            return jnp.square(routed_mlp(x, experts, shares, weights, kernels=kernels)).sum()

        return jax.jit(jax.grad(total, (0, 1, 2)))(X, X[:, :2], weights)

    jax.tree.map(np.testing.assert_array_equal, gradients("auto"), gradients("xla"))
    np.testing.assert_allclose(jax.jvp(lambda x: linear(x, WEIGHT), [X], [2 * X])[1], 2 * X @ WEIGHT.T, atol=1e-5)
    found = jax.vmap(linear, (0, None))(X.reshape(2, 4, 24), WEIGHT)
    np.testing.assert_allclose(found.reshape(8, 8), X @ WEIGHT.T, atol=1e-5)


@needs_native
def test_attention_has_the_tangents_of_xla():
    cache, table = scattered_cache(random_contents(np.random.RandomState(0), [20], 24))
    spans, q = np.array([[0], [1], [19]]), X[None, :2]

    def tangents(kernels):
        def attend(q):
            blocks = select_blocks(q, cache, table, *spans, block_size=4, top_blocks=2, kernels=kernels)
            return (
                paged_prefill(q, cache, table, *spans, kernels=kernels),
                paged_decode(q, cache, table, np.array([20]), kernels=kernels),
                sparse_attention(q, cache, blocks, table, *spans, block_size=4, kernels=kernels),
            )

        return jax.jvp(attend, [q], [q])[1]

    np.testing.assert_allclose(tangents("auto"), tangents("xla"), atol=1e-5, equal_nan=False)


@needs_native
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_no_weight_is_copied(dtype):
    def weight(*stack):
        values, scales = jax.ShapeDtypeStruct((*stack, 1024, 1024), dtype), np.ones((*stack, 8, 8), np.float32)
        return values if dtype == jnp.bfloat16 else QuantizedWeight(values, scales)

    def three(x, matrix, lone, stack):
        x = mlp(linear(x, matrix, narrow=True), jax.tree.map(lambda each: each[0], MLPWeights(*[lone] * 3)))
        return routed_mlp(x, np.eye(2, dtype=int), X[:2, :2], MLPWeights(*[stack] * 3), dtype=jnp.bfloat16)

    compiled = jax.jit(three).lower(np.ones((2, 1024), jnp.bfloat16), weight(), weight(1), weight(4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**18


@needs_native
def test_eight_devices_share_the_threads():
    x, weight = np.float32(np.random.RandomState(0).randn(2, 1024, 512))
    mesh, split = jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P(None, "x")
    local = lambda x, weight: jax.lax.psum(linear(x, weight), "x")  # noqa: E731
    product = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(split, split), out_specs=jax.P()))
    assert (mesh.size, calls_a_kernel(product, x[:8], weight)) == (8, True)
    for _ in range(20):
        np.testing.assert_allclose(product(x[:8], weight), x[:8] @ weight.T, atol=2e-4)


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize("target", [AVX2, AVX512], ids=lambda target: target.name)
def test_they_are_clean_under_the_sanitizers(target, tmp_path):
    """A CPU without AVX-512 runs the same 16 lanes in halves."""
    if not library.cpu_features().issuperset(target.features):
        target = target._replace(features=AVX2.features)
    options = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    building.compile_library(target, tmp_path / "kernels.so", options)
    runtimes = (subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", SANITIZED, tmp_path / "kernels.so", Path(__file__).with_name("test_kernels.py")]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[:3000]
    assert "skipped" not in run.stdout

"""What M3 adds: sparse layers in the engine, two weight formats, and the FP8 cache that serves every generation."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minimax_jax
from convert import open_checkpoint
from convert.config.dialects import parse_config
from convert.tensors.table import expected_tensors
from minimax_jax.chat.template import ChatTemplate
from minimax_jax.config.dtypes import cache_dtype
from minimax_jax.config.engine import LoadOptions
from minimax_jax.loading.prepare import describe_model
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.sharding import make_mesh
from minimax_jax.model.weights import named_weights
from minimax_jax.tokenizer import Tokenizer
from pallas_kernels.attention.pages import number_format
from tests import numpy_model, tiny
from tests.shared import shared
from tests.support import compilations, exhaustive, greedy, random_prompts, relative_errors, small_llm, token_ids


def test_forced_blocks_follow_the_equations_and_sparse_is_not_dense(tmp_path):
    rule = {"sparse_init_block": 1, "sparse_local_block": 2}
    folder, tokens = tiny.write_checkpoint(tmp_path, "m3", sparse_attention_config=rule), tiny.reference("m3")[0][:90]
    config, weights = numpy_model.read(folder)
    expected, llm = numpy_model.logits(config, weights, tokens), small_llm(folder)
    for chunk_size in (None, 1):
        np.testing.assert_allclose(llm.logits(tokens, chunk_size), expected, atol=1e-4, rtol=0)

    config["sparse_attention_config"]["sparse_topk_blocks"] = 100
    from_dense = relative_errors(numpy_model.logits(config, weights, tokens), expected)
    assert from_dense[:32].max() < 1e-9
    assert np.median(from_dense[32:]) > 0.05


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", *exhaustive("auto")])
def test_long_requests_survive_preemption_forks_and_stale_pages(checkpoint, kv_cache_dtype):
    """Index keys and scales must go wherever their KV pages go."""
    options = {"kv_cache_dtype": kv_cache_dtype, "tensor_parallel_size": 2, "max_num_batched_tokens": 32}
    llm = small_llm(checkpoint("m3"), **options)
    runner, allocator, prompts = llm._engine.runner, llm._engine.schedulers[0].allocator, random_prompts([110, 250])
    expected = [token_ids(llm.generate(prompt, greedy(30)))[0] for prompt in prompts]

    def spoil(x):
        return jax.device_put(np.full(x.shape, np.nan, number_format(x)).view(x.dtype), x.sharding)

    runner.state = runner.state._replace(caches=jax.tree.map(spoil, runner.state.caches))
    llm.reset_prefix_cache()
    del allocator.pages.free[5:]
    llm.warm_up()
    with compilations() as compiled:
        results = llm.generate(prompts, greedy(30, n=2))
    assert llm._engine.schedulers[0].preemptions
    assert [[output.token_ids for output in result.outputs] for result in results] == [[each] * 2 for each in expected]
    assert not compiled


@pytest.mark.parametrize(
    ("name", "option", "stored", "bound"),
    [
        ("hybrid", "fp8_e5m2", jnp.float8_e5m2, 0.05),
        ("m2", "fp8_e4m3fnuz", jnp.float8_e4m3fnuz, 0.05),
        ("m3", "fp8", jnp.float8_e4m3fn, 0.1),
    ],
)
def test_every_generation_runs_on_an_fp8_cache(checkpoint, caplog, name, option, stored, bound):
    """Four devices share two KV heads, so their scales are replicated too."""
    caplog.set_level(logging.INFO, "minimax_jax")
    llm, (tokens, expected) = (
        small_llm(checkpoint(name), kv_cache_dtype=option, tensor_parallel_size=4),
        tiny.reference(name),
    )
    assert 1e-3 < np.median(relative_errors(llm.logits(tokens), expected)) < bound

    pages = llm._engine.runner.state.caches[-1]
    assert pages.keys.dtype == stored
    assert name != "m3" or pages.index_keys.dtype.itemsize == 2
    # A key and a value of 16 bytes with a 4-byte scale each, and in two of M3's layers a 32-byte index key.
    token_bytes = {"hybrid": 40, "m2": 2 * 40, "m3": 3 * 40 + 2 * 32}[name]
    assert f"{jnp.dtype(stored)} KV cache of 2048 tokens at {token_bytes} bytes a token" in caplog.text


@pytest.mark.parametrize(("hardware", "expected"), [("gfx942", "e4m3fnuz"), ("gfx950", "e4m3fn"), ("9.0", "e4m3fn")])
def test_fp8_means_the_hardwares_own_format(hardware, expected):
    device = SimpleNamespace(compute_capability=hardware)
    assert cache_dtype("fp8", jnp.bfloat16, device).name == f"float8_{expected}"
    assert cache_dtype("fp8_e5m2", jnp.bfloat16, device) == jnp.float8_e5m2


def test_the_functional_layer_gives_the_engines_tokens_on_an_fp8_cache(checkpoint):
    (prompt,), folder = random_prompts([60]), checkpoint("m3")
    expected = token_ids(small_llm(folder, kv_cache_dtype="fp8").generate(prompt, greedy(12)))
    model, tokens = minimax_jax.load(folder, dtype="float32", tensor_parallel_size=4), [prompt["prompt_token_ids"]]
    found, _ = minimax_jax.generate(model, tokens, [60], jax.random.key(0), 12, stop_token_ids=(), kv_cache_dtype="fp8")
    assert found.tolist() == expected


@pytest.mark.parametrize(
    "name",
    [
        "m3-mxfp8",
        "m3-nvfp4",
        "samples/m3-mxfp8",
        "samples/m3.1-nvfp4",
        "samples/m3-mxfp8-head128",
        "samples/m2-fp8",
        "samples/m2-awq",
        "samples/m2-modelopt",
        "samples/m3-int4",
    ],
)
def test_quantized_weights_take_what_they_take_on_disk(checkpoint, name, record_property):
    folder = shared(name) if "/" in name else checkpoint(name)
    model = minimax_jax.load(folder, dtype="bfloat16", tensor_parallel_size=1, language_model_only=True)
    on_disk = sum(spec.nbytes for spec in open_checkpoint(folder).tensors.values())
    record_property("ratio", bytes_per_device(model) / on_disk)
    assert bytes_per_device(model) < 1.05 * on_disk
    if "m3" in name and "int4" not in name:
        assert named_weights(model)["layers.0.self_attn.q_proj.weight_scale_inv"].dtype == jnp.float8_e8m0fnu


def test_a_split_through_the_middle_of_a_packed_byte_is_refused():
    config = parse_config(tiny.make_config("m3-nvfp4", num_attention_heads=16, intermediate_size=16))
    mesh = make_mesh(config, 16, 1, devices=jax.devices() * 2)
    with pytest.raises(minimax_jax.InputError, match=r"w2\.weight_packed is stored as .* does not split 16 ways"):
        describe_model(config, expected_tensors(config), mesh, LoadOptions())


def test_the_released_template_takes_its_thinking_mode_and_refuses_audio():
    template, messages = (
        ChatTemplate(Tokenizer.find(shared("samples/m3")), 4096),
        [{"role": "user", "content": "Hi there"}],
    )
    enabled, disabled = (template.render(messages, thinking_mode=mode) for mode in ("enabled", "disabled"))
    assert "Hi there" in enabled
    assert enabled.endswith("<mm:think>")
    assert disabled.endswith("</mm:think>")
    with pytest.raises(minimax_jax.InputError, match="only text, images and video are supported"):
        template.render([{"role": "user", "content": [{"type": "input_audio"}]}])

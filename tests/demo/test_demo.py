"""The demo, on the real SmolLM2 weights."""

import json
from pydoc_data.topics import topics

import jsonschema
import numpy as np
import pytest
from scipy.special import log_softmax

from convert import open_checkpoint
from minimax_jax import SamplingParams
from minimax_jax.demo import SOURCE
from tests.server.agents import MessagesAgent
from tests.server.conftest import client_of, running
from tests.support import exhaustive, run_python, small_llm

pytestmark = [pytest.mark.hub]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, run_python("-m", "minimax_jax", "demo", "--output", folder, XLA_FLAGS=None, JAX_NUM_CPU_DEVICES="1")


def test_it_answers_and_says_what_it_is(demo):
    folder, run = demo
    assert (run.returncode, run.stdout) == (0, "The capital of France is Paris.\n"), run.stderr
    assert SOURCE in run.stderr
    assert sorted(path.name for path in folder.iterdir()) == ["hf", "orbax"]


@pytest.mark.live
@pytest.mark.parametrize("question", ["What is the capital of France?", *exhaustive("Explain why the sky is blue.")])
def test_its_float32_tokens_on_three_devices_are_the_original_models(demo, question):
    import torch
    import transformers

    original = transformers.AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    llm = small_llm(demo[0] / "orbax", tensor_parallel_size=3, max_num_seqs=1)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = original.generate(**prompt, max_new_tokens=40, do_sample=False)[0].tolist()
    (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=40))
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected


@pytest.mark.live
def test_its_float32_logits_are_the_original_models_though_its_heads_are_padded(demo, record_property):
    import torch
    import transformers

    llm = small_llm(demo[0] / "orbax", tensor_parallel_size=3, max_num_seqs=1)
    tokens = llm.get_tokenizer().encode(" ".join(topics["execmodel"].split()))[:192]
    with torch.no_grad():
        original = transformers.AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
        expected = original(torch.tensor([tokens])).logits[0].numpy()
    record_property("largest error", error := float(np.abs(llm.logits(tokens) - expected).max()))
    assert error < 1e-3
    config = open_checkpoint(demo[0] / "orbax").config
    assert (config.head_dim, config.rotary_dim, config.hidden_size) == (128, 64, 640)


@pytest.mark.parametrize("replies", [10, *exhaustive(100)])
def test_it_answers_through_each_protocol_and_sampled_replies_meet_a_json_schema(demo, monkeypatch, replies):
    monkeypatch.delenv("XLA_FLAGS")
    properties = {
        "city": {"type": "string", "minLength": 2, "maxLength": 20},
        "millions": {"type": "integer", "minimum": 0, "maximum": 40},
        "sights": {"type": "array", "items": {"enum": ["river", "castle", "beach"]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    request = {
        "messages": [{"role": "system", "content": "Use JSON."}, {"role": "user", "content": "Name a city."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
    }
    flags = ["--max-num-seqs", 16, "--max-num-batched-tokens", 32, "--dtype", "bfloat16"]
    with running(demo[0] / "orbax", *flags) as server, client_of(server.wait_until_ready()) as client:
        reply = client.chat.completions.create(model="tiny", n=replies, seed=0, temperature=1, timeout=900, **request)
        asked, greedy = [{"role": "user", "content": "What is the capital of France?"}], {"temperature": 0}
        answers = [
            client.chat.completions.create(model="tiny", messages=asked, **greedy).choices[0].message.content,
            client.responses.create(model="tiny", input=asked, **greedy).output_text,
            MessagesAgent(server, streamed=False)
            .client.messages.create(
                model="tiny", messages=asked, max_tokens=99, thinking={"type": "adaptive"}, extra_body=greedy
            )
            .content[0]
            .text,
        ]
    assert answers == ["The capital of France is Paris."] * 3
    texts = [choice.message.content for choice in reply.choices]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert len(texts) == replies
    assert len(set(texts)) > replies / 5


@pytest.mark.exhaustive
def test_an_e4m3_cache_barely_changes_its_predictions_on_real_text(demo, record_property):
    """The text is the Python manual's, which comes with the interpreter."""
    exact, narrow = (
        small_llm(
            demo[0] / "orbax", kv_cache_dtype=dtype, max_model_len=1000, max_num_seqs=1, max_num_batched_tokens=250
        )
        for dtype in ("float32", "fp8_e4m3fn")
    )
    tokens = exact.get_tokenizer().encode(" ".join(topics["execmodel"].split()))[:1000]
    assert len(tokens) == 1000
    p, q = (log_softmax(llm.logits(tokens), axis=-1) for llm in (exact, narrow))
    divergence = float(np.mean(np.sum(np.exp(p) * (p - q), axis=-1)))
    record_property("mean KL", float(divergence))
    assert 1e-4 < divergence < 0.01

"""The demo's two trained models on the Pallas kernels, in the interpreter, where an op that cannot use them raises."""

import json
import shutil

import numpy as np
import pytest

from convert import convert_checkpoint
from convert.padding import pad_checkpoint
from convert.restate import restate_llama
from minimax_jax import SamplingParams
from minimax_jax.demo import SMALL_HYBRID, SOURCE
from tests.interpreter import few_blocks, needs_pallas
from tests.support import exhaustive, greedy, logits_by_phase, relative_errors, small_llm

pytestmark = [needs_pallas, pytest.mark.interpreted]

SIZES = {"max_model_len": 128, "max_num_seqs": 1}
RECALL = [
    {"role": "user", "content": "A7 K3"},
    {"role": "assistant", "content": "OK."},
    {"role": "user", "content": "Which seat in K?"},
]


def first_layers(source, destination, count):
    """A Hugging Face folder's first layers, or all of them if `count` is None."""
    shutil.copytree(source, destination)
    config, index = (
        json.loads((source / name).read_text()) for name in ("config.json", "model.safetensors.index.json")
    )
    kinds = config["attn_type_list"][:count]
    kept = {
        name: shard
        for name, shard in index["weight_map"].items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < len(kinds)
    }
    config |= {"attn_type_list": kinds, "num_hidden_layers": len(kinds)}
    (destination / "config.json").write_text(json.dumps(config))
    (destination / "model.safetensors.index.json").write_text(json.dumps({"weight_map": kept}))
    return destination


@few_blocks()
def compare(exact, narrow, messages, count, record_property, **options):
    """The first `count` greedy tokens of float32 XLA, those of the kernels, and the kernels' median errors.

    Each is fed the former's reply, so if all of its choices are the same, it would have written that reply too.
    """
    reference = small_llm(exact, kernels="xla", **SIZES)
    (result,) = reference.chat(messages, greedy(count))
    prompt, reply = len(result.prompt_token_ids), result.outputs[0].token_ids
    tokens = result.prompt_token_ids + reply[:-1]
    expected = reference.logits(tokens)
    for kernels in ("xla", "pallas"):
        logits = logits_by_phase(
            small_llm(narrow, dtype="bfloat16", kernels=kernels, **SIZES, **options), tokens, prompt
        )
        errors = [float(np.median(part)) for part in np.split(relative_errors(logits, expected), [prompt])]
        record_property(f"{kernels}: median errors of {prompt} prefilled and {count - 1} decoded tokens", errors)
    return reply, logits[prompt - 1 :].argmax(-1).tolist(), errors


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    return restate_llama(SOURCE, tmp_path_factory.mktemp("smollm2") / "hf")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("fp8", "bound"), [(False, 0.02), *exhaustive((True, 0.1))], ids=["bfloat16", "FP8 weights and cache"]
)
@pytest.mark.parametrize(("layers", "count"), [(2, 2), *exhaustive((None, 4))])
def test_smollm2_picks_the_greedy_tokens_of_float32_xla(smollm2, tmp_path, record_property, layers, count, fp8, bound):
    exact = pad_checkpoint(first_layers(smollm2, tmp_path / "cut", layers), tmp_path / "padded")
    narrow = convert_checkpoint(exact, tmp_path / "fp8", quantize="fp8") if fp8 else exact
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"kv_cache_dtype": "fp8" if fp8 else "auto"}
    expected, chosen, errors = compare(exact, narrow, messages, count, record_property, **options)
    assert chosen == expected
    assert max(errors) < bound


@pytest.mark.parametrize("layers", [2, *exhaustive(None)])
def test_the_hybrid_picks_the_greedy_tokens_of_float32_xla(tmp_path, record_property, layers):
    padded = pad_checkpoint(first_layers(SMALL_HYBRID, tmp_path / "cut", layers), tmp_path / "padded")
    expected, chosen, errors = compare(padded, padded, RECALL, 2, record_property)
    assert chosen == expected
    assert max(errors) < 0.02


@pytest.mark.exhaustive
def test_the_hybrid_answers_a_recall_question(tmp_path):
    llm = small_llm(pad_checkpoint(SMALL_HYBRID, tmp_path / "padded"), dtype="bfloat16", kernels="pallas", **SIZES)
    (answer,) = llm.chat(RECALL, SamplingParams(temperature=0, max_tokens=8))[0].outputs
    assert (answer.text, answer.finish_reason) == ("K3", "stop")

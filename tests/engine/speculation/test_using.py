"""Choosing a method, being refused, and seeing what it gains."""

import json
import re

import numpy as np
import pytest

from convert import CheckpointError
from minimax_jax import InputError
from minimax_jax.demo import SMALL_HYBRID
from scripts.small_hybrid import eagle3
from tests import tiny_drafts
from tests.interpreter import needs_pallas, race_free
from tests.server.conftest import client_of, running
from tests.support import SMALL_FLAGS, greedy, small_llm

LOOKUP = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'method': 'ngram'}", "not valid JSON"),
        ("[1]", "must be an object"),
        ({"method": "mtp"}, "method must be one of ngram, eagle3, dspark, not 'mtp'"),
        ({"method": "ngram", "num_tokens": 3}, "no setting 'num_tokens'"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "at least 1"),
        ({"method": "ngram", "num_speculative_tokens": 99}, "at most 15"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "at most prompt_lookup_max"),
        ({"method": "ngram", "model": "someone/draft"}, "no draft model"),
        ({"method": "dspark", "revision": "main"}, "and it has none"),
        ({"method": "eagle3"}, "needs a `model`"),
        ({"method": "dspark", "draft_sample_method": "probabilistic"}, "must be one of greedy"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_is_looked_for(config, message):
    with pytest.raises(InputError, match=message):
        small_llm("/no/such/model", speculative_config=config)


def without(name):
    return lambda tensors: tensors.pop(name)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle3", {"hidden_size": 128}, "sets hidden_size to 128, but the target's is 64"),
        ("eagle3", {"vocab_size": 300}, "sets vocab_size to 300, but the target's is 288"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 30, 58]}}, "after 2, 31, 59 layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, "which disagree"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers to 2, which is not supported"),
        ("eagle3", {"rope_scaling": {"rope_type": "yarn"}}, "rope_type"),
        ("eagle3", {"intermediate_size": 32}, r"gate_proj.weight is bfloat16 \[96, 64\], but"),
        ("eagle3", {"edit": without("d2t")}, "lacks tensors that its config.json implies: d2t"),
        ("eagle3", {"edit": lambda tensors: tensors.update(d2t=np.full(96, 200))}, "d2t leads outside"),
        ("eagle3", {"architectures": ["LlamaForCausalLM"]}, "so it is no eagle3 draft"),
        ("eagle3-norms", {"fc_norm": False}, "would not use: fc_norm.0.weight"),
        ("dspark", {"dspark_markov_head_type": "gated"}, "dspark_markov_head_type"),
        ("dspark", {"dspark_block_size": 2}, "num_speculative_tokens is 3, but this draft gives at most 2"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_by_name(checkpoint, tmp_path, name, changes, message):
    config = {
        "method": name[:6],
        "model": tiny_drafts.write_draft(tmp_path, name, **changes),
        "num_speculative_tokens": 3,
    }
    with pytest.raises((CheckpointError, InputError), match=message):
        small_llm(checkpoint("m3"), speculative_config=config)


def test_a_draft_that_is_absent_or_does_not_split(checkpoint, draft):
    with pytest.raises(CheckpointError, match="a model that has one in a folder dspark/"):
        small_llm(checkpoint("m3"), speculative_config={"method": "dspark"})
    with pytest.raises(CheckpointError, match="4 attention heads and 2 KV heads do not split over 8 devices"):
        small_llm(
            checkpoint("m2"), tensor_parallel_size=8, speculative_config={"method": "eagle3", "model": draft("eagle3")}
        )


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_draft_keeps_its_own_number_formats(checkpoint, draft, load_format):
    config = {"method": "eagle3", "model": draft("eagle3"), "kv_cache_dtype": "bfloat16"}
    llm = small_llm(checkpoint("m3-mxfp8"), kv_cache_dtype="fp8", load_format=load_format, speculative_config=config)
    state, programs = llm._engine.runner.state, llm._engine.runner.programs
    assert (state.caches[0].dtype.name, state.drafting.kv.dtype.name) == ("float8_e4m3fn", "bfloat16")
    assert {np.asarray(weight).dtype.name for weight in programs.drafting.weights} == {"float32", "int32"}


def test_plan_counts_the_draft_as_the_engine_holds_it(checkpoint, draft, command, engine):
    def plan(*flags):
        return json.loads(command("plan", checkpoint("m2"), *SMALL_FLAGS, "--json", *flags)[1])

    config = json.dumps({"method": "eagle3", "model": str(draft("eagle3") / "config.json")})
    plain, drafting, runner = plan(), plan("--speculative-config", config), engine("m2", "eagle3")._engine.runner
    own = sum(4 * array.size for name, array in tiny_drafts.make_tensors("eagle3").items() if name != "t2d")
    assert (
        drafting["draft_bytes_per_device"]
        == drafting["weight_bytes_per_device"] - plain["weight_bytes_per_device"]
        == own
    )
    (keys, values, *_), last = runner.state.drafting
    assert drafting["kv_bytes_per_device"] - plain["kv_bytes_per_device"] == keys.nbytes + values.nbytes + last.nbytes


def test_generate_gives_the_same_reply_and_then_the_acceptance(checkpoint, command):
    asked = "generate", checkpoint("hybrid"), *SMALL_FLAGS, "--prompt", "Hi", "--temperature", 0, "--max-tokens", 60
    asked += "--presence-penalty", -2, "--frequency-penalty", -2
    (_, expected, _), (code, out, err) = command(*asked), command(*asked, "--speculative-config", LOOKUP)
    assert (code, out) == (0, expected)
    assert int(re.search(r"(\d+) of \d+ drafted tokens were accepted", err)[1]) > 20


@pytest.mark.slow
def test_a_server_streams_every_token_and_reports_acceptance(checkpoint):
    options = {"max_tokens": 60, "temperature": 0, "logit_bias": {97: 100}}
    with running(checkpoint("hybrid"), "--speculative-config", LOOKUP, module="minimax_jax") as server:
        chunks = client_of(server.wait_until_ready()).completions.create(
            model="tiny", prompt="Hi", stream=True, **options
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == "a" * 60
        metrics = server.wait_until_idle()
        assert (metrics["generated_tokens_total"], metrics["prompt_tokens_total"], metrics["compilations_total"]) == (
            60,
            2,
            0,
        )
        accepted = metrics["spec_decode_num_accepted_tokens_total"]
        assert (
            20
            < accepted
            <= metrics["spec_decode_num_draft_tokens_total"]
            <= 3 * metrics["spec_decode_num_drafts_total"]
        )
        assert 'spec_decode_num_accepted_tokens_per_pos_total{position="2"}' in server.get("/metrics").text
        server._wait_for(lambda: re.search(r"were cached; [1-9]\d* of \d+ drafted tokens", server.log))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_trained_eagle3_draft_gives_two_tokens_a_step(tmp_path, record_property):
    eagle3.train(tmp_path / "draft", steps=150, sequences=128)
    llm = small_llm(SMALL_HYBRID, max_num_seqs=1, speculative_config={"method": "eagle3", "model": tmp_path / "draft"})
    record_property("tokens a step", found := eagle3.tokens_a_step(llm, count=10))
    assert found > 2


@needs_pallas
@pytest.mark.interpreted
@pytest.mark.exhaustive
def test_a_whole_model_verifies_on_the_kernels(checkpoint):
    options = {"dtype": "bfloat16", "max_num_seqs": 1, "max_num_batched_tokens": 8, "speculative_config": LOOKUP}
    params = greedy(9, logit_bias={97: 100}, logprobs=0)
    expected = small_llm(checkpoint("head128"), **options | {"speculative_config": None}).generate("aaaa", params)
    with race_free():
        llm = small_llm(checkpoint("head128"), kernels="pallas", **options)
        llm._engine.policy.choose = lambda sequences: 3
        results = llm.generate("aaaa", params)
    assert llm.spec_decoding_stats.num_accepted_tokens_per_pos[2]
    assert results[0].outputs[0].cumulative_logprob == pytest.approx(expected[0].outputs[0].cumulative_logprob, abs=0.1)

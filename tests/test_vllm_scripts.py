"""Scripts as vLLM's users write them, and the arguments that they give."""

import datetime
import enum
import json
import re
import sys

import jax
import numpy as np
import pydantic
import pytest

from convert import convert_checkpoint
from minimax_jax import LLM, InputError, SamplingParams, StructuredOutputsParams
from tests import tiny
from tests.chat.helpers import M2_LIKE
from tests.support import SMALL, greedy, small_llm, token_ids

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(checkpoint):
    model = str(checkpoint("hybrid"))
    return LLM(model=model, tokenizer=model, trust_remote_code=True, enforce_eager=True, swap_space=4, seed=0, **SMALL)


def only(llm, prompt, **options):
    return llm.generate(prompt, greedy(12, **options))[0].outputs[0]


def test_the_script_that_generates(llm):
    prompts = ["My dog is called", "Two and two make"]
    sampling_params = llm.get_default_sampling_params()
    sampling_params.max_tokens, sampling_params.temperature, sampling_params.top_p = 5, 0.8, 0.95
    outputs = llm.generate(prompts=prompts, sampling_params=sampling_params, use_tqdm=False)
    assert [(output.prompt, len(output.outputs[0].token_ids)) for output in outputs] == [(each, 5) for each in prompts]


def test_the_script_that_chats(llm):
    conversation = [{"role": "system", "content": "Be kind"}, *HI, {"role": "assistant", "content": "Hello"}, *HI]
    (alone,) = llm.chat(conversation, greedy(4), use_tqdm=False)
    assert token_ids(llm.chat([conversation] * 3, greedy(4), use_tqdm=True)) == token_ids([alone]) * 3
    (other,) = llm.chat(conversation, greedy(4), chat_template="{% for m in messages %}{{ m.content }};{% endfor %}")
    assert other.prompt == "Be kind;Hi;Hello;Hi;"


def test_the_script_with_tools(llm):
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": {"type": "object"}}}]
    outputs = llm.chat(messages=HI, sampling_params=greedy(4), tools=tools, chat_template=M2_LIKE)
    messages = [*HI, {"role": "assistant", "content": outputs[0].outputs[0].text.strip()}]
    messages.append({"role": "tool", "content": "Rain", "tool_call_id": "a1b2c3d4e"})
    (second,) = llm.chat(messages, greedy(4), tools=tools, chat_template=M2_LIKE)
    assert re.search("forecast.*Rain", second.prompt, re.DOTALL)


def test_the_script_with_structured_outputs(llm):
    class Ticket(pydantic.BaseModel):
        kind: enum.Enum("Kind", {"bus": "bus", "train": "train"})
        day: datetime.date
        model_config = pydantic.ConfigDict(extra="forbid")

    def texts(**wanted):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**wanted), max_tokens=99, n=3)
        return [each.text for each in llm.generate("Answer:", sampling_params=params)[0].outputs]

    assert set(texts(choice=["Yes", "No/\n"])) <= {"Yes", "No/\n"}
    assert all(re.fullmatch(r"\w{3}@\d\.org", each, re.ASCII) for each in texts(regex=r"^\w{3}@\d\.org$"))
    assert all(map(Ticket.model_validate_json, texts(json=Ticket.model_json_schema())))
    assert all(map(Ticket.model_validate_json, texts(json=json.dumps(Ticket.model_json_schema()))))
    assert set(texts(grammar='root ::= "GO " way\nway ::= "up" | "down"')) <= {"GO up", "GO down"}
    assert set(texts(grammar='start: "a" B\nB: /[bc]/')) <= {"ab", "ac"}
    for wanted in (
        {"grammar": "root ::= ("},
        {"json": "{"},
        {"regex": "("},
        {"choice": []},
        {"regex": "a" * 2**20},
        {"regex": "a", "json": {}},
    ):
        with pytest.raises(InputError, match=r"structured_outputs|enforce"):
            texts(**wanted)


def test_logit_bias_moves_a_token_by_just_that_much(llm):
    logits = llm.logits(list(b"Once"))[-1, :256]
    best, second = np.argsort(-logits)[:2].tolist()
    gap = float(logits[best] - logits[second])
    assert [only(llm, "Once", logit_bias={second: gap * share}).token_ids[0] for share in (0.9, 1.1)] == [best, second]
    assert only(llm, "Once", logit_bias={"65": 100}).text == "A" * 12
    assert only(llm, "Once").token_ids[0] == best
    for bias in ({288: 1}, {1: 101}, {"a": 1}, {1: float("nan")}):
        with pytest.raises(InputError, match="logit_bias"):
            only(llm, "Once", logit_bias=bias)


def test_min_tokens_holds_back_every_kind_of_stop(llm):
    eager = {"ignore_eos": False, "logit_bias": {tiny.STOP_TOKEN: 100, 66: 70, 65: 40}}
    assert only(llm, "Once", **eager).token_ids == [tiny.STOP_TOKEN]
    assert only(llm, "Once", **eager, min_tokens=3, stop_token_ids=[66]).token_ids == [65, 65, 65, tiny.STOP_TOKEN]
    assert only(llm, "Once", logit_bias={65: 100}, min_tokens=3, stop="A").text == "AAA"


def test_what_stopped_a_reply_can_stay_in_it(llm):
    for stop in ({"stop": "A"}, {"stop_token_ids": [65]}):
        texts = [
            only(llm, "a", logit_bias={65: 100}, include_stop_str_in_output=kept, **stop).text for kept in (False, True)
        ]
        assert texts == ["", "A"]


def test_bad_words_are_kept_out_with_a_grammar_or_without(llm):
    bias = {"logit_bias": {65: 100, 66: 50}}
    assert only(llm, "A", **bias, bad_words=["AAA"]).text == "AAB" * 4
    assert only(llm, "A", **bias, bad_words=["A"]).text == "B" * 12
    held = {"structured_outputs": StructuredOutputsParams(regex="[AC]{4}"), **bias}
    assert only(llm, "A", **held, bad_words=["AA"]).text == "ACAC"
    with pytest.raises(InputError, match="bars every token"):
        only(llm, "A", **held, bad_words=["AA", "C"])


def test_a_final_message_is_continued_as_transformers_continues_it(llm):
    messages = [*HI, {"role": "assistant", "content": "Well, "}]
    for settings in (
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
    ):
        expected = llm.get_tokenizer().apply_chat_template(messages, tokenize=False, **settings)
        assert llm.chat(messages, greedy(1), **settings)[0].prompt == expected
    with pytest.raises(InputError, match="needs add_generation_prompt to be false"):
        llm.chat(messages, continue_final_message=True, add_generation_prompt=True)


def test_a_bar_shows_progress_only_at_a_terminal_and_if_it_is_wanted(llm, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    for terminal, wanted in [(False, True), (True, False), (True, True)]:
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        llm.generate(["a", "b", "c"], greedy(2), use_tqdm=wanted)
        out, err = capsys.readouterr()
        assert (out, "3/3" in err) == ("", terminal and wanted)


def test_quantizing_on_loading_gives_the_weights_that_conversion_stores(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", "head128")
    converted = convert_checkpoint(source, tmp_path / "fp8", quantize="fp8")
    engines = [small_llm(path, tensor_parallel_size=2, quantization="fp8")._engine for path in (source, converted)]
    ours, stored = (
        [np.asarray(x).tobytes() for x in jax.tree.leaves(each.runner.programs.weights)] for each in engines
    )
    assert ours == stored


def test_another_tokenizer_and_a_template_in_a_file(checkpoint, tmp_path):
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        small_llm(checkpoint("hybrid"), tokenizer=tmp_path)
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Its own: {{ messages[0].content }}")
    (file := tmp_path / "other.jinja").write_text("\ufeffOther: {{ messages[0].content }}")
    for options, prompt in [({}, "Its own: Hi"), ({"chat_template": file}, "Other: Hi")]:
        assert small_llm(checkpoint("hybrid"), tokenizer=tmp_path, **options).chat(HI, greedy(1))[0].prompt == prompt

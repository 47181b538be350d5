"""Conversations as agents send them."""

import json

import pytest

from minimax_jax import InputError
from minimax_jax.chat import template as templates
from minimax_jax.errors import ContextLengthError
from tests import tiny
from tests.chat.helpers import M1_LIKE, M2_LIKE, M3_LIKE, TEMPLATES, prompt_of, source_of, template_of

ASK = {"role": "user", "content": "Go."}


def calling(*ids, arguments="{}"):
    return {
        "role": "assistant",
        "tool_calls": [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids],
    }


def results(*ids):
    return [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in ids]


@pytest.fixture(params=TEMPLATES)
def template(request, tmp_path):
    return template_of(tmp_path, source_of(request.param))


def test_results_are_put_in_the_order_of_their_calls(template):
    for calls in ([calling(*"abc")], [calling("a"), calling("b", "c")]):
        prompt = prompt_of(template, [ASK, *calls, *results(*"cab"), calling("b", "a"), *results(*"ab")])
        assert [piece[0] for piece in prompt.split("result ")[1:]] == list("abcba")


def test_results_with_no_id_take_the_calls_that_are_left(tmp_path):
    prompt = prompt_of(template_of(tmp_path, M2_LIKE), [ASK, calling(*"abc"), *results("b", None, "a")])
    assert [piece[0] for piece in prompt.split("result ")[1:]] == list("abN")


@pytest.mark.parametrize(
    ("ids", "message"), [("x", "'x', is no call's"), ("b", "'a' has no result"), ("aa", "several")]
)
def test_a_result_that_would_go_to_another_call_is_refused(tmp_path, ids, message):
    with pytest.raises(InputError, match=message):
        template_of(tmp_path, M2_LIKE).render([ASK, calling("a", "b"), *results(*ids)])


def test_every_instruction_reaches_the_prompt_in_order(template):
    said = [
        ("system", "One."),
        ("developer", "Two."),
        ("user", "Why Three.?"),
        ("assistant", "So."),
        ("system", "Three."),
    ]
    prompt = prompt_of(template, [*({"role": role, "content": text} for role, text in said), ASK])
    assert prompt.count("Three.") == 2
    assert prompt.index("One.") < prompt.index("Two.") < prompt.index("Three.") < prompt.index("Go.")


def test_a_dropped_message_is_noticed_though_its_text_occurs_elsewhere(tmp_path):
    with pytest.raises(InputError, match="drops message 0"):
        template_of(tmp_path, "{{ messages[-1].content }}").render([ASK, ASK])


def test_a_call_that_was_cut_off_anywhere_can_be_sent_back(tmp_path):
    whole = json.dumps({"n": -1.5e-7, "on": True, "xs": [{"a": "b"}, 2], "s": 'é😀 "q" \\ the end'})
    tagged, in_json = (template_of(tmp_path, source) for source in (M2_LIKE, M1_LIKE))
    for end in range(1, len(whole)):
        chat = [ASK, calling("a", arguments=whole[:end]), *results("a")]
        assert whole[:end] in prompt_of(in_json, chat)
        prompt = prompt_of(tagged, chat)
        tagged.control.encode(prompt)
        assert ('"on">true' in prompt, "\\ the" in prompt) == ("true" in whole[:end], "the" in whole[:end])


@pytest.mark.parametrize(("source", "tag"), [(M3_LIKE, "think"), (M2_LIKE, "mm:think")])
def test_reasoning_in_another_models_tags_is_reasoning(tmp_path, source, tag):
    turns = {"content": f"<{tag}>\nHm.\n</{tag}>\n\nYes."}, {"content": "Yes.", "reasoning_content": "Hm."}
    assert len({template_of(tmp_path, source).render([ASK, {"role": "assistant", **each}]) for each in turns}) == 1


@pytest.mark.parametrize("name", ["thinking", "enable_thinking"])
def test_the_thinking_switch_takes_effect(tmp_path, name):
    m3, m2 = (template_of(tmp_path, "{# thinking #}" + source) for source in (M3_LIKE, M2_LIKE))
    assert m3.render([ASK], **{name: False}).endswith("</mm:think>")
    assert m3.render([ASK], **{name: True}).endswith("<mm:think>")
    assert m2.render([ASK], **{name: True}) == m2.render([ASK])
    assert m2.render([ASK], **{name: False}) == m2.render([ASK]) + "\n</think>\n\n"
    assert template_of(tmp_path, M1_LIKE).render([ASK], **{name: False}).endswith("|><think>\n\n</think>\n\n")
    with pytest.raises(InputError, match="cannot turn reasoning on"):
        template_of(tmp_path, tiny.CHAT_TEMPLATE).render([ASK], **{name: True})


def test_reasoning_effort_is_mapped_to_what_a_model_can_do(tmp_path):
    m3, without = (template_of(tmp_path, source) for source in (M3_LIKE, M3_LIKE.replace("get(thinking_mode", "get(0")))
    for effort, mode in {"none": "disabled", "low": "adaptive", "max": "enabled"}.items():
        assert m3.render([ASK], reasoning_effort=effort) == m3.render([ASK], thinking_mode=mode)
        assert without.render([ASK], reasoning_effort=effort) == m3.render([ASK], thinking_mode=mode)
    assert m3.render([ASK], reasoning_effort="max", thinking=False).endswith("</mm:think>")


@pytest.mark.parametrize(
    "loop",
    [
        "{% for a in range(99999) %}{% for b in range(99999) -%}{% continue %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_loops_is_stopped(tmp_path, monkeypatch, loop):
    monkeypatch.setattr(templates, "_STEPS", 1000)
    with pytest.raises(InputError, match="run for too long"):
        template_of(tmp_path, loop + tiny.CHAT_TEMPLATE).render([ASK])


def test_counting_its_steps_changes_no_white_space(tmp_path):
    source = "\n  {% for m in messages %}\n  {{ m.content }}\n {%- for x in 'yz' -%} \n{{ x }}{% endfor +%}\n"
    template = template_of(tmp_path, source + "{% generation %}\nb {% endgeneration %}\n{% endfor %}\n")
    assert template.render([ASK]) == template._pretrained.apply_chat_template([ASK], tokenize=False)


def test_a_chat_far_beyond_the_context_is_refused_before_it_is_rendered(tmp_path):
    with pytest.raises(ContextLengthError, match="far more than fit in 4096 tokens"):
        template_of(tmp_path, "{{ raise_exception('rendered') }}").render([ASK] * 100_000)

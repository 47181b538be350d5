import copy
import json

import pytest

from minimax_jax import CheckpointError, InputError
from minimax_jax.chat.template import ChatTemplate
from minimax_jax.engine.sequence import Sequence
from minimax_jax.tokenizer import Tokenizer
from tests import tiny
from tests.chat.helpers import M2_LIKE, TEXT_01_LIKE, prompt_of, template_of
from tests.shared import shared
from tests.support import SMALL_FLAGS, greedy, small_llm

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"z": {}, "a": {}}}}}]
CALL = {"id": "call-1", "type": "function", "function": {"name": "add", "arguments": '{"z": 1, "a": "é"}'}}
ROUND_TRIP = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Add "}, {"type": "text", "text": "them."}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call-1", "content": "3"},
]


def test_chat_and_stream_go_through_the_template(checkpoint):
    llm, messages = small_llm(checkpoint("m2")), [{"role": "user", "content": "Hi"}]
    (result,) = llm.chat(messages, greedy(8))
    assert result.prompt_token_ids == [258, *b"Hi", 256, 259]
    assert "".join(llm.stream(messages, greedy(8))) == result.outputs[0].text
    assert [each.outputs for each in llm.chat([messages, messages], greedy(8))] == [result.outputs] * 2
    assert llm.chat(messages, greedy(1), chat_template_kwargs={"add_generation_prompt": False})[0].prompt.endswith(
        "<|end|>"
    )


def test_a_template_that_reads_only_parts_gets_parts_named_results_and_written_calls(tmp_path):
    source = "{# <tool_calls> #}{% for m in messages %}[{{ m.content[0].name }}|{{ m.content[0].text }}]{% endfor %}"
    messages = copy.deepcopy(ROUND_TRIP)
    calls = '<tool_calls>\n{"name": "add", "arguments": {"z": 1, "a": "é"}}\n</tool_calls>'
    assert prompt_of(template_of(tmp_path, source), messages) == f"[|Be brief.][|Add them.][|{calls}][add|3]"
    assert messages == ROUND_TRIP


@pytest.mark.parametrize("name", ["m1", "m2-fp8"])
def test_the_released_templates_give_transformers_token_ids(name):
    tokenizer = Tokenizer.find(shared(f"samples/{name}"))
    arguments = json.loads(CALL["function"]["arguments"])
    if name == "m1":
        written = (
            f"<tool_calls>\n{json.dumps({'name': 'add', 'arguments': arguments}, ensure_ascii=False)}\n</tool_calls>"
        )
        texts = {"system": "Be brief.", "user": "Add them.", "assistant": written, "tool": "3"}
        native = [
            {"role": role, "content": [{"type": "text", "text": text, "name": "add"}]} for role, text in texts.items()
        ]
    else:
        native = copy.deepcopy(ROUND_TRIP)
        native[2] |= {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    prompt = (template := ChatTemplate(tokenizer, 4096)).render(ROUND_TRIP, TOOLS)
    expected = tokenizer.pretrained.apply_chat_template(native, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert template.control.encode(prompt) == expected
    assert '{"z": {}, "a": {}}' in prompt


@pytest.mark.parametrize(
    ("messages", "tools", "message"),
    [
        ([], None, "non-empty list"),
        ("Hi", None, "non-empty list"),
        ([{"role": "robot", "content": "Hi"}], None, "role is one of"),
        ([{"role": "user"}], None, "content of message 0"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "only text"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{a: 1"}}]}],
            None,
            "JSON object",
        ),
        (ROUND_TRIP[:2], TOOLS, "no place for tools"),
        (ROUND_TRIP, None, "no place for tool calls"),
    ],
)
def test_messages_that_would_be_lost_or_misread_are_refused(tmp_path, messages, tools, message):
    with pytest.raises(InputError, match=message):
        template_of(tmp_path, tiny.CHAT_TEMPLATE).render(messages, tools)


def test_a_message_that_the_template_drops_is_refused(tmp_path):
    template = template_of(tmp_path, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(InputError, match="drops message 0, a system message"):
        template.render(ROUND_TRIP[:2])


def test_a_missing_template_or_a_damaged_tokenizer_is_named(tmp_path):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        ChatTemplate(Tokenizer.find(tmp_path), 4096)
    (tmp_path / "tokenizer.json").write_text("version 1")
    with pytest.raises(CheckpointError, match="tokenizer"):
        Tokenizer.find(tmp_path)


def test_files_saved_on_windows_give_the_same_prompt(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "m2")
    (folder / "chat_template.jinja").write_text("<|user|>\n{{ messages[0].content }}")
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    (result,) = small_llm(folder).chat([{"role": "user", "content": "Hi"}], greedy(1))
    assert result.prompt_token_ids == [258, *b"\nHi"]


def test_a_checkpoints_own_tokenizer_code_never_runs(tmp_path):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "custom.py").write_text("raise SystemExit('ran')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Tokenizer.find(tmp_path).encode("Hi") == list(b"Hi")


def released(folder, name):
    return template_of(folder, shared(f"templates/{name}.jinja").read_text())


@pytest.mark.parametrize(("name", "tag"), [("stand-in", "think"), ("m1", "think"), ("m2", "think"), ("m3", "mm:think")])
def test_every_spelling_of_earlier_reasoning_renders_one_prompt(tmp_path, name, tag):
    template = template_of(tmp_path, M2_LIKE) if name == "stand-in" else released(tmp_path, name)
    spellings = [
        {"content": "Sure.", "reasoning_content": "I should add."},
        {"content": "Sure.", "reasoning": "I should add.", "reasoning_content": None},
        {"content": "Sure.", "reasoning_details": [{"text": "I should "}, {"type": "reasoning.text", "text": "add."}]},
        {"content": f"<{tag}>\nI should add.\n</{tag}>\n\nSure."},
        {"content": f"I should add.</{tag}>Sure."},
        {"content": f"<{tag}>I should add.</{tag}>Sure.", "reasoning": "I should add."},
    ]
    (prompt,) = {template.render([*ROUND_TRIP[:2], ROUND_TRIP[2] | each, ROUND_TRIP[3]], TOOLS) for each in spellings}
    assert prompt.count("I should add.") == 1


def test_a_tag_in_the_content_beside_reasoning_is_content(tmp_path):
    answer = {"role": "assistant", "content": "Close it with </think>, twice: </think>.", "reasoning_content": ""}
    assert answer["content"] in prompt_of(released(tmp_path, "m2"), [ROUND_TRIP[1], answer])


@pytest.mark.parametrize(("name", "expected"), [("m1", "M1"), ("m2", "M2"), ("m3", "M3")])
def test_the_template_names_the_format(tmp_path, name, expected):
    assert released(tmp_path, name).format.name == expected
    assert template_of(tmp_path, tiny.CHAT_TEMPLATE).format.name == "plain text"


def test_roles_get_the_names_that_the_template_knows(tmp_path):
    prompt = prompt_of(template_of(tmp_path, TEXT_01_LIKE), ROUND_TRIP, TOOLS)
    assert '<function_call>```typescript\nfunctions.add({"z": 1, "a": "é"})\n```<|end|>[functionadd]3' in prompt
    assert template_of(tmp_path, M2_LIKE).render([{"role": "developer", "content": "Hi"}]).startswith("<|system|>Hi")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"effort": "low"}, "'effort', which is no setting"),
        ({"message": "Hi"}, "'message', which is no setting"),
        ({"thinking": "no"}, "thinking must be true or false"),
        ({"thinking": True, "thinking_mode": "disabled"}, "contradicts"),
        ({"chat_template": "{{ 1 }}"}, "'chat_template', which is no setting"),
        ({"messages": []}, "'messages', which is no setting"),
        ({"thinking_mode": "off"}, "one of enabled, disabled, adaptive"),
    ],
)
def test_a_setting_that_the_template_would_ignore_is_refused(tmp_path, variables, message):
    template = template_of(tmp_path, "{# <mm:think> effort #}{{ thinking_mode }}" + tiny.CHAT_TEMPLATE)
    assert template.render(ROUND_TRIP[:2], thinking_mode="disabled").startswith("disabled")
    with pytest.raises(InputError, match=message):
        template.render(ROUND_TRIP[:2], **variables)


def test_llm_chat_and_the_chat_command_set_the_reasoning_apart(tmp_path, command, monkeypatch):
    """The closing tag is a special token here, which must not be skipped with the others."""
    folder = tiny.write_checkpoint(tmp_path, "m2")
    (folder / "chat_template.jinja").write_text(M2_LIKE)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|system|>", "</think>"))
    script, append = [*b"Hm.\n", 257, 258, *b"\n\nYes", 256], Sequence.append
    monkeypatch.setattr(Sequence, "append", lambda self, _, stops: append(self, script[len(self.generated)], stops))

    (output,) = small_llm(folder).chat([ROUND_TRIP[1]], greedy(20, ignore_eos=False))[0].outputs
    assert output.text == "Hm.\n</think>\n\nYes"
    assert output.message == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    assert small_llm(folder).parse_reply(output.text) == output.message
    assert command("chat", folder, *SMALL_FLAGS, stdin="Well?\n")[:2] == (0, "Thinking: Hm.\n\nYes\n")

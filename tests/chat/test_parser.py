import json

import pytest

from minimax_jax.chat.formats import M1, M2, M3, TEXT_01
from minimax_jax.chat.formats.base import PLAIN
from minimax_jax.chat.parser import ReplyParser
from minimax_jax.chat.turn import Turn
from tests.chat.helpers import parse_at_every_split, same_json, tool, turn

ADD = [tool("add", {"a": {"type": "integer"}, "s": {"type": "string"}})]


def m2(*parameters):
    inner = "".join(f'<parameter name="{key}">{text}</parameter>\n' for key, text in parameters)
    return f'<minimax:tool_call>\n<invoke name="add">\n{inner}</invoke>\n</minimax:tool_call>'


def m3(inner):
    return f'@<tool_call>\n@<invoke name="add">{inner}@</invoke>\n@</tool_call>'.replace("@", "]<]minimax[>[")


CALLS = {
    TEXT_01: '<function_call>```typescript\nfunctions.add({"a": 1})\n```',
    M1: '<tool_calls>\n{"name": "add", "arguments": {"a": 1}}\n</tool_calls>',
    M2: m2(("a", "1")),
    M3: m3("@<a>1@</a>"),
}
ONE_CALL = [("add", '{"a": 1}')]
FORMATS = pytest.mark.parametrize("format", CALLS, ids=lambda format: format.name)


@pytest.mark.parametrize(
    ("format", "prompt", "text", "reasoning", "content"),
    [
        (M2, "<think>\n", "a</think>b", "a", "b"),
        (M2, "<think>\n", "<think>a</think>b", "a", "b"),
        (M2, "<think>\n", "a", "a", ""),
        (M2, "<think>\n", "a\n\n</think>\n\n\n b</think>\n", "a\n", "\n b</think>\n"),
        (M2, "<think>\n", "a</thi", "a</thi", ""),
        (M1, "ai\n", "<think>\na\n</think>\n\nb", "a", "b"),
        (M1, "ai\n", " b <think>", "", " b <think>"),
        (M3, "use <mm:think></mm:think> or </mm:think> ai\n", "</mm:think>hi", "", "hi"),
        (M3, "use <mm:think> ai\n", "hi", "", "hi"),
        (M3, "ai\n", "<mm:think>\na\n</mm:think>\nb", "\na\n", "\nb"),
        (M3, "ai\n<mm:think>", "a</mm:think>b", "a", "b"),
        (M3, "ai\n</mm:think>", "b", "", "b"),
        (TEXT_01, "ai\n", "<think>a</think>b", "", "<think>a</think>b"),
        (PLAIN, "<think>", "a</think>" + CALLS[M2], "", "a</think>" + CALLS[M2]),
    ],
)
def test_reasoning_and_content(format, prompt, text, reasoning, content):
    assert parse_at_every_split(Turn.after(prompt, format, ADD), text) == (reasoning, content, [])


@FORMATS
def test_two_blocks_of_calls_between_content(format):
    text = f"Sure.{CALLS[format]}\n{CALLS[format]}\nDone."
    assert parse_at_every_split(turn(format, ADD), text) == ("", "Sure.Done.", ONE_CALL * 2)


@FORMATS
def test_without_tools_a_call_is_content(format):
    assert parse_at_every_split(turn(format), CALLS[format]) == ("", CALLS[format], [])


@pytest.mark.parametrize("format", [M1, M2, M3], ids=lambda format: format.name)
@pytest.mark.parametrize("closed_later", [False, True])
def test_a_call_may_begin_before_the_reasoning_is_closed(format, closed_later):
    text = f"{format.think[0]}Hm.{CALLS[format]}{format.think[1] * closed_later}"
    assert parse_at_every_split(turn(format, ADD), text) == ("Hm.", "", ONE_CALL)


@FORMATS
def test_a_call_that_is_cut_off_never_passes_for_another(format):
    text = CALLS[format].replace("1", "123")
    for end in range(len(text)):
        parser = ReplyParser(turn(format, ADD))
        parser.feed(text[:end], last=True)
        if calls := parser.message.get("tool_calls"):
            arguments = calls[0]["function"]["arguments"]
            assert arguments == '{"a": 123}' or not (parser.made_calls or arguments.endswith("}"))
        else:
            assert parser.message["content"] == text[:end]


@FORMATS
def test_a_block_that_is_no_call_stays_in_the_content(format):
    text = f"{format.calls[0]} I would rather not. {format.calls[1]}"
    assert parse_at_every_split(turn(format, ADD), text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, "none", "none"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '  a<b && "c"\\ </parameter> é\n', '  a<b && "c"\\ </parameter> é\n'),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "42", 42),
        ({"type": "integer"}, "\n42\n", 42),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "1e-07", 1e-07),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "False", False),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7.5", "7.5"),
        ({"$ref": "#/$defs/count"}, "3", 3),
        ({"$ref": "#/$defs/loop"}, "3", "3"),
        ({"type": "array"}, '["x"]', ["x"]),
        ({"type": "array"}, "", []),
        ({}, "42", "42"),
    ],
)
def test_the_schema_gives_the_type(schema, text, value):
    definitions = {"$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}}
    tools = [tool("add", {"v": schema}, **definitions)]
    for format, written in [(M2, m2(("v", text))), (M3, m3(f"@<v>{text}@</v>"))]:
        ((_, arguments),) = parse_at_every_split(turn(format, tools), written)[2]
        assert same_json(arguments, {"v": value}), format.name


def test_m3_tells_lists_from_objects_and_puts_required_nulls_back():
    number, nullable = {"type": "integer"}, {"type": ["string", "null"]}
    properties = {"xs": {"items": number}, "o": {"properties": {"item": number}}, "n": nullable, "s": nullable}
    written = m3("@<xs>@<item>2@</item>@</xs>\n@<o>@<item>2@</item>@</o>@<s>null@</s>")
    ((_, arguments),) = parse_at_every_split(turn(M3, [tool("add", properties, required=["n"])]), written)[2]
    assert json.loads(arguments) == {"xs": [2], "o": {"item": 2}, "s": "null", "n": None}


@pytest.mark.parametrize(
    "call",
    [
        '{"arguments": {"s": "}\\"{\\\\"}, "name": "add"}',
        '{ "name" : "add" ,\n "arguments" : {"s": "}\\"{\\\\"} }',
        json.dumps({"name": "add", "arguments": json.dumps({"s": '}"{\\'})}),
    ],
)
def test_m1_calls_in_other_spellings(call):
    found = parse_at_every_split(turn(M1, ADD), f"<tool_calls>{call}</tool_calls>")
    assert found == ("", "", [("add", json.dumps({"s": '}"{\\'}))])


@FORMATS
def test_a_long_string_is_streamed_before_it_ends(format):
    whole = {M2: m2(("s", "text" * 9)), M3: m3(f"@<s>{'text' * 9}@</s>")}
    text = whole.get(format) or CALLS[format].replace('"a": 1', f'"s": "{"text" * 9}"')
    parts = ReplyParser(turn(format, ADD)).feed(text[: text.index("text") + 12])
    assert parts[0] == ("call", "add")
    assert "".join(part.text for part in parts[1:]) == '{"s": "texttexttext'

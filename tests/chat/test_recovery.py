"""Replies that are not quite well formed, and well-formed ones that look as if they were not."""

import json

import pytest

from minimax_jax.chat.formats import M1, M2, M3
from minimax_jax.chat.parser import ReplyParser
from tests.chat.helpers import parse_at_every_split, same_json, tool, turn
from tests.chat.test_parser import ADD, CALLS, ONE_CALL, m2, m3
from tests.shared import shared

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"x": COUNT}}
PROPERTIES = {
    "s": TEXT,
    "n": COUNT,
    "note": TEXT,
    "size": {"enum": ["S", "M"]},
    "a>b": COUNT,
    "free": {"type": "object"},
}
PROPERTIES |= {"tags": {"type": "array", "items": TEXT}, "points": {"type": "array", "items": POINT}, "at": POINT}
THINKING = pytest.mark.parametrize("format", [M1, M2, M3], ids=lambda format: format.name)


def assert_reads(format, text, *calls, required=()):
    found = parse_at_every_split(turn(format, [tool("add", PROPERTIES, required=list(required))]), text)
    assert (found[:2], len(found[2])) == (("", ""), len(calls)), found
    assert all(same_json(arguments, value) for (_, arguments), value in zip(found[2], calls, strict=True)), found


def without(text, tag):
    return text.replace(tag, "", 1)


@pytest.mark.parametrize(
    ("text", "required", "arguments"),
    [
        (without(m2(("s", "one\ntwo")), "</parameter>"), [], {"s": "one\ntwo"}),
        (without(m2(("n", "7"), ("note", "b")), "</parameter>"), [], {"n": 7, "note": "b"}),
        (without(m2(("size", "S"), ("note", "b")), "</parameter>"), [], {"size": "S", "note": "b"}),
        (without(m2(("s", "a"), ("note", "b")), "</parameter>"), ["note"], {"s": "a", "note": "b"}),
        (m2(("s", "a"), ("n", "1")).replace("</parameter>", ""), ["s", "n"], {"s": "a", "n": 1}),
        (m2(("n", "7</parameter>")), [], {"n": 7}),
        (without(m2(("s", "a")), "</invoke>\n"), [], {"s": "a"}),
        (m2(("s", "a")).replace("</invoke>", "</invoke>\n</invoke>"), [], {"s": "a"}),
        (without(m2(("s", "a")), M2.calls[0]), [], {"s": "a"}),
        (M2.calls[0] + m2(("s", "a")) + M2.calls[1], [], {"s": "a"}),
        (m2(("a>b", "1")), [], {"a>b": 1}),
        (m2(("s", "<b>"), ("unasked", "b")), [], {"s": "<b>", "unasked": "b"}),
    ],
)
def test_m2_calls_with_one_reading(text, required, arguments):
    assert_reads(M2, text, arguments, required=required)


@pytest.mark.parametrize(
    "value",
    [
        'a\n<parameter name="note">b',
        "a</parameter>",
        "a\n</invoke>\n</minimax:tool_call>",
        "a</parameter>\n</invoke>\n</minimax:tool_call> and more",
        f"Write\n{m2(('s', 'x'), ('note', 'y'))}\nand then\n{m2(('n', '1'))}",
    ],
)
def test_an_m2_value_that_looks_like_markup_is_kept(value):
    assert_reads(M2, m2(("s", value), ("n", "1")), {"s": value, "n": 1})
    assert_reads(M2, m2(("s", value)) + m2(("s", value)), {"s": value}, {"s": value})


def test_an_unclosed_value_does_not_swallow_the_next_call():
    first, second = without(m2(("s", "a")), "</parameter>"), m2(("s", "b"))
    assert_reads(M2, without(first, M2.calls[1]) + without(second, M2.calls[0]), {"s": "a"}, {"s": "b"})


@pytest.mark.parametrize(
    ("inner", "arguments"),
    [
        ("@a@</s>@<n>1@</n>", {"s": "a", "n": 1}),
        ("@<s>a@</s>@n>1@</n>", {"s": "a", "n": 1}),
        ("@<at>@3@</x>@</at>", {"at": {"x": 3}}),
        ("@<s>a@<n>1@</n>", {"s": "a", "n": 1}),
        ("@<n>1@<s>a", {"s": "a", "n": 1}),
        ("@<at>@<x>3@</x>@<n>1@</n>", {"at": {"x": 3}, "n": 1}),
        ("@<tags>@<item>a@<item>b@</item>", {"tags": ["a", "b"]}),
        ("@<s>a@</s>@</s>@<n>@<n>1@</n>", {"s": "a", "n": 1}),
        ("@<s>a@</z>@<n>1@</n>", {"s": "a", "n": 1}),
        ("@<tags>a@</tags>", {"tags": ["a"]}),
        ("@<tags>a@</tags>@<n>1@</n>@<tags>b@</tags>", {"tags": ["a", "b"], "n": 1}),
        ("@<tags>@<tag>a@</tag>@<tag>b@</tag>@</tags>", {"tags": ["a", "b"]}),
        ("@<points>@<x>1@</x>@</points>@<points>@<x>2@</x>@</points>", {"points": [{"x": 1}, {"x": 2}]}),
        ("@<free>@<on>false@</on>@<word>True@</word>@</free>", {"free": {"on": False, "word": "True"}}),
        ("@<s>a@<br>b@</s>", {"s": "a<br>b"}),
        ("@<s>@<s>@<n>1@</n>@</s>@</s>", {"s": "<s><n>1</n></s>"}),
        ("@<a>b>1@</a>b>", {"a>b": 1}),
    ],
)
def test_m3_calls_with_one_reading(inner, arguments):
    assert_reads(M3, m3(inner), arguments)


def test_a_call_that_lacks_a_bracket():
    assert_reads(M3, m3("@<n>1@</n>").replace("<invoke", "invoke"), {"n": 1})
    assert_reads(M1, '<tool_calls>\n{"name": "add", "arguments": {"n": 1}\n</tool_calls>', {"n": 1})


@THINKING
def test_calls_that_are_only_mentioned_or_drafted_stay_in_the_reasoning(format):
    (opening, closing), call = format.think, CALLS[format]
    for thought in (f"Use {format.calls[0]} here.", f"First {call} or not.", f"Say {call}", f"So {call[:-30].strip()}"):
        for answer, expected in [("No.", ("No.", [])), (call, ("", ONE_CALL))]:
            found = parse_at_every_split(turn(format, ADD), opening + thought + closing + answer)
            assert found == (thought, *expected)
    assert parse_at_every_split(turn(format, ADD), f"{opening}{call} Hm") == (f"{call} Hm", "", [])


@THINKING
def test_the_answer_after_a_draft_is_still_streamed(format):
    parts = ReplyParser(turn(format, ADD, thinking=True)).feed(f"Try {CALLS[format]} No.{format.think[1]}It is")
    assert parts[-1] == ("content", "It is")


@THINKING
def test_doubled_tags_round_the_reasoning(format):
    opening, closing = format.think
    assert parse_at_every_split(turn(format), f"{opening * 2}a{closing}\n{closing}b") == ("a", "b", [])


def test_prose_about_a_call_is_content():
    text = 'Write <invoke name="add"> first.'
    assert parse_at_every_split(turn(M2, ADD), f"{text}\n{CALLS[M2]}") == ("", text, ONE_CALL)


def test_the_reported_replies():
    for case in json.loads(shared("cases/replies.json").read_bytes()):
        reading = turn(M2, case["tools"], thinking=True) if case["format"] == "m2" else turn(M3, case["tools"])
        reasoning, content, calls = parse_at_every_split(reading, case["reply"])
        calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
        assert same_json(json.dumps({"reasoning": reasoning, "content": content, "tool_calls": calls}), case["want"])

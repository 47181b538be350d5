"""Random walks through each grammar, read by the parser and judged by `jsonschema`. No model is involved."""

import json

import jsonschema
import numpy as np
import pytest

from minimax_jax import InputError, SamplingParams
from minimax_jax.chat.formats import M1, M2, M3, TEXT_01
from minimax_jax.chat.formats.base import PLAIN
from minimax_jax.chat.grammar import reply_grammar
from minimax_jax.chat.parser import parse_reply
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.server.openai.protocol import ChatBody
from minimax_jax.structured.matcher import GrammarCompiler
from tests import tiny
from tests.chat.helpers import tool, turn
from tests.chat.test_parser import CALLS, FORMATS

WORD, DIGIT = {"type": "string", "minLength": 1, "maxLength": 3}, {"type": "integer", "minimum": 0, "maximum": 9}
TREE = {"properties": {"n": DIGIT, "kids": {"items": {"$ref": "#/$defs/tree"}, "maxItems": 1, "type": "array"}}}
PLAN = tool(
    "plan",
    {
        "word": WORD,
        "unit": {"enum": ["km", "k<m", "7"]},
        "stops": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 2},
        "fast": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/tree"},
    },
    required=["word", "stops", "fast"],
    additionalProperties=False,
    **{"$defs": {"tree": TREE | {"type": "object", "required": ["n"], "additionalProperties": False}}},
)
ADD = tool("add", {"a": DIGIT}, required=["a"], additionalProperties=False)
TOOLS = [PLAN, ADD, {"type": "function", "function": {"name": "wait"}}]
JSON = {"type": "json_schema", "json_schema": {"name": "plan", "schema": PLAN["function"]["parameters"]}}


def start(tokenizer, turn, **fields):
    grammars = GrammarCompiler(tokenizer, Vocabulary(288, 263, stop_token_ids=(tiny.STOP_TOKEN,)), turn.format.tags)
    body = ChatBody(messages=[], **fields)
    wanted = body.sampling(SamplingParams(), logprobs=None).structured_outputs
    return grammars.start(reply_grammar(turn, wanted, body.chat().offered()[1]), may_stop=True)


def allowed(matcher):
    assert matcher.look_ahead([matcher]) == [None]
    return np.flatnonzero(np.unpackbits(matcher.allowed.view(np.uint8), bitorder="little")).tolist()


def follow(matcher, tokenizer, text):
    """Whether the grammar lets this text begin a reply."""
    return all(token in allowed(matcher) and matcher.accept(token) in (True, False) for token in tokenizer.encode(text))


def walks(matcher, tokenizer, opening, count=15):
    assert follow(matcher, tokenizer, opening)
    for random in map(np.random.RandomState, range(count)):
        walker, tokens = matcher.copy(), []
        while (token := int(random.choice(allowed(walker)))) != tiny.STOP_TOKEN:
            tokens.append(token)
            if walker.accept(token):
                break
        yield opening + tokenizer.decode(tokens)


def thought(format):
    return "Hm. {" + format.think[1] if format.think else ""


@FORMATS
def test_required_calls_meet_their_schemas(tokenizer, format):
    reading, names = turn(format, TOOLS, thinking=True), []
    for text in walks(start(tokenizer, reading, tools=TOOLS, tool_choice="required"), tokenizer, thought(format)):
        message = parse_reply(reading, text)
        assert message["content"] is None, text
        for call in (each["function"] for each in message["tool_calls"]):
            (function,) = (each["function"] for each in TOOLS if each["function"]["name"] == call["name"])
            jsonschema.validate(json.loads(call["arguments"]), function.get("parameters", {"const": {}}))
            names.append(call["name"])
    assert set(names) == {"plan", "add", "wait"}
    assert len(names) > 15


@FORMATS
def test_a_named_tool_is_called_once_as_the_model_would_write_it(tokenizer, format):
    reading, choice = turn(format, TOOLS), {"type": "function", "function": {"name": "add"}}
    matcher = start(tokenizer, reading, tools=TOOLS, tool_choice=choice)
    assert not follow(matcher.copy(), tokenizer, CALLS[format].replace("add", "plan"))
    assert not follow(matcher.copy(), tokenizer, CALLS[format] * 2)
    assert follow(matcher, tokenizer, CALLS[format])
    assert allowed(matcher) == [tiny.STOP_TOKEN]


@pytest.mark.parametrize("format", [PLAIN, M1, M2, M3], ids=lambda format: format.name)
def test_json_follows_the_reasoning(tokenizer, format):
    reading = turn(format, thinking=True if format is M2 else None)
    opening = "".join(format.think[:1]) * (format is not M2) + thought(format)
    for text in walks(start(tokenizer, reading, response_format=JSON), tokenizer, opening):
        message = parse_reply(reading, text)
        jsonschema.validate(json.loads(message["content"]), JSON["json_schema"]["schema"])
        assert message.get("reasoning_content") == ("Hm. {" if format.think else None)


def test_the_reasoning_can_neither_end_the_reply_nor_slip_into_a_call(tokenizer):
    matcher = start(tokenizer, turn(M2, TOOLS, thinking=True), tools=TOOLS, tool_choice="required")
    assert follow(matcher, tokenizer, "Hm.")
    assert {tiny.STOP_TOKEN, 257, 270}.isdisjoint(allowed(matcher))
    assert not follow(matcher, tokenizer, CALLS[M2])


@FORMATS
def test_a_strict_tool_leaves_the_text_free_and_holds_the_call(tokenizer, format):
    strict = [{"type": "function", "function": ADD["function"] | {"strict": True}}]
    matcher = start(tokenizer, turn(format, strict), tools=strict)
    assert follow(matcher, tokenizer, "Anything <at> all.")
    assert tiny.STOP_TOKEN in allowed(matcher)
    assert follow(matcher.copy(), tokenizer, CALLS[format])
    assert not follow(matcher, tokenizer, CALLS[format].replace("1", "10"))


def test_free_form_arguments_in_tags(tokenizer):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    for format in (M2, M3):
        assert follow(
            start(tokenizer, turn(format, tools), tools=tools, tool_choice="required"), tokenizer, CALLS[format]
        )


@pytest.mark.parametrize(
    ("format", "schema", "message"),
    [
        (M3, {"type": "array", "uniqueItems": True}, "strict, but uniqueItems"),
        (M2, {"type": "string", "pattern": "(?=a)b"}, "cannot be enforced"),
        (TEXT_01, {"type": "array", "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(tokenizer, format, schema, message):
    tools = [tool("f", {"v": schema})]
    assert allowed(start(tokenizer, turn(format, tools), tools=tools, tool_choice="required"))
    tools[0]["function"]["strict"] = True
    with pytest.raises(InputError, match=message):
        start(tokenizer, turn(format, tools), tools=tools, tool_choice="required")


@pytest.mark.parametrize("format", [M1, M2, M3], ids=lambda format: format.name)
def test_the_blank_lines_before_a_call_are_allowed_and_are_no_content(tokenizer, format):
    reading, text = turn(format, [ADD], thinking=True), f"Hm.\n{format.think[1]}\n\n\n{CALLS[format]}"
    assert follow(start(tokenizer, reading, tools=[ADD], tool_choice="required"), tokenizer, text)
    assert parse_reply(reading, text)["content"] is None


@pytest.mark.parametrize("least", [0, 5])
@pytest.mark.parametrize("format", [M2, M3], ids=lambda format: format.name)
def test_a_long_limit_on_a_string_is_kept_to_the_character(tokenizer, format, least):
    tools = [tool("add", {"a": {"type": "string", "minLength": least, "maxLength": 2000}}, required=["a"])]
    matcher = start(tokenizer, turn(format, tools, thinking=False), tools=tools, tool_choice="required")
    for length in (4, 40, 2000, 2001):
        text = CALLS[format].replace("1", "é" * length)
        assert follow(matcher.copy(), tokenizer, text) == (least <= length <= 2000)

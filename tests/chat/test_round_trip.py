"""Random calls, rendered by each template and parsed back."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimax_jax.chat.formats import M2
from minimax_jax.chat.turn import Turn
from tests.chat.helpers import TEMPLATES, parse_at_every_split, prompt_of, same_json, source_of, template_of, tool
from tests.chat.test_parser import CALLS

AWKWARD = ["42", "none", "true", "1.5", "[1]", "{}", " ", "\n", "a<b && c", '"', "\\", "é😀", "</", "]<]", "```", ")"]
TAGS = ["<b>", "</a>", "<item>", "</item>", "<think>", "</think>", "</mm:think>", "</tool_call>", "</tool_calls>"]
TAGS += ['<parameter name="a">', "</parameter>", '<invoke name="f0">', "</invoke>", "<minimax:tool_call>"]
TAGS += ["</minimax:tool_call>", *(CALLS[format].replace("add", "f0") for format in CALLS)]
# With no escapes, a text that ends one value and begins the next is two values.
TWO_VALUES = re.compile(r"</parameter>\s*(<parameter|</invoke>\s*(<invoke|</?minimax))")
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.sampled_from(TAGS) | st.text(max_size=2), max_size=3).map("".join)
TEXTS = TEXTS.filter(lambda text: not TWO_VALUES.search(text.replace(CALLS[M2].replace("add", "f0"), ".")))
KEYS = st.sampled_from(["a", "item", "name", "file-path", "größe", "arguments", "a>", "tool_call"])
SCALARS = st.one_of(
    values.map(lambda value, kind=kind: ({"type": kind}, value))
    for kind, values in {
        "string": TEXTS | st.just("null"),
        "integer": st.integers(),
        "number": st.floats(allow_nan=False, allow_infinity=False),
        "boolean": st.booleans(),
    }.items()
)
# M2 writes null and "null" alike, so no nullable string here is "null".
NULLABLES = (st.none() | TEXTS.filter("null".__ne__)).map(lambda value: ({"type": ["string", "null"]}, value))


def as_object(members):
    schema = {"type": "object", "properties": {key: each for key, (each, _) in members.items()}, "required": [*members]}
    return schema, {key: value for key, (_, value) in members.items()}


def objects(inner):
    return st.dictionaries(KEYS, inner | NULLABLES, max_size=3).map(as_object)


def arrays(inner):
    return st.builds(
        lambda one, count: ({"type": "array", "items": one[0]}, [one[1]] * count), inner, st.integers(0, 2)
    )


ARGUMENTS = objects(st.recursive(SCALARS, lambda inner: arrays(inner) | objects(inner), max_leaves=3))


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request, tmp_path_factory):
    return template_of(tmp_path_factory.mktemp("template"), source_of(request.param))


@settings(deadline=None, max_examples=25, derandomize=True)
@given(calls=st.lists(ARGUMENTS, min_size=1, max_size=2), content=st.sampled_from(["", "Sure.", " a < b"]))
def test_calls_come_back_the_same_at_every_split(template, calls, content):
    tools = [tool(f"f{index}", **schema) for index, (schema, _) in enumerate(calls)]
    written = [{"function": {"name": f"f{index}", "arguments": value}} for index, (_, value) in enumerate(calls)]
    reasoning = "I will call." if template.format.think else ""
    question = {"role": "user", "content": "Go."}
    answer = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": written}
    prompt, whole = (
        prompt_of(template, [question]),
        prompt_of(template, [question, answer], add_generation_prompt=False),
    )
    assert whole.startswith(prompt)
    reply = whole[len(prompt) :].removesuffix("[e~[\n").removesuffix("<end_of_sentence>\n").removesuffix("<|end|>")

    *texts, found = parse_at_every_split(Turn.after(prompt, template.format, tools), reply)
    assert texts == [reasoning, content]
    assert [name for name, _ in found] == [f"f{index}" for index in range(len(calls))]
    assert all(same_json(arguments, value) for (_, arguments), (_, value) in zip(found, calls, strict=True)), found

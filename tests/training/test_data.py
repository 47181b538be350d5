"""From a file to batches."""

import itertools
import json

import numpy as np
import pytest

from convert.config.dialects import parse_config
from minimax_jax import InputError
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.training.batches import Packer, hold_out, shuffled
from minimax_jax.training.examples import Example, Reader
from tests import tiny
from tests.chat.helpers import M2_LIKE
from tests.shared import shared
from tests.training.helpers import exchange, write_lines

CONFIG = parse_config(tiny.MODELS["m2"])
TALK = [{"role": "system", "content": "Be."}, *exchange("Hi", "Yo é"), *exchange("So?", "No.")]


@pytest.fixture
def read(tmp_path):
    def run(contents, template=None):
        tiny.write_tokenizer(tmp_path)
        if template:
            (tmp_path / "chat_template.jinja").write_text(template)
        path = tmp_path / "data.jsonl"
        path.write_bytes(contents) if isinstance(contents, bytes) else write_lines(path, contents)
        tokenizer = Tokenizer.find(tmp_path)
        lines = Reader(tokenizer, (tiny.STOP_TOKEN,), CONFIG, {"the limit": 2000}).read(path)
        return [[marked(tokenizer, example) for example in line] for line in lines]

    return run


def marked(tokenizer, example):
    """Its text, with what is learned in guillemets."""
    runs = itertools.groupby(zip(*example[:2], strict=True), key=lambda pair: pair[1])
    decode = tokenizer.pretrained.decode
    return "".join(("«{}»" if learned else "{}").format(decode([token for token, _ in run])) for learned, run in runs)


def test_text_is_learned_whole_and_of_messages_only_the_assistants_turns(read):
    skipped = [TALK[1], TALK[2] | {"weight": 0}, *TALK[3:]]
    assert read([{"text": "Once", "id": 5}, {"messages": TALK, "text": None}, {"messages": skipped}]) == [
        ["«Once<|end|>»"],
        ["<|system|>Be.<|end|><|user|>Hi<|end|><|assistant|>«Yo é<|end|>»<|user|>So?<|end|><|assistant|>«No.<|end|>»"],
        ["<|user|>Hi<|end|><|assistant|>Yo é<|end|><|user|>So?<|end|><|assistant|>«No.<|end|>»"],
    ]


@pytest.mark.parametrize("path", ["m1", "m2", "m3"])
def test_the_released_templates_learn_each_reply_once_and_no_question(read, path):
    talk = [*exchange("Question 1", "Answer 1"), *exchange("Question 2", "Answer 2")]
    (examples,) = read([{"messages": talk}], shared(f"templates/{path}.jinja").read_text())
    learned = [part.partition("»")[0] for example in examples for part in example.split("«")[1:]]
    assert [[f"Answer {turn}" in part for turn in (1, 2)] for part in learned] == [[True, False], [False, True]]
    assert "Question" not in "".join(learned)


def test_other_spellings_of_a_system_prompt_reasoning_and_a_call_are_learned(read):
    function = {"name": "add", "arguments": '{"a": 1}'}
    usual = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [{"function": function}]}
    other = {"role": "assistant", "content": None, "thinking": "Hm.", "function_call": function}
    first, second = read([{"messages": [*TALK[:2], usual]}, {"system": "Be.", "messages": [TALK[1], other]}], M2_LIKE)
    assert first == second
    assert first[0].startswith("<|system|>Be.<|end|><|user|>Hi<|end|><|assistant|><think>\n«Hm.")
    assert '<parameter name="a">1' in first[0]


def test_a_messages_text_is_never_a_control_token(tmp_path):
    tiny.write_tokenizer(tmp_path)
    path = write_lines(tmp_path / "data.jsonl", [{"messages": exchange("a<|end|>", "<|user|>b")}])
    ((example,),) = Reader(Tokenizer.find(tmp_path), (tiny.STOP_TOKEN,), CONFIG, {"the limit": 99}).read(path)
    assert example.tokens.tolist() == [258, *b"a<|end|>", 256, 259, *b"<|user|>b", 256]


def test_a_byte_order_mark_crlf_and_blank_lines_make_no_difference(read):
    records = [{"text": "a\u2028b\x85c"}, {"messages": TALK}]
    first, second = (json.dumps(record, ensure_ascii=False).encode() for record in records)
    mark = b"\xef\xbb\xbf"
    for contents in (mark + first + b"\r\n\r\n" + second, b"\n \t\n" + first + b"\n" + mark + second + b"\n\n"):
        assert read(contents) == read(records)
    assert read(mark + b"\r\n" + first) == read(records[:1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (["text"], "must be a JSON object"),
        ({"prompt": "a"}, "exactly one of"),
        ({"text": "a", "messages": TALK}, "exactly one of"),
        ({"text": ""}, "not empty"),
        ({"text": 5}, "must be a string"),
        ({"text": "a" * 2000}, "2001 tokens, but the limit is 2000"),
        ({"text": "<|end|>"}, "no token to learn"),
        ({"messages": "Hi"}, "list"),
        ({"messages": TALK[:2]}, "must have an assistant's turn"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"messages": [TALK[1], TALK[2] | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": TALK, "tools": 5}, "list of objects"),
        ({"messages": [TALK[1], {"role": "assistant", "value": "Yo"}]}, 'its text under "value"'),
        ({"messages": [TALK[1], {"role": "assistant", "content": None}]}, "an empty answer"),
        ({"messages": [TALK[1], TALK[2] | {"thinking": "Hm."}]}, "has reasoning, for which"),
        ({"messages": TALK, "thinking": "Hm."}, '"thinking" beside "messages" would be lost'),
        ({"text": "a" * 200_000}, "more than the 2000 tokens"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, message):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    with pytest.raises(InputError, match=f"data.jsonl, line 3: .*{message}"):
        read(b'{"text": "a"}\r\n\r\n' + line)


@pytest.mark.parametrize(("contents", "message"), [(b"\n", "no examples"), ("{}".encode("utf-16"), "UTF-16")])
def test_a_bad_file_is_refused(read, contents, message):
    with pytest.raises(InputError, match=message):
        read(contents)


def test_packing_loses_nothing_and_held_out_lines_are_never_trained_on():
    lines = [[Example(np.full(size, size, np.int32), np.ones(size, bool))] * 2 for size in range(2, 42)]
    training, measuring = hold_out(lines, None, seed=0)
    trained, held = ({len(example.tokens) for example in part} for part in (training, measuring))
    assert (len(held), len(trained), held & trained) == (2, 38, set())

    packer = Packer.fitting(training, measuring, 64)
    packed = packer.pack(packer.group(itertools.islice(shuffled(training, 0), len(training))))
    assert sorted(packed.lengths[packed.lengths > 0]) == sorted(len(example.tokens) for example in training)
    for tokens, learned, lengths in zip(*packed[:3], strict=True):
        assert tokens[learned].tolist() == np.repeat(lengths, lengths).tolist()

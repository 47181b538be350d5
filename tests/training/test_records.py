"""Data sets in the forms and the files in which they are published."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from convert.config.dialects import parse_config
from minimax_jax import InputError
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.training.examples import Reader
from minimax_jax.training.records import read_records
from tests import tiny
from tests.training.helpers import exchange, write_lines

SYSTEM = {"role": "system", "content": "Be brief."}
SHORT, LONG = exchange("Add.\n1 and 2", "3, é"), [SYSTEM, *exchange("Hi", "Yo"), *exchange("So?", "No.")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": [{"messages": each, "prompt": "Metadata"} for each in (SHORT, LONG)],
    "ShareGPT": [
        {"conversations": [{"from": SPEAKERS[turn["role"]], "value": turn["content"]} for turn in each]}
        for each in (SHORT, LONG)
    ],
    "Alpaca": [
        {"instruction": "Add.", "input": "1 and 2", "output": "3, é", "text": "### Add. 1 and 2 ### 3, é"},
        {"instruction": "So?", "input": "", "output": "No.", "system": "Be brief.", "history": [["Hi", "Yo"]]},
    ],
    "prompt and completion": [{"prompt": "Add.\n1 and 2", "completion": "3, é"}],
}


def write_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)


def write_array(path, records):
    path.write_bytes(json.dumps(records, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"))


@pytest.fixture
def read(tmp_path):
    tiny.write_tokenizer(tmp_path)
    reader = Reader(Tokenizer.find(tmp_path), (tiny.STOP_TOKEN,), parse_config(tiny.MODELS["m2"]), {"the limit": 999})

    def run(records, write=write_lines):
        write(path := tmp_path / "data", records)
        return [(each.tokens.tolist(), each.learned.tolist()) for record in reader.read(path) for each in record]

    return run


@pytest.mark.parametrize("write", [write_lines, write_array, write_parquet])
@pytest.mark.parametrize("form", FORMS)
def test_each_gives_the_tokens_of_its_messages(read, form, write):
    assert read(FORMS[form], write) == read([{"messages": SHORT}, {"messages": LONG}][: len(FORMS[form])])


def test_of_a_conversation_in_two_parts_only_the_completion_is_learned(read):
    unlearned = [*LONG[:2], LONG[2] | {"weight": 0}, *LONG[3:]]
    assert read([{"prompt": LONG[:-1], "completion": LONG[-1:]}]) == read([{"messages": unlearned}])


def test_sharegpts_weights_leave_turns_out(read):
    marks = [{"weight": None}, {"weight": 0.0}, {"loss": False}, {"weight": 0.0}, {"weight": 1.0}]
    turns = [turn | mark for turn, mark in zip(FORMS["ShareGPT"][1]["conversations"], marks, strict=True)]
    assert read([{"conversations": turns}]) == read([{"prompt": LONG[:-1], "completion": LONG[-1:]}])


def test_a_text_stays_a_text_whatever_else_its_record_has(read):
    assert read([{"text": "A tale", "prompt": "Write.", "output": "ok"}]) == read([{"text": "A tale"}])


def test_sharegpts_calls_and_tools_are_json_in_strings(tmp_path):
    call, tools = {"name": "add", "arguments": {"a": 1}}, [{"name": "add"}]
    turns = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}]
    ((_, record),) = read_records(
        write_lines(tmp_path / "data", [{"conversations": turns, "tools": json.dumps(tools)}])
    )
    assert record()["tools"] == tools
    assert record()["messages"] == [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "2"},
    ]


@pytest.mark.parametrize(
    ("records", "write", "message"),
    [
        ([{"text": "Hi"}, {"question": "Hi"}], write_parquet, "record 2: It must have exactly one of"),
        ([{"text": "Hi"}, 7], write_array, "record 2: It must be a JSON object"),
        ([{"instruction": "Hi", "output": ""}], write_lines, "line 1: Message 1 is an empty answer"),
        (
            [{"conversations": [{"from": "cat", "value": "Hi"}]}],
            write_lines,
            "line 1: Message 0 must be .* whose role is",
        ),
        (b'[{"text": "a"},\n{"text": "b"}', lambda path, data: path.write_bytes(data), "JSON .* line 2, column 14"),
        (b"PAR1 and no more", lambda path, data: path.write_bytes(data), "not a whole Parquet file"),
    ],
)
def test_a_bad_record_or_file_is_named(read, records, write, message):
    with pytest.raises(InputError, match=message):
        read(records, write)

"""A data set's records, from the files that they are published in, as "text" or as "messages"."""

import base64
import codecs
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from minimax_jax.errors import InputError

Record = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}


def read_records(path: Path) -> list[tuple[str, Callable[[], Record]]]:
    """What an error would call each, and a function that gives it. The file's name says nothing of its format."""
    try:
        contents = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a JSON Lines, JSON or Parquet file.") from error
    if contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is UTF-16. Save it as UTF-8.")
    if contents.startswith(b"PAR1") or contents.lstrip().startswith(b"["):
        try:
            records = _parquet(path) if contents.startswith(b"PAR1") else _parse(contents, whole_file=True)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return [(f"record {number}", partial(_standard, each)) for number, each in enumerate(records, start=1)]
    # Splitting the bytes keeps characters such as U+2028 from counting as line ends.
    lines = enumerate(contents.splitlines(), start=1)
    return [(f"line {number}", partial(_line, line)) for number, line in lines if line.strip()]


def _line(line: bytes) -> Record:
    return _standard(_parse(line, whole_file=False))


def _parse(contents: bytes, whole_file: bool) -> Any:
    try:
        # Files that were joined together may have a byte-order mark on any line.
        return json.loads(contents.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"It is not UTF-8 at byte {error.start + 1}. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        where: object = error
        if isinstance(error, json.JSONDecodeError):
            where = f"{error.msg} at {f'line {error.lineno}, ' * whole_file}column {error.colno}"
        rule = "A file that begins with [ must be one array" if whole_file else "Each line must hold one whole object"
        raise InputError(f"It is not valid JSON ({where}). {rule}.") from None


def _parquet(path: Path) -> list[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("Reading Parquet needs pyarrow. Install minimax-jax[parquet].") from None
    try:
        return _as_json(pyarrow.parquet.ParquetFile(path).read().to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"It is not a whole Parquet file ({error}). Download it again.") from None


def _as_json(value: Any) -> Any:
    """Parquet gives each struct of a column every field that any has, and holds a picture as its bytes and its name."""
    match value:
        case {"bytes": bytes(picture)}:
            return f"data:;base64,{base64.b64encode(picture).decode()}"
        case {"bytes": None, "path": str(path)}:
            return path
        case dict():
            return {key: _as_json(each) for key, each in value.items() if each is not None}
        case list():
            return list(map(_as_json, value))
    return value


def _standard(given: Any) -> Record:
    if not isinstance(given, dict):
        raise InputError('It must be a JSON object, such as {"text": "Hello"}.')
    record = {key: value for key, value in given.items() if value is not None}
    if "messages" not in record and (messages := _messages(record)) is not None:
        # Many sets also have each conversation written out in some other model's template.
        if "text" in record and not _is_written_out(messages, record["text"]):
            return record
        record = {key: value for key, value in record.items() if key != "text"} | {"messages": messages}
    if isinstance(tools := record.get("tools"), str):
        record["tools"] = _inner_json(tools, '"tools"') if tools.strip() else None
    return record


def _messages(record: Record) -> list[Any] | None:
    answer = next((record[key] for key in ("output", "response", "completion") if key in record), None)
    if "conversations" in record:
        turns = record["conversations"]
        return list(map(_sharegpt, turns)) if isinstance(turns, list) else None
    if answer is None or not record.keys() & {"instruction", "prompt"}:
        return None
    if isinstance(record.get("prompt"), list):
        unlearned = [
            each | {"weight": 0} if isinstance(each, dict) and each.get("role") == "assistant" else each
            for each in record["prompt"]
        ]
        return unlearned + (answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}])
    asked = [
        record.get(key, "") for key in ("instruction" if "instruction" in record else "prompt", "input", "context")
    ]
    history = record.get("history", [])
    if not all(isinstance(each, str) for each in asked) or not isinstance(history, list):
        return None
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError('"history" must be a list of pairs, each a question and its answer.')
    pairs = [*history, ("\n".join(filter(None, asked)), answer)]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _sharegpt(turn: Any) -> Any:
    if not isinstance(turn, dict) or not isinstance(speaker := turn.get("from"), str):
        return turn
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if _ROLES.get(speaker, speaker) not in ("assistant", "function_call"):
        rest.pop("weight", None)  # Many sets give every turn one.
    elif turn.get("loss") is False:
        rest["weight"] = 0
    if speaker != "function_call":
        return rest | {"role": _ROLES.get(speaker, speaker), "content": turn.get("value")}
    calls = _inner_json(turn.get("value"), "A function_call")
    listed = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return rest | {"role": "assistant", "tool_calls": listed}


def _is_written_out(messages: list[Any], text: Any) -> bool:
    last = messages[-1].get("content") if len(messages) > 1 and isinstance(messages[-1], dict) else None
    return isinstance(text, str) and isinstance(last, str) and last.strip() in text and last.strip() != text.strip()


def _inner_json(text: Any, name: str) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        raise InputError(f"{name} is a string, and so must hold JSON, but it is {text!r:.80}.") from None

"""OpenAI-style messages, in all the ways that clients send them, checked and brought to one form."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minimax_jax.chat.formats import FORMATS
from minimax_jax.chat.formats.base import ReplyFormat
from minimax_jax.errors import InputError
from minimax_jax.structured.schema import to_json

Message = Mapping[str, Any]
INSTRUCTIONS = ("root", "system", "developer")
ROLES = (*INSTRUCTIONS, "user", "assistant", "tool")

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*+(?P<closed>")?|[\[\]{},]', re.DOTALL)


class Entry(NamedTuple):
    number: int
    """Its index among the caller's messages."""
    role: str
    text: str
    reasoning: str
    calls: list[dict[str, Any]]
    given: Message
    """A template may read other fields too."""
    answers: str = ""
    """For a tool's result, the name in its call."""


def read_messages(messages: Sequence[Message], format: ReplyFormat) -> list[Entry]:
    entries = [_read(index, message, format) for index, message in enumerate(messages)]
    calls: list[dict[str, Any]] = []
    places: list[int] = []
    for place, entry in enumerate(entries):
        if entry.role == "tool":
            places.append(place)
        elif entry.role == "assistant":
            # Some clients send each of a turn's calls in a message of its own.
            if place and entries[place - 1].role != "assistant":
                _order_results(entries, places, calls)
                calls, places = [], []
            calls += entry.calls
    _order_results(entries, places, calls)
    return entries


def merge_instructions(entries: list[Entry]) -> list[Entry]:
    """For a template that reads only those at the start: one root message, and one for the other instructions."""
    groups = [[each for each in entries if each.role in roles] for roles in (INSTRUCTIONS[:1], INSTRUCTIONS[1:])]
    merged = [
        group[0]._replace(
            text="\n\n".join(each.text for each in group if each.text),
            given={key: value for each in reversed(group) for key, value in each.given.items()},
        )
        for group in groups
        if group
    ]
    return merged + [each for each in entries if each.role not in INSTRUCTIONS]


def _order_results(entries: list[Entry], places: list[int], calls: list[dict[str, Any]]) -> None:
    """Templates pair results with calls by position alone. Those with no id take the calls that are left, in order."""
    if not calls:
        return
    unanswered: dict[str, list[int]] = {}
    for position, call in reversed(list(enumerate(calls))):
        if call.get("id"):
            unanswered.setdefault(str(call["id"]), []).append(position)
    results, positions = [entries[place] for place in places], dict[int, int]()
    for result in results:
        if unanswered and (id := result.given.get("tool_call_id")):
            if not (found := unanswered.get(str(id))):
                raise InputError(f"The tool_call_id of message {result.number}, {id!r:.80}, is no call's of that turn.")
            positions[result.number] = found.pop() if len(found) > 1 else found[0]
    left, last = iter(sorted(set(range(len(calls))) - set(positions.values()))), len(calls) - 1
    for result in results:
        if result.number not in positions:
            positions[result.number] = next(left, last)
    for rank, result in enumerate(sorted(results, key=lambda each: positions[each.number])):
        if (position := positions[result.number]) != min(rank, last):
            call = calls[min(rank, position)]
            raise InputError(
                f"The call {call.get('id')!r:.80} has {'no result' if position > rank else 'several results'}, so "
                f"message {result.number} would be taken for another call's. Give each call one result."
            )
        entries[places[rank]] = result._replace(answers=calls[position]["function"]["name"])


def _read(index: int, message: Message, format: ReplyFormat) -> Entry:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise InputError(f"Message {index} must be a mapping whose role is one of {', '.join(ROLES)}.")
    reasoning, text = "", _text(index, message)
    if message["role"] == "assistant":
        reasoning, text = _split_reasoning(_reasoning(index, message), text, format)
    # `function_call` is the older form of a single call.
    calls = message.get("tool_calls") or [{"function": call} for call in [message.get("function_call")] if call]
    if not isinstance(calls, list | tuple):
        raise InputError(f"The tool_calls of message {index} must be a list, not {calls!r:.80}.")
    return Entry(index, message["role"], text, reasoning, [_tool_call(index, call, format) for call in calls], message)


def _text(index: int, message: Message) -> str:
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        return ""
    if isinstance(content, str):
        return content
    if isinstance(content, Sequence) and all(isinstance(part, Mapping) for part in content):
        for part in content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise InputError(
                    f"Message {index} has a part of type {part.get('type')!r:.80}, but only text, images and video "
                    "are supported."
                )
        return "".join(part["text"] for part in content)
    raise InputError(f"The content of message {index} must be a string or a list of parts, not {content!r:.80}.")


def _reasoning(index: int, message: Message) -> str | None:
    found = [message.get(name) for name in ("reasoning_content", "reasoning", "thinking")]
    if details := message.get("reasoning_details"):
        texts = [isinstance(each, Mapping) and each.get("text") for each in details] if type(details) is list else [0]
        found.append("".join(texts) if all(isinstance(text, str) for text in texts) else details)  # type: ignore[arg-type]
    for value in found:
        if value is not None and not isinstance(value, str):
            raise InputError(f"The reasoning of message {index} must be text, not {value!r:.80}.")
    return next(filter(None, found), "" if "" in found else None)


def _split_reasoning(given: str | None, text: str, format: ReplyFormat) -> tuple[str, str]:
    """A turn's text may begin with its reasoning, in this model's tags or in those of the model that wrote it."""
    for tags in (each.think for each in (format, *FORMATS) if format.think and each.think):
        before, found, after = text.partition(tags[1])
        opened_by_the_prompt = tags == format.think and given is None and tags[0] not in before
        if found and (before.lstrip().startswith(tags[0]) or opened_by_the_prompt):
            return given or before.split(tags[0], 1)[-1].strip("\n"), after.strip("\n")
    return given or "", text


def _tool_call(index: int, call: Any, format: ReplyFormat) -> dict[str, Any]:
    """A call with its arguments as a mapping, which OpenAI's protocol sends as a JSON string.

    Where the model itself writes JSON, a string that is not valid stays as it was written.
    """
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        try:
            arguments = {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}
        except ValueError:
            arguments = arguments if format.calls and not format.tagged_calls else _complete(str(arguments))
        return {**call, "function": {"name": name + "", "arguments": arguments}}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"A tool call in message {index} needs a function with a name and a JSON object of arguments: {call!r:.200}"
        ) from error


def read_arguments(written: str) -> dict[str, Any]:
    """Whole or cut off. Anything else is a `ValueError` or a `TypeError`."""
    try:
        return {**json.loads(written or "{}")}
    except ValueError:
        return _complete(written)


def _complete(unfinished: str) -> dict[str, Any]:
    """A JSON object that `max_tokens` cut off, with all that was begun closed. A key that has no value is left out."""
    closers: list[str] = []
    whole, end = 0, len(unfinished)
    for token in _JSON_TOKEN.finditer(unfinished):
        if token[0] in "[{":
            closers.append("]" if token[0] == "[" else "}")
        elif token[0] in "]}":
            del closers[-1:]
        if token[0] in "[]{},":
            whole = token.end() - (token[0] == ",")
        elif not token["closed"]:
            end = token.end()
    closing = "".join(reversed(closers))
    # A string may end within an escape, or between the two escapes of one character.
    for text in (unfinished, *(unfinished[:end].rsplit("\\u", cuts)[0] + '"' for cuts in range(3))):
        with contextlib.suppress(ValueError):
            return {**json.loads(to_json(json.loads(text + closing)).encode())}
    if not closers or not re.fullmatch(r',?\s*("[^"]*("\s*(:\s*[-+.\w]*)?)?|[-+.\w]*)', unfinished[whole:]):
        raise ValueError("it is not the beginning of a JSON object")
    return {**json.loads(unfinished[:whole] + closing)}

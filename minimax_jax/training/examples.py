"""From a data set's records to tokens, each marked as one to learn or not."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from convert import ModelConfig
from minimax_jax.chat.control_tokens import unescape
from minimax_jax.chat.messages import Entry, read_messages
from minimax_jax.chat.template import ChatTemplate
from minimax_jax.chat.turn import Turn
from minimax_jax.config.media import MediaOptions
from minimax_jax.errors import InputError, check_token_ids
from minimax_jax.multimodal.parts import KINDS, Part, path_or_url, take_parts, without_marks
from minimax_jax.multimodal.processor import Processor
from minimax_jax.multimodal.segments import Placeholder
from minimax_jax.progress import progress_bar
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.training.records import read_records

_MISPLACED = {
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), 'in its turn, or under "chat_template_kwargs"'),
    **dict.fromkeys(("system_prompt", "developer"), 'as "system"'),
    "functions": 'as "tools"',
}


class Example(NamedTuple):
    tokens: Int32[np.ndarray, " length"]
    learned: Bool[np.ndarray, " length"]
    """Whether predicting each token counts in the loss."""
    placeholders: Callable[[], list[Placeholder]] = list
    """Its images are decoded again when they are wanted, since a data set's would not fit in memory."""
    pixels: bytes = b""
    """Their digests."""


class Reader:
    def __init__(
        self, tokenizer: Tokenizer, stops: tuple[int, ...], config: ModelConfig, limits: dict[str, int]
    ) -> None:
        """`limits` has each bound on an example's length, by what a message would call it."""
        self._tokenizer, self._stops, self._vocab_size, self._limits = tokenizer, stops, config.vocab_size, limits
        self._longest = min(limits.values())
        self._processor = Processor(config, tokenizer, MediaOptions(), self._longest)

    def read(self, path: Path) -> list[list[Example]]:
        """Each record's examples. Nothing is cut or skipped: the first that cannot be used is an error."""
        found, records = [], read_records(path)
        with progress_bar("Reading the data", len(records)) as report:
            for done, (name, record) in enumerate(records, start=1):
                try:
                    found.append([self._check(example) for example in self._examples(record(), path.parent)])
                except InputError as error:
                    raise InputError(f"{path}, {name}: {error}") from None
                report(done)
        if not found:
            raise InputError(f'{path} has no examples. Give one on each line, such as {{"text": "Hello"}}.')
        return found

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._longest)

    def _examples(self, record: dict[str, Any], folder: Path) -> list[Example]:
        if ("text" in record) == ("messages" in record):
            raise InputError(
                'It must have exactly one of "text" and "messages", or be in the form of ShareGPT, Alpaca or '
                "prompt and completion."
            )
        if "messages" in record:
            messages, tools, settings = _conversation(record)
            messages, parts = take_parts(messages)
            self._processor.check(parts := _located(parts, record, folder))
            return list(self._turns(messages, parts, tools, settings))
        _located([], record, folder)
        if not isinstance(record["text"], str) or not record["text"]:
            raise InputError('"text" must be a string that is not empty.')
        if "tools" in record:
            raise InputError('"tools" goes with "messages", and not with "text".')
        self._tokenizer.check_size("It", record["text"], self._longest)
        tokens = self._tokenizer.encode(record["text"])
        tokens += () if tokens and tokens[-1] in self._stops else self._stops[:1]
        return [Example(np.array(tokens, np.int32), np.ones(len(tokens), bool))]

    def _turns(self, messages: Any, parts: list[Part], tools: Any, settings: dict[str, Any]) -> Iterator[Example]:
        """Each assistant's turn is learned after the very prompt that it would be given in use.

        Turns share an example for as long as each prompt extends the text before it. M2's, for one, does not once it
        has dropped some earlier reasoning.
        """

        def render(count: int | None, prompt: bool) -> str:
            return self._template.render(messages[:count], tools, **settings | {"add_generation_prompt": prompt})

        if len(without_marks(render(None, prompt=False), parts)[1]) != len(parts):
            raise InputError("The chat template drops or repeats an image or a video. Move it to a user message.")
        entries = sorted(read_messages(messages, self._template.format))
        turns = [entry for entry in entries if _is_learned(entry)]
        if not turns or not turns[0].number:
            raise InputError('"messages" must have an assistant\'s turn to learn, and a message before the first.')
        text, pieces = "", list[tuple[str, bool]]()
        for turn in turns:
            prompt, reply = self._split(turn, render(turn.number, prompt=True), render(turn.number + 1, prompt=False))
            if turn.reasoning.strip() not in unescape(reply):
                raise InputError(f"Message {turn.number} has reasoning, for which the chat template has no place.")
            if not prompt.startswith(text):
                yield self._join(pieces, parts)
                text, pieces = "", []
            pieces += [(prompt[len(text) :], False), (reply, True)]
            text = prompt + reply
        yield self._join(pieces, parts)

    def _split(self, turn: Entry, prompt: str, whole: str) -> tuple[str, str]:
        """The prompt for a turn, and that turn as the model would write it."""
        format = self._template.format
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        if Turn.after(prompt, format, None).thinking and whole.startswith(
            before := prompt.rpartition(format.think[0])[0]
        ):
            # The prompt opens the reasoning and this turn has none, so the model has to learn to close it at once.
            return prompt, format.think[1] + "\n\n" * format.padded + whole[len(before) :]
        raise InputError(
            f"The chat template's prompt for message {turn.number} is not how it begins that message, so the "
            'assistant\'s part cannot be told. Give the conversation as "text".'
        )

    def _join(self, pieces: list[tuple[str, bool]], parts: list[Part]) -> Example:
        tokens, learned, placeholders = self._encode(pieces, parts)
        example = Example(np.array(tokens, np.int32), np.array(learned, bool))
        if not placeholders:
            return example
        pixels = b"".join(each.segment.digest for each in placeholders)

        def decode_again() -> list[Placeholder]:
            found = self._encode(pieces, parts)[2]
            if b"".join(each.segment.digest for each in found) != pixels:
                raise InputError("An image or a video has changed since the data was read. Start the run again.")
            return found

        return example._replace(placeholders=decode_again, pixels=pixels)

    def _encode(
        self, pieces: list[tuple[str, bool]], parts: list[Part]
    ) -> tuple[list[int], list[bool], list[Placeholder]]:
        tokens, learned, placeholders = list[int](), list[bool](), list[Placeholder]()
        for text, is_reply in pieces:
            more, placed = self._processor.process(*without_marks(text, parts), self._template.control.encode)
            if is_reply and placed:
                raise InputError("An assistant's turn has an image or a video, which the model cannot learn to write.")
            placeholders += [each._replace(start=len(tokens) + each.start) for each in placed]
            tokens += more
            # A template may put a line end after the stop token, which the model never gets to write.
            written = max((place + 1 for place, token in enumerate(more) if token in self._stops), default=len(more))
            learned += [is_reply and place < written for place in range(len(more))]
        return tokens, learned, placeholders

    def _check(self, example: Example) -> Example:
        check_token_ids("its text", example.tokens, ndim=1, vocab_size=self._vocab_size)
        if not example.learned[1:].any():
            raise InputError("It has no token to learn, since nothing predicts the first.")
        for name, most in self._limits.items():
            if len(example.tokens) > most:
                raise InputError(f"It has {len(example.tokens)} tokens, but {name} is {most}. Shorten or split it.")
        return example


def _conversation(record: dict[str, Any]) -> tuple[list[Any], Any, dict[str, Any]]:
    """The messages, the tools and the template's settings. A key that may be part of the conversation is never lost."""
    messages, tools, settings = record["messages"], record.get("tools"), record.get("chat_template_kwargs", {})
    if not isinstance(messages, list) or not isinstance(settings, dict):
        raise InputError('"messages" must be a non-empty list, and "chat_template_kwargs" an object.')
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError('"tools" must be a list of objects.')
    for key, place in _MISPLACED.items():
        if record.get(key, "") not in ("", []):
            raise InputError(f'"{key}" beside "messages" would be lost. Give it {place}, or rename it.')
    if (system := record.get("system")) and messages[:1] != [first := {"role": "system", "content": system}]:
        messages = [first, *messages]
    return messages, tools, settings


def _located(parts: list[Part], record: dict[str, Any], folder: Path) -> list[Part]:
    """Paths start from the data's folder. Parts that name no file take those under "images" or "videos", in order."""
    listed = {kind: record.get(f"{kind}s", []) for kind in KINDS}
    for kind, files in listed.items():
        bare = sum(part.kind == kind and part.source is None for part in parts)
        if not isinstance(files, list) or len(files) != bare:
            raise InputError(
                f'"{kind}s" must list a file for each of its {bare} part(s) {{"type": "{kind}"}} that has none.'
            )
    files = {kind: iter(listed[kind]) for kind in KINDS}
    sources = (path_or_url(next(files[part.kind]) if part.source is None else part.source) for part in parts)
    return [
        part._replace(source=folder / source.expanduser() if isinstance(source, Path) else source)
        for part, source in zip(parts, sources, strict=True)
    ]


def _is_learned(entry: Entry) -> bool:
    if (weight := entry.given.get("weight")) is not None and (weight not in (0, 1) or entry.role != "assistant"):
        raise InputError(f"Message {entry.number} has a weight, which must be 0 or 1 and on an assistant's turn.")
    if not entry.text and (unread := [key for key in ("value", "text") if entry.given.get(key)]):
        raise InputError(f'Message {entry.number} has its text under "{unread[0]}". Give it as "content".')
    if entry.role == "assistant" and weight != 0 and not (entry.text.strip() or entry.calls):
        raise InputError(f'Message {entry.number} is an empty answer. Give it "content" or "tool_calls".')
    return entry.role == "assistant" and weight != 0

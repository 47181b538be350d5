"""Rendering messages with a checkpoint's chat template, in whichever form that template reads them."""

import contextlib
import functools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from minimax_jax.chat import jinja_source, thinking
from minimax_jax.chat.control_tokens import ControlTokens, unescape
from minimax_jax.chat.formats import detect_format
from minimax_jax.chat.messages import Entry, Message, merge_instructions, read_messages
from minimax_jax.chat.parser import is_block_of_calls
from minimax_jax.errors import ContextLengthError, InputError
from minimax_jax.multimodal.parts import as_template_parts, has_marks
from minimax_jax.structured.schema import Tool
from minimax_jax.tokenizer import VISION_TOKENS, Tokenizer

PROBE = "probe-7f3a"
# Where a template does not know a role, it may know this older name for it.
OLDER_ROLES = {"root": "system", "developer": "system", "tool": "function"}
# These are arguments of the renderer, and one of them would replace the template itself.
RESERVED = ("self", "messages", "conversation", "tools", "chat_template", "tokenize", "padding", "truncation")
# Far more than any text has, since a template may leave out earlier reasoning.
CHARACTERS_A_TOKEN, CHARACTERS_ALWAYS_TAKEN = 32, 2**20

_STEPS, _STEPS_A_CHARACTER = 200_000, 10
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError)
_END = "e" + secrets.token_hex(8)
_PROBES = re.compile(rf"{PROBE}-(\d+)")


class ChatTemplate:
    """Templates drop in silence what they do not expect, so they are probed to learn what they read."""

    def __init__(self, tokenizer: Tokenizer, max_tokens: int, source: str | None = None) -> None:
        """`source` takes the place of the tokenizer's own template."""
        if not (source or tokenizer.pretrained.chat_template):
            raise InputError(
                "This checkpoint has no chat template. Give a plain prompt: `LLM.generate`, or `generate --raw`."
            )
        self._tokenizer, self._pretrained, self._max_tokens = tokenizer, tokenizer.pretrained, max_tokens
        self._source = functools.partial(tokenizer.pretrained.get_chat_template, source)
        source = str(source or tokenizer.pretrained.chat_template)
        self.format = detect_format(source)
        self.control = ControlTokens(tokenizer, source + " ".join((*self.format.tags, *VISION_TOKENS)))
        self._roles: dict[str, str] = {}

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, /, **variables: Any) -> str:
        """The prompt for the assistant's next turn. It is escaped, so it is for `control.encode` or `unescape`."""
        if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
            raise InputError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
        size = len(repr((messages, tools, variables)))
        if size > max(CHARACTERS_A_TOKEN * self._max_tokens, CHARACTERS_ALWAYS_TAKEN):
            raise ContextLengthError(
                f"The chat has about {size} characters, far more than fit in {self._max_tokens} tokens. Shorten it."
            )
        entries = [each._replace(role=self._role(each.role)) for each in read_messages(messages, self.format)]
        self._tokenizer.check_size("The chat", "".join(each.text for each in entries), self._max_tokens)
        try:
            variables, mode = self._settings(tools, variables)
            if continued := variables.pop("continue_final_message", False):
                entries = _mark_the_end(entries, variables)
            tools, variables = self.control.escape([tools, variables], compared=True)
            apply = functools.partial(self._apply, steps=size * _STEPS_A_CHARACTER, **variables)
            entries = self._readable(entries, functools.partial(apply, tools=tools))
            if tools and apply([self._hello], tools=tools) == apply([self._hello]):
                raise InputError("This model's chat template has no place for tools. Leave them out.")
            prompt = apply(list(map(self._adapt, entries)), tools=tools)
            if continued and _END not in prompt:
                raise InputError("This model's chat template drops the last message, so it cannot be continued.")
            if not variables.get("add_generation_prompt", True):
                return prompt.partition(_END)[0]
            return thinking.steer(prompt, mode, self.format)
        except _TEMPLATE_ERRORS as error:
            raise InputError(f"The chat template refused these messages: {unescape(str(error)):.500}") from error

    def _settings(self, tools: Any, variables: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        known = jinja_source.settings(self._source(tools=tools or None)) - set(RESERVED)
        variables, mode = thinking.settle(variables, known, self.format)
        if unknown := variables.keys() - known - {"add_generation_prompt", "continue_final_message"}:
            raise InputError(f"chat_template_kwargs has {min(unknown)!r:.80}, which is no setting of this template.")
        return variables, mode

    def _readable(self, entries: list[Entry], apply: Callable[..., str]) -> list[Entry]:
        """The messages, arranged so that the template drops none. A number stands in for each one's text."""

        def dropped(entries: list[Entry]) -> Entry | None:
            probes = [each._replace(text=f"{PROBE}-{each.number}", reasoning="") for each in entries]
            shown = set(map(int, _PROBES.findall(apply(list(map(self._adapt, probes))))))
            copied = (each for each in entries if each.role != "assistant" and each.text.strip())
            return next((each for each in copied if each.number not in shown), None)

        with contextlib.suppress(jinja2.TemplateError):
            if not dropped(entries):
                return entries
        if lost := dropped(entries := merge_instructions(entries)):
            raise InputError(
                f"This model's chat template drops message {lost.number}, a {lost.role} message. "
                "Move its text into a user message."
            )
        return entries

    def _apply(self, messages: list[Message], /, tools: Any = None, steps: int = 0, **variables: Any) -> str:
        source = jinja_source.limited(self._source(tools=tools or None))
        variables = {"add_generation_prompt": True, jinja_source.MOST_STEPS: _STEPS + steps, **variables}
        return self._pretrained.apply_chat_template(
            messages, tools=tools or None, chat_template=source, tokenize=False, **variables
        )

    def _shows_probe(self, messages: list[Message]) -> bool:
        try:
            return PROBE in self._apply(messages)
        except _TEMPLATE_ERRORS:
            return False

    @functools.cached_property
    def _reads_strings(self) -> bool:
        """Text-01's and M1's templates read only lists of text parts."""
        return self._shows_probe([{"role": "user", "content": PROBE}])

    @functools.cached_property
    def _reads_tool_calls(self) -> bool:
        return self._shows_probe([self._hello, self._calling(PROBE)])

    @property
    def _hello(self) -> Message:
        return {"role": "user", "content": self._content("Hi")}

    def _calling(self, name: str) -> Message:
        call = {"type": "function", "function": {"name": name, "arguments": {}}}
        return {**self._hello, "role": "assistant", "tool_calls": [call]}

    def _role(self, role: str) -> str:
        """The name by which the template knows a role."""

        def reads(name: str) -> bool:
            probe = {"role": name, "name": "f", "content": self._content(PROBE, name="f")}
            return self._shows_probe(
                [self._hello, self._calling("f"), probe] if role == "tool" else [probe, self._hello]
            )

        if role in OLDER_ROLES and role not in self._roles:
            if not (known := next(filter(reads, (role, OLDER_ROLES[role])), None)):
                raise InputError(f"This model's chat template has no place for a {role} message. Leave it out.")
            self._roles[role] = known
        return self._roles.get(role, role)

    def _content(self, text: str, **extra: str) -> str | list[dict[str, str]]:
        return text if self._reads_strings else [{"type": "text", "text": text, **extra}]

    def _adapt(self, entry: Entry) -> Message:
        escape, read = self.control.escape, ("role", "content", "tool_calls", "reasoning_content")
        message = escape({key: value for key, value in entry.given.items() if key not in read}, compared=True)
        words = self._own_words if entry.role == "assistant" else escape
        parts = as_template_parts(entry.text, words) if has_marks(entry.text) else None
        text, extra = words(entry.text), {}

        if entry.role == "assistant" and (self.format.think or entry.reasoning):
            # Given a string, even an empty one, a template looks for no tags of its own in the content.
            message["reasoning_content"] = reasoning = self._own_words(entry.reasoning)
            text = self.format.write_reasoning(reasoning) + text if reasoning else text
        if entry.calls:
            functions = [{key: escape(value) for key, value in call["function"].items()} for call in entry.calls]
            message["tool_calls"] = [
                escape({**call, "function": None}, compared=True) | {"function": function}
                for call, function in zip(entry.calls, functions, strict=True)
            ]
            text += "" if self._reads_tool_calls else self.format.write_calls(functions)
        if entry.role in ("tool", OLDER_ROLES["tool"]) and not self._reads_strings:
            if not (name := escape(entry.given.get("name") or entry.answers)):
                raise InputError(f"Message {entry.number} is a tool result with no name, and follows no call.")
            extra["name"] = name
        return message | extra | {"role": entry.role, "content": parts or self._content(text, **extra)}

    def _own_words(self, text: str) -> str:
        """An assistant's text, escaped. A whole block of calls in it keeps the tokens that the model wrote it with."""
        pieces = []
        while self.format.calls:
            before, opening, rest = text.partition(self.format.calls[0])
            inside, closing, rest = rest.partition(self.format.calls[1])
            if not closing:
                break
            block, text = opening + inside + closing, rest
            kept = self.format.calls if is_block_of_calls(self.format, block) else ()
            pieces += [self.control.escape(before), self.control.escape(block, but=kept)]
        return "".join(pieces) + self.control.escape(text)


def with_endings(variables: Mapping[str, Any], add_generation_prompt: bool | None, continued: bool) -> dict[str, Any]:
    """vLLM takes these two settings as arguments of their own too."""
    given = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continued or None}
    return {name: value for name, value in given.items() if value is not None} | dict(variables)


def _mark_the_end(entries: list[Entry], variables: dict[str, Any]) -> list[Entry]:
    """The prompt is cut at the mark, so that the reply goes on from the last message's text."""
    if variables.setdefault("add_generation_prompt", False):
        raise InputError("continue_final_message needs add_generation_prompt to be false.")
    if (last := entries[-1]).calls:
        raise InputError("The last message has tool calls, so its text cannot be continued. Add their results.")
    return [*entries[:-1], last._replace(text=last.text + _END)]

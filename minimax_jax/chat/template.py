"""Rendering messages with a checkpoint's chat template, in whichever form that template reads them."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from minimax_jax.errors import InputError
from minimax_jax.tokenizer import Tokenizer

Message = Mapping[str, Any]
# Templates may rewrite the other roles' text, but copy these as they are.
VERBATIM_ROLES = ("root", "system", "developer", "user")
ROLES = (*VERBATIM_ROLES, "assistant", "tool")
PROBE = "probe-7f3a"


class ChatTemplate:
    """Templates drop in silence what they do not expect, so each is probed once to learn what it reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.pretrained.chat_template:
            raise InputError(
                "This checkpoint has no chat template. Give a plain prompt: `LLM.generate`, or `generate --raw`."
            )
        self._pretrained = tokenizer.pretrained

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None, **variables: Any
    ) -> str:
        """The prompt for the assistant's next turn."""
        if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
            raise InputError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
        call_names: dict[Any, str] = {}
        adapted = [self._adapt(index, message, call_names) for index, message in enumerate(messages)]
        try:
            prompt = self._apply(adapted, tools, **variables)
            if tools and prompt == self._apply(adapted, None, **variables):
                raise InputError("This model's chat template has no place for tools. Leave them out.")
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template refused these messages: {error}") from error
        for index, message in enumerate(messages):
            if message["role"] in VERBATIM_ROLES and _text(index, message).strip() not in prompt:
                raise InputError(
                    f"This model's chat template drops message {index}, a {message['role']} message. "
                    "Move its text into a user message, or into a system message at the start."
                )
        return prompt

    def _apply(self, messages: list[dict[str, Any]], tools: Any = None, **variables: Any) -> str:
        variables = {"add_generation_prompt": True, **variables}
        return self._pretrained.apply_chat_template(messages, tools=tools or None, tokenize=False, **variables)

    def _shows_probe(self, messages: list[dict[str, Any]]) -> bool:
        try:
            return PROBE in self._apply(messages)
        except (jinja2.TemplateError, TypeError):
            return False

    @functools.cached_property
    def _reads_strings(self) -> bool:
        """Text-01's and M1's templates read only lists of text parts."""
        return self._shows_probe([{"role": "user", "content": PROBE}])

    @functools.cached_property
    def _reads_tool_calls(self) -> bool:
        call = {"type": "function", "function": {"name": PROBE, "arguments": {}}}
        content = self._content("Hi")
        return self._shows_probe(
            [{"role": "user", "content": content}, {"role": "assistant", "content": content, "tool_calls": [call]}]
        )

    def _content(self, text: str, **extra: str) -> str | list[dict[str, str]]:
        return text if self._reads_strings else [{"type": "text", "text": text, **extra}]

    def _adapt(self, index: int, message: Message, call_names: dict[Any, str]) -> dict[str, Any]:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise InputError(f"Message {index} must be a mapping whose role is one of {', '.join(ROLES)}.")
        adapted, extra = dict(message), {}
        text = _text(index, message)

        if calls := [_tool_call(index, call) for call in message.get("tool_calls") or ()]:
            call_names.update((call.get("id"), call["function"]["name"]) for call in calls)
            adapted["tool_calls"] = calls
            if not self._reads_tool_calls:
                text += self._write_calls([call["function"] for call in calls])
        if message["role"] == "tool" and not self._reads_strings:
            extra["name"] = message.get("name") or call_names.get(message.get("tool_call_id"), "")
            if not extra["name"]:
                raise InputError(
                    f"Message {index} is a tool result with no name, and its tool_call_id matches no call."
                )
        return adapted | {"content": self._content(text, **extra)}

    def _write_calls(self, functions: list[dict[str, Any]]) -> str:
        """Earlier calls as the model itself wrote them, for the templates that drop `tool_calls`."""
        source, dump = str(self._pretrained.chat_template), functools.partial(json.dumps, ensure_ascii=False)
        if "<tool_calls>" in source:
            lines = "".join(dump({"name": f["name"], "arguments": f["arguments"]}) + "\n" for f in functions)
            return f"<tool_calls>\n{lines}</tool_calls>"
        if "function_setting" in source or "<function_call>" in source:
            return "".join(
                f"<function_call>```typescript\nfunctions.{f['name']}({dump(f['arguments'])})\n```" for f in functions
            )
        raise InputError("This model's chat template has no place for tool calls. Leave them out.")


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
                    f"Message {index} has a part of type {part.get('type')!r}, but only text is supported."
                )
        return "".join(part["text"] for part in content)
    raise InputError(f"The content of message {index} must be a string or a list of text parts, not {content!r}.")


def _tool_call(index: int, call: Any) -> dict[str, Any]:
    """A call with its arguments as a mapping, which OpenAI's protocol sends as a JSON string."""
    try:
        function = call["function"]
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {**call, "function": {"name": function["name"], "arguments": {**arguments}}}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"A tool call in message {index} needs a function with a name and a JSON object of arguments: {call!r}"
        ) from error

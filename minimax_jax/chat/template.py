"""Rendering messages with a checkpoint's chat template, in whichever form that template reads them."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from minimax_jax.chat.formats import detect_format
from minimax_jax.errors import InputError
from minimax_jax.tokenizer import Tokenizer

Message = Mapping[str, Any]
# Templates may rewrite the other roles' text, but copy these as they are.
VERBATIM_ROLES = ("root", "system", "developer", "user")
ROLES = (*VERBATIM_ROLES, "assistant", "tool")
PROBE = "probe-7f3a"
# Where a template does not know a role, it may know this older name for it.
OLDER_ROLES = {"developer": "system", "tool": "function"}
# These are arguments of the renderer, and one of them would replace the template itself.
RESERVED = ("self", "messages", "conversation", "tools", "chat_template", "tokenize", "padding", "truncation")


class ChatTemplate:
    """Templates drop in silence what they do not expect, so each is probed once to learn what it reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.pretrained.chat_template:
            raise InputError(
                "This checkpoint has no chat template. Give a plain prompt: `LLM.generate`, or `generate --raw`."
            )
        self._pretrained = tokenizer.pretrained
        self._source = str(tokenizer.pretrained.chat_template)
        self.format = detect_format(self._source)
        self._roles: dict[str, str] = {}

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None, /, **variables: Any
    ) -> str:
        """The prompt for the assistant's next turn."""
        if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
            raise InputError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
        self._check_variables(variables)
        call_names: dict[str, str] = {}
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

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for name in variables.keys() - {"add_generation_prompt"}:
            if name in RESERVED or name not in re.findall(r"\w+", self._source):
                raise InputError(f"chat_template_kwargs has {name!r}, which is no setting of this model's template.")
        self.format.check_variables(variables)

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

    def _role(self, role: str) -> str:
        """The name by which the template knows a role."""

        def reads(name: str) -> bool:
            call = {"type": "function", "function": {"name": "f", "arguments": {}}}
            hello = {"role": "user", "content": self._content("Hi")}
            probe = {"role": name, "name": "f", "content": self._content(PROBE, name="f")}
            called = hello | {"role": "assistant", "tool_calls": [call]}
            return self._shows_probe([hello, called, probe] if role == "tool" else [probe, hello])

        if role in OLDER_ROLES and role not in self._roles:
            if not (known := next(filter(reads, (role, OLDER_ROLES[role])), None)):
                raise InputError(f"This model's chat template has no place for a {role} message. Leave it out.")
            self._roles[role] = known
        return self._roles.get(role, role)

    def _content(self, text: str, **extra: str) -> str | list[dict[str, str]]:
        return text if self._reads_strings else [{"type": "text", "text": text, **extra}]

    def _adapt(self, index: int, message: Message, call_names: dict[str, str]) -> dict[str, Any]:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise InputError(f"Message {index} must be a mapping whose role is one of {', '.join(ROLES)}.")
        adapted, extra = {**message, "role": self._role(message["role"])}, {}
        text = _text(index, message)

        if message["role"] == "assistant" and self.format.think:
            reasoning, text = self._split_reasoning(_reasoning(index, message), text)
            # Given a string, even an empty one, a template looks for no tags of its own in the content.
            adapted["reasoning_content"] = reasoning
            text = self.format.write_reasoning(reasoning) + text if reasoning else text
        if not isinstance(calls := message.get("tool_calls") or [], list | tuple):
            raise InputError(f"The tool_calls of message {index} must be a list, not {calls!r:.80}.")
        if calls := [_tool_call(index, call) for call in calls]:
            call_names.update((str(call.get("id")), call["function"]["name"]) for call in calls)
            adapted["tool_calls"] = calls
            if not self._reads_tool_calls:
                text += self.format.write_calls([call["function"] for call in calls])
        if message["role"] == "tool" and not self._reads_strings:
            extra["name"] = message.get("name") or call_names.get(str(message.get("tool_call_id")), "")
            if not extra["name"]:
                raise InputError(
                    f"Message {index} is a tool result with no name, and its tool_call_id matches no call."
                )
        return adapted | extra | {"content": self._content(text, **extra)}

    def _split_reasoning(self, given: str | None, text: str) -> tuple[str, str]:
        """The reasoning and the content of a turn, whose text may still have the reasoning in it."""
        opening, closing = self.format.think
        before, found, after = text.partition(closing)
        if found and (before.lstrip().startswith(opening) or (given is None and opening not in before)):
            return given or before.split(opening, 1)[-1].strip("\n"), after.strip("\n")
        return given or "", text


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


def _reasoning(index: int, message: Message) -> str | None:
    """Clients send it back under any of three names."""
    found = [message.get("reasoning_content"), message.get("reasoning")]
    if details := message.get("reasoning_details"):
        texts = [isinstance(each, Mapping) and each.get("text") for each in details] if type(details) is list else [0]
        found.append("".join(texts) if all(isinstance(text, str) for text in texts) else details)  # type: ignore[arg-type]
    for value in found:
        if value is not None and not isinstance(value, str):
            raise InputError(f"The reasoning of message {index} must be text, not {value!r:.80}.")
    return next(filter(None, found), "" if "" in found else None)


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

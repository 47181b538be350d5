"""The one request that every protocol's chat becomes. Its messages and tools have the form that templates read."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from minimax_jax.chat.grammar import ToolChoice
from minimax_jax.chat.thinking import SWITCHES
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.engine.requests import Request
from minimax_jax.server.backend import Backend
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Fields, Json
from minimax_jax.structured.schema import Function

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class FunctionFields(Fields):
    name: str = Field(pattern=r"""^[^\s<>"'()\\]+$""")
    """The formats have no way to escape the characters that are left out."""
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Thinking(Fields):
    """As Anthropic's API and MiniMax's have it. Only `max_tokens` limits the reasoning, and it is always shown."""

    harmless = ("budget_tokens", "display")
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


def function_tool(name: object, description: object, parameters: object, strict: object) -> Json:
    """With the keys in the order in which OpenAI's clients send them, so that every protocol gives one prompt."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: object = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Json]
    tools: list[Json]
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Collection[str] | None = None
    """The tools that may be called, if not all."""
    parallel: bool = True
    thinking: Thinking | None = None
    effort: Effort | None = None
    settings: Json = field(default_factory=dict)
    """For the template. They come before `thinking`, which comes before `effort`."""
    mm_processor_kwargs: Json | None = None

    def start(self, backend: Backend, params: SamplingParams) -> Request:
        tools, choice = self.offered()
        variables, settings = self._variables(backend), self.mm_processor_kwargs
        return backend.requests.chat("The prompt", self.messages, params, tools, variables, choice, settings=settings)

    def encode(self, backend: Backend) -> list[int]:
        tools, variables, settings = self.offered()[0], self._variables(backend), self.mm_processor_kwargs
        return backend.requests.encode_chat("The prompt", self.messages, tools, variables, settings=settings).tokens

    def offered(self) -> tuple[list[Json], ToolChoice]:
        """A call that is required leaves the prompt as it was, and so its cached prefix."""
        read = [FunctionFields.checked(tool.get("function"), "tools", at) for at, tool in enumerate(self.tools)]
        if len(names := {each.name for each in read}) < len(read):
            raise ApiError(400, "Two tools have the same name.", param="tools")
        allowed = names if self.allowed is None else set(self.allowed)
        if allowed - names or (self.mode == "required" and not allowed):
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", param="tool_choice")
        allowed = set() if self.mode == "none" else allowed
        functions = [Function(each.name, each.parameters, each.strict) for each in read if each.name in allowed]
        shown = [tool for tool in self.tools if self.mode == "required" or tool["function"]["name"] in allowed]
        return shown, ToolChoice(functions, self.mode == "required", self.parallel)

    def _variables(self, backend: Backend) -> Json:
        """A model that does not reason answers as it can, since agents ask every model to."""
        asked: Json = {"reasoning_effort": self.effort} if self.effort else {}
        if self.thinking:
            switch = {"enabled": True, "disabled": False}.get(self.thinking.type)
            asked = {"reasoning_effort": "medium"} if switch is None else {"thinking": switch}
        variables: Json = {}
        for layer in (backend.options.chat_template_kwargs, asked, self.settings):
            if layer is asked and not backend.requests.template.format.think:
                continue
            if layer.keys() & {*SWITCHES, "reasoning_effort"}:
                variables = {name: value for name, value in variables.items() if name not in SWITCHES}
            variables |= layer
        return variables

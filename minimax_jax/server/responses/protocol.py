"""The body of a Responses request, and the chat that it stands for."""

import functools
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from minimax_jax.config.sampling import StructuredOutputsParams
from minimax_jax.server.chat import Chat, Effort, function_tool
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import MOST_TOOLS, Body, Fields, Json, Messages, Tools
from minimax_jax.server.responses.items import full_name, read_items


class Reasoning(Fields):
    harmless = ("summary", "generate_summary", "context")
    effort: Effort | None = None


class Format(Fields):
    harmless = ("name", "description", "strict")
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")

    @property
    def enforced(self) -> StructuredOutputsParams | None:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ApiError(400, 'text.format has a schema exactly when its type is "json_schema".', param="text.format")
        return (
            None
            if self.type == "text"
            else StructuredOutputsParams(json=self.schema_, json_object=self.schema_ is None)
        )


class Text(Fields):
    unsupported = {"verbosity": "medium"}
    format: Format = Format()


class ResponsesBody(Body):
    harmless = {"store", "stream_options", "service_tier", "safety_identifier", "max_tool_calls", "client_metadata"}
    harmless |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    # These ask for a prompt that is too long to be shortened. It gets its error all the same.
    harmless |= {"truncation", "context_management"}
    unsupported = {"background": False, "moderation": None, "top_logprobs": 0}

    input: str | Messages
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = Field([], fail_fast=True)
    metadata: Json = {}
    user: str | None = None
    chat_template_kwargs: Json = {}
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                message = f"This server stores nothing, so it cannot take {name}. Send the whole conversation in input."
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "This route gives no logprobs. Use /v1/chat/completions.", param="include")
        return self

    @functools.cached_property
    def functions(self) -> list[tuple[Json, str | None]]:
        """Each with its namespace."""
        found = []
        for index, tool in enumerate(self.tools):
            nested = tool.get("type") == "namespace" and isinstance(tool.get("tools"), list)
            for each in tool["tools"] if nested else [tool]:
                if (kind := isinstance(each, dict) and each.get("type")) != "function":
                    message = f"tools.{index} has a tool of type {kind!r:.80}, but this server takes only functions."
                    raise ApiError(400, message + " Turn that tool off in the client.", param="tools")
                found.append((each, tool.get("name") if nested else None))
        if len(found) > MOST_TOOLS:
            raise ApiError(400, f"The request has more than {MOST_TOOLS} tools.", param="tools")
        return found

    def chat(self) -> Chat:
        mode, allowed, parallel = self._choice()
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return Chat(
            messages=[{"role": "system", "content": self.instructions}] * bool(self.instructions) + read_items(items),
            tools=[
                function_tool(
                    full_name(each.get("name"), space), *map(each.get, ("description", "parameters", "strict"))
                )
                for each, space in self.functions
            ],
            mode=mode,
            allowed=allowed,
            parallel=parallel and self.parallel_tool_calls,
            effort=self.reasoning.effort,
            settings=self.chat_template_kwargs,
        )

    def _choice(self) -> tuple[Any, list[str] | None, bool]:
        match self.tool_choice:
            case str(mode):
                return mode, None, True
            case {"type": "function", "name": str(name)}:
                return "required", [name], False
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                return mode, [str(isinstance(tool, dict) and tool.get("name")) for tool in tools], True
        raise ApiError(400, "tool_choice must be a mode, a function or allowed_tools.", param="tool_choice")

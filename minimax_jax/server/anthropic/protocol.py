"""The body of a Messages request, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from minimax_jax.server.chat import Chat, Effort, Thinking, function_tool, image_part, text_part
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Body, Fields, Json, Messages, Stops, Tools

# Claude Code's note to Anthropic's billing. It changes with each request, and so would spoil every cached prefix.
_BILLING = "x-anthropic-billing-header:"


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class CountBody(Body):
    harmless = ("cache_control", "context_management", "diagnostics", "inference_geo", "service_tier", "speed")
    unsupported = dict.fromkeys(("compaction", "container", "mcp_servers", "thread"))

    messages: Messages
    system: str | Messages = ""
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    metadata: Json = {}
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        """If the last message is the assistant's, the reply goes on from it."""
        system = [text for text in _texts("system", self.system) if not text.startswith(_BILLING)]
        messages = [{"role": "system", "content": "".join(system)}] * any(system)
        messages += [each for at, message in enumerate(self.messages) for each in _translate(f"messages.{at}", message)]
        choice, continued = self.tool_choice, bool(messages) and messages[-1]["role"] == "assistant"
        return Chat(
            messages=messages,
            tools=[_tool(at, tool) for at, tool in enumerate(self.tools)],
            mode=choice.type if choice.type in ("auto", "none") else "required",
            allowed=[choice.name] if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            thinking=self.thinking,
            effort=self.output_config.effort,
            settings=({"continue_final_message": True} if continued else {}) | self.chat_template_kwargs,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: Stops = []


def _tool(index: int, tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        message = f"tools.{index} is of type {tool['type']!r:.80}, which this server lacks."
        raise ApiError(400, f"{message} Give only tools with an input_schema.")
    return function_tool(*map(tool.get, ("name", "description", "input_schema", "strict")))


def _translate(place: str, message: Json) -> Iterator[Json]:
    """Each tool's result is a message of its own, and they come before the text that was sent with them."""
    if (role := message.get("role")) not in ("user", "assistant", "system"):
        raise ApiError(400, f"{place}.role must be user, assistant or system.")
    parts, thoughts, calls, results = list[Json](), list[str](), list[Json](), list[Json]()
    for at, block in enumerate(_blocks(f"{place}.content", message.get("content"))):
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # Another model's, which only its own maker can read.
            case "assistant", {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case "user", {"type": "tool_result", "tool_use_id": str(id)}:
                inner = f"{place}.content.{at}.content"
                content = [
                    _part(f"{inner}.{n}", each) for n, each in enumerate(_blocks(inner, block.get("content") or ""))
                ]
                results.append({"role": "tool", "tool_call_id": id, "content": content})
            case _:
                parts.append(_part(f"{place}.content.{at}", block))
    yield from results
    if role == "assistant":
        yield {"role": role, "content": parts, "reasoning_content": "".join(thoughts), "tool_calls": calls}
    elif parts or not results:
        yield {"role": role, "content": parts}


def _part(place: str, block: Json) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(f"data:;base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return image_part(url)
    raise _unusable(place, block)


def _blocks(place: str, content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise ApiError(400, f"{place} must be a string or a list of blocks.")
    return content


def _texts(place: str, content: Any) -> Iterator[str]:
    for at, block in enumerate(_blocks(place, content)):
        if block.get("type") != "text" or not isinstance(block.get("text"), str):
            raise _unusable(f"{place}.{at}", block)
        yield block["text"]


def _unusable(place: str, block: Json) -> ApiError:
    return ApiError(
        400,
        f"{place} is a block of type {block.get('type')!r:.80} that is incomplete, misplaced or not supported. This "
        "server takes only text, images, an assistant's thinking and tool_use, and a user's tool_result.",
    )

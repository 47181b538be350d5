"""From input items to messages. An assistant's turn is several items: its reasoning, its text and each call."""

import base64
from typing import Any

from minimax_jax.server.chat import image_part, text_part
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Json

_OURS = "minimax-jax:"
_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


def read_items(items: list[Json]) -> list[Json]:
    messages: list[Json] = []

    def turn(*unless: str) -> Json:
        """The assistant's message that is being put together, or a new one if that has any of these already."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless)):
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message", item:
            case "message", {"role": "assistant", "content": content}:
                after_calls = messages and messages[-1].get("tool_calls")
                (turn() if after_calls else turn("content"))["content"] += _text(index, content)
            case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _parts(index, content)})
            case "reasoning", _:
                text = _text(index, item.get("content") or "") or _unpack(index, item.get("encrypted_content"))
                turn("content", "tool_calls")["reasoning_content"] += text or _text(index, item.get("summary") or "")
            case "function_call", {"call_id": str(id), "name": str(name), "arguments": str(arguments)}:
                function = {"name": full_name(name, item.get("namespace")), "arguments": arguments}
                turn()["tool_calls"].append({"id": id, "type": "function", "function": function})
            case "function_call_output", {"call_id": str(id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(index, output)})
            case kind, _:
                message = (
                    f"input.{index} is an item of type {kind!r:.80} that is incomplete or not supported. This server "
                    "stores nothing, and takes whole messages, reasoning, function calls and their outputs."
                )
                raise ApiError(400, message, param=f"input.{index}")
    return messages


def full_name(name: Any, namespace: Any) -> Any:
    """The templates know no namespaces."""
    return f"{namespace}__{name}" if namespace and name else name


def pack(reasoning: str) -> str:
    """For `encrypted_content`, which is all of the reasoning that some clients send back. It is not secret."""
    return _OURS + base64.b64encode(reasoning.encode()).decode()


def _unpack(index: int, packed: Any) -> str:
    """Another server's cannot be read, and is some other model's reasoning."""
    try:
        return (
            base64.b64decode(packed.removeprefix(_OURS), validate=True).decode()
            if str(packed).startswith(_OURS)
            else ""
        )
    except ValueError:
        raise ApiError(400, f"The encrypted_content of input.{index} is damaged.", param=f"input.{index}") from None


def _parts(index: int, content: Any) -> str | list[Json]:
    def read(part: Any) -> Json:
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                return image_part(url, part.get("detail"))
        return text_part(_text(index, [part]))

    return list(map(read, content)) if isinstance(content, list) else _text(index, content)


def _text(index: int, content: Any) -> str:
    if isinstance(content, str):
        return content
    for part in content if isinstance(content, list) else [None]:
        if not (isinstance(part, dict) and part.get("type") in _TEXTS and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else type(part or content).__name__
            message = f"input.{index} has content of type {kind!r:.80}, but only text and an image_url are supported."
            raise ApiError(400, message, param=f"input.{index}")
    return "".join(part["text"] for part in content)

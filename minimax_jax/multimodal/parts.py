"""The images and videos of a chat's messages or of `multi_modal_data`, before any is opened.

In a message's text each leaves a mark, which the template carries to wherever it puts that message.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from minimax_jax.errors import InputError
from minimax_jax.multimodal.settings import NAMES

KINDS = ("image", "video")
_TYPES = {"image": "image", "image_url": "image", "image_pil": "image", "video": "video", "video_url": "video"}
# It is random so that no text has it already.
_MARK = "m" + secrets.token_hex(8)
_MARKED = re.compile(rf"{_MARK}(image|video)(\d+)z")


class Part(NamedTuple):
    name: str
    """For messages."""
    kind: str
    source: Any
    """A string is always a URL."""
    settings: Mapping[str, Any] = {}


def take_parts(messages: Any) -> tuple[Any, list[Part]]:
    """The messages, with a marked text in place of each image and video. Whatever is not one is left to be judged."""
    parts: list[Part] = []

    def take(number: int, part: Any) -> Any:
        if not (isinstance(part, Mapping) and isinstance(key := part.get("type"), str) and key in _TYPES):
            return part
        given = next((part[name] for name in (key, "url", "path") if part.get(name) is not None), None)
        fields = {**part, **given} if isinstance(given, Mapping) else {**part, "url": given}
        kind, settings = _TYPES[key], {name: fields[name] for name in NAMES if name in fields}
        parts.append(Part(f"{kind.title()} {len(parts)}, in message {number}", kind, fields.get("url"), settings))
        return {"type": "text", "text": f"{_MARK}{kind}{len(parts) - 1}z"}

    def marked(number: int, message: Any) -> Any:
        if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list | tuple):
            return message
        return {**message, "content": [take(number, part) for part in content]}

    if not isinstance(messages, list | tuple):
        return messages, parts
    return [marked(number, message) for number, message in enumerate(messages)], parts


def has_marks(text: str) -> bool:
    return _MARK in text


def as_template_parts(text: str, escape: Callable[[str], str]) -> list[dict[str, str]]:
    """A message's content as templates read it. Each mark follows the part that it stands for."""
    before, *rest = _MARKED.split(text)
    parts = [{"type": "text", "text": escape(before)}]
    for kind, index, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [{"type": kind}, {"type": "text", "text": f"{_MARK}{kind}{index}z{escape(after)}"}]
    return parts


def without_marks(prompt: str, parts: list[Part]) -> tuple[str, list[Part]]:
    """A prompt, and those of `parts` that it has, in its own order."""
    return _MARKED.sub("", prompt), [parts[int(index)] for _, index in _MARKED.findall(prompt)]


def listed_parts(data: Any) -> list[Part]:
    """Those of `multi_modal_data`. No client writes it, so a string that is not a URL can be a path."""
    if not isinstance(data, Mapping) or data.keys() - set(KINDS):
        raise InputError(f'multi_modal_data must be a mapping with "image", "video" or both, not {data!r:.80}.')
    parts = []
    for kind, given in data.items():
        are_frames = kind == "video" and isinstance(given, list) and given and _is_picture(given[0])
        several = isinstance(given, list) or (kind == "image" and isinstance(given, tuple))
        for index, each in enumerate(given if several and not are_frames else [given] * (given is not None)):
            parts.append(Part(f"{kind.title()} {index}", kind, path_or_url(each)))
    return parts


def path_or_url(source: Any) -> Any:
    is_path = isinstance(source, str) and not re.match(r"(?i)data:|(https?|file)://", source)
    return Path(source) if is_path else source


def _is_picture(given: Any) -> bool:
    return isinstance(given, Image.Image) or (isinstance(given, np.ndarray) and given.ndim == 3)

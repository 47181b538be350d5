"""From a prompt with a placeholder for each image and video to one with a token for each of their embeddings."""

import io
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convert.config.model import ModelConfig
from minimax_jax.config.media import MediaOptions
from minimax_jax.errors import Busy, InputError
from minimax_jax.model.vision import BUCKETS, PATCHES_A_TOKEN
from minimax_jax.multimodal.images import read_image
from minimax_jax.multimodal.limits import Allowance, SharedRoom
from minimax_jax.multimodal.parts import KINDS, Part
from minimax_jax.multimodal.segments import Placeholder, Segment
from minimax_jax.multimodal.settings import CAPS, Settings
from minimax_jax.multimodal.urls import read_url
from minimax_jax.multimodal.video import Frame, as_image, read_video, take_frames
from minimax_jax.tokenizer import IMAGE_END, IMAGE_START, PLACEHOLDERS, Tokenizer

Encode = Callable[[str], list[int]]

# Decoding the largest picture takes a gigabyte for a moment.
_DECODERS = threading.Semaphore(4)


class _Item(NamedTuple):
    kind: str
    text: str
    """What takes its placeholder's place: one placeholder again, in brackets, for each run."""
    runs: list[Placeholder]
    """An image has one, and a video one for each pair of frames. Their starts are not known yet."""


class Processor:
    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer | None, options: MediaOptions, max_tokens: int
    ) -> None:
        self._config, self._tokenizer, self._options, self._max_tokens = config, tokenizer, options, max_tokens
        self.room: SharedRoom | None = None
        Settings("m3", CAPS["image"]).updated(options.processor_settings)

    def process(
        self, prompt: str | list[int], parts: Sequence[Part], encode: Encode, settings: Any = None
    ) -> tuple[list[int], list[Placeholder]]:
        """A prompt may already have a placeholder's brackets, or all of its tokens."""
        if not parts:
            return encode(prompt) if isinstance(prompt, str) else prompt, []
        self.check(parts)
        ids, allowance = self._token_ids(), Allowance(self._max_tokens, self.room)
        items = [self._read(part, settings, allowance) for part in parts]
        for kind in KINDS:
            texts = [item.text for item in items if item.kind == kind]
            if isinstance(prompt, str):
                prompt = _bracket(prompt, PLACEHOLDERS[kind], IMAGE_START, texts, kind)
            else:
                # As characters, ids can be searched and split as text is.
                spelled = ["".join(map(chr, encode(text))) for text in texts]
                marks = chr(ids[kind]), chr(ids["start"])
                prompt = list(map(ord, _bracket("".join(map(chr, prompt)), *marks, spelled, kind)))
        runs = {ids[kind]: [run for item in items if item.kind == kind for run in item.runs] for kind in KINDS}
        return _expand(encode(prompt) if isinstance(prompt, str) else prompt, runs)

    def check(self, parts: Sequence[Part]) -> None:
        """Refuse what is wrong whatever the parts hold."""
        if parts and self._config.vision is None:
            raise InputError(f"{parts[0].name}: this model takes only text. {self._config.no_vision}")
        for kind, most in self._options.limits.items():
            if (count := sum(part.kind == kind for part in parts)) > most:
                raise InputError(f"The prompt has {count} {kind}s, and limit_mm_per_prompt allows {most}.")

    def _token_ids(self) -> dict[str, int]:
        vision = self._config.vision
        assert vision is not None
        names = PLACEHOLDERS | {"start": IMAGE_START, "end": IMAGE_END}
        ids: dict[str, Any] = {
            key: self._tokenizer and self._tokenizer.backend.token_to_id(names[key]) for key in names
        }
        if None in ids.values() or (ids["image"], ids["video"]) != (vision.image_token, vision.video_token):
            raise InputError(
                f"Images need M3's tokenizer, which has {IMAGE_START}, {IMAGE_END}, and the image_token_index and "
                "video_token_index of config.json. Add its tokenizer.json."
            )
        return ids

    def _read(self, part: Part, given: Any, allowance: Allowance) -> _Item:
        assert self._config.vision is not None
        settings = Settings(self._config.vision.resize_rule, CAPS[part.kind])
        for layer in (self._options.processor_settings, {} if given is None else given, part.settings):
            settings = settings.updated(layer)
        try:
            source = self._open(part, allowance)
            with _DECODERS:
                if part.kind == "video":
                    read = read_video if isinstance(source, io.IOBase) else take_frames
                    return self._video(read(source, settings, allowance), allowance)
                image = source if isinstance(source, io.IOBase) else as_image(source)
                segment = Segment(read_image(image, settings, allowance), allowance)  # type: ignore[arg-type]
        except Busy:
            raise
        except InputError as error:
            raise type(error)(f"{part.name}: {error}.") from None
        return _Item(
            "image", IMAGE_START + PLACEHOLDERS["image"] + IMAGE_END, [Placeholder(0, segment.tokens, segment)]
        )

    def _open(self, part: Part, allowance: Allowance) -> Any:
        match part.source:
            case str(url):
                return io.BytesIO(read_url(url, part.kind, self._options, allowance.fetch_seconds))
            case bytes(contents):
                return io.BytesIO(contents)
            case os.PathLike() as path:
                try:
                    return io.BytesIO(Path(path).expanduser().read_bytes())
                except OSError as error:
                    raise InputError(f"{path} cannot be read ({error.strerror})") from None
            case np.ndarray() | tuple() | list() if part.kind == "video":
                return part.source
        if part.kind == "video" or part.source is None:
            raise InputError("it needs a url, as a string")
        return part.source

    def _video(self, frames: list[Frame], allowance: Allowance) -> _Item:
        assert self._config.vision is not None
        frames += frames[-1:] * (len(frames) % 2)
        size, text, runs = 2 * self._config.vision.segment_pairs, "", []
        while frames:
            pixels, times = zip(*frames[:size], strict=True)
            del frames[:size]
            segment = Segment(np.concatenate(pixels), allowance)
            if PATCHES_A_TOKEN * segment.tokens > BUCKETS[-1]:
                raise InputError(
                    f"{len(pixels)} of its frames are over {BUCKETS[-1]:,} patches. Lower max_long_side_pixel"
                )
            length = segment.tokens // segment.pairs
            for pair, time in enumerate(times[::2]):
                text += "" if time is None else f"]<]{time:.1f} seconds[>["
                text += IMAGE_START + PLACEHOLDERS["video"] + IMAGE_END
                runs.append(Placeholder(0, length, segment, pair * length))
        return _Item("video", text, runs)


def _bracket(prompt: str, placeholder: str, start: str, texts: list[str], kind: str) -> str:
    if start + placeholder in prompt:
        return prompt
    if len(pieces := prompt.split(placeholder)) != len(texts) + 1:
        raise InputError(
            f"The prompt has {len(pieces) - 1} of {PLACEHOLDERS[kind]} for {len(texts)} {kind}(s). Each needs one, "
            "which in a chat the template must write."
        )
    return "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True))


def _expand(tokens: list[int], runs: dict[int, list[Placeholder]]) -> tuple[list[int], list[Placeholder]]:
    expanded, placed, left = list[int](), list[Placeholder](), {token: each[::-1] for token, each in runs.items()}
    mismatch = InputError("The prompt's placeholders do not match its images and videos. Give one bare one for each.")
    for token, group in itertools.groupby(tokens):
        count = len(list(group))
        if token in left:
            if not left[token] or count not in (1, left[token][-1].length):
                raise mismatch
            placed.append(left[token].pop()._replace(start=len(expanded)))
            count = placed[-1].length
        expanded += [token] * count
    if any(left.values()):
        raise mismatch
    return expanded, placed

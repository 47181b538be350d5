"""How one image or video is resized and sampled."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from minimax_jax.errors import InputError, check_choice
from minimax_jax.multimodal.resizing import MOST_ASPECT, RULES, TOKEN_SIDE, Size

CAPS = {"image": 2016, "video": 672}
MOST_SIDE = 3584
"""Of a square with as many pixels as a resized picture may have."""
NAMES = ("resize_rule", "detail", "max_long_side_pixel", "fps")
_DETAILS = {"low": 672, "high": MOST_SIDE, "original": MOST_SIDE, "auto": None, "default": None}


@dataclass(frozen=True)
class Settings:
    resize_rule: str
    max_long_side_pixel: int
    fps: float = 1.0

    def updated(self, given: Mapping[str, Any]) -> Self:
        if not isinstance(given, Mapping) or given.keys() - set(NAMES):
            raise InputError(f"mm_processor_kwargs must be a mapping of {', '.join(NAMES)}, not {given!r:.80}.")
        changes = {name: value for name, value in given.items() if value is not None}
        check_choice("detail", detail := changes.pop("detail", "auto"), _DETAILS)
        changes.setdefault("max_long_side_pixel", _DETAILS[detail] or self.max_long_side_pixel)
        new = replace(self, **changes)
        check_choice("resize_rule", new.resize_rule, RULES)
        if type(cap := new.max_long_side_pixel) is not int or not 0 < cap < 2**20 or cap % TOKEN_SIDE:
            raise InputError(f"max_long_side_pixel must be a multiple of {TOKEN_SIDE}, not {cap!r:.80}.")
        if isinstance(new.fps, bool) or not isinstance(new.fps, numbers.Real) or not 0.2 <= new.fps <= 5:
            raise InputError(f"fps must be from 0.2 to 5, not {new.fps!r:.80}.")
        return new

    def resized(self, size: Size) -> Size:
        if not 0 < max(size) <= MOST_ASPECT * min(size):
            raise InputError(f"it is {size[0]} by {size[1]}, and one side may be at most {MOST_ASPECT} times the other")
        width, height = RULES[self.resize_rule](size, self.max_long_side_pixel)
        if width * height > MOST_SIDE**2:
            raise InputError(
                f"it would become {width} by {height}, which is over {MOST_SIDE**2:,} pixels. Lower max_long_side_pixel"
            )
        return width, height

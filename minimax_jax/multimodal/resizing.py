"""The size to which a picture is scaled. A size is a width and a height. A token is 28 by 28 pixels."""

import math
from collections.abc import Callable
from fractions import Fraction

Size = tuple[int, int]

TOKEN_SIDE = 28
MOST_ASPECT = 200
_LEAST_AREA, _MOST_AREA = 3136, 451_584


def long_side(size: Size, cap: int) -> Size:
    """MiniMax's rule for M3. A short side is raised to 112 only if the long one is within the cap."""
    scale = Fraction(cap, max(size)) if max(size) > cap else max(Fraction(112, min(size)), Fraction(1))
    return _in_tokens(size, scale, round)


def m3_1(size: Size, cap: int) -> Size:
    size = _scaled(size, max(168 / math.sqrt(math.prod(size)), 1), math.ceil)
    size = _in_tokens(_scaled(size, max(Fraction(168, min(size)), Fraction(1)), math.ceil), 1, math.ceil)
    return _in_tokens(_scaled(size, min(Fraction(cap, max(size)), Fraction(1)), math.floor), 1, math.ceil)


def area(size: Size, cap: int) -> Size:
    """The rule of the checkpoint's own processor, and so of transformers. It has no use for `cap`."""
    rounded = round(size[0] / TOKEN_SIDE) * TOKEN_SIDE, round(size[1] / TOKEN_SIDE) * TOKEN_SIDE
    if math.prod(rounded) > _MOST_AREA:
        return _in_tokens(size, math.sqrt(_MOST_AREA / math.prod(size)), math.floor)
    if math.prod(rounded) < _LEAST_AREA:
        return _in_tokens(size, math.sqrt(_LEAST_AREA / math.prod(size)), math.ceil)
    return rounded


RULES: dict[str, Callable[[Size, int], Size]] = {"m3": long_side, "m3.1": m3_1, "area": area}


def _scaled(size: Size, scale: Fraction | float, whole: Callable[..., int]) -> Size:
    return whole(size[0] * scale), whole(size[1] * scale)


def _in_tokens(size: Size, scale: Fraction | float, whole: Callable[..., int]) -> Size:
    width, height = (TOKEN_SIDE * max(whole(side * scale / TOKEN_SIDE), 1) for side in size)
    return width, height

"""How each generation marks its reasoning and its tool calls. The chat template says which one a checkpoint speaks."""

from minimax_jax.chat.formats.base import PLAIN, ReplyFormat
from minimax_jax.chat.formats.m1 import M1
from minimax_jax.chat.formats.m2 import M2
from minimax_jax.chat.formats.m3 import M3
from minimax_jax.chat.formats.text01 import TEXT_01

FORMATS = (M3, M2, M1, TEXT_01)


def detect_format(template: str) -> ReplyFormat:
    return next((each for each in FORMATS if any(sign in template for sign in each.signs)), PLAIN)

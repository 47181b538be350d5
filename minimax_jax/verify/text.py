"""The tokens that the model is run on."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from convert.config.model import ModelConfig
from minimax_jax.errors import InputError, check_token_ids
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.verify.trace import Tokens

DEFAULT_TOKENS = 1024
LEAST_TOKENS = 16

_WORDS = {
    "who": ("Amara", "Bo", "the harbour master", "Ines", "a young engineer", "Kofi", "the baker's son", "Mei"),
    "place": ("the lighthouse", "the north pier", "the market", "the old mill", "the school", "the boatyard"),
    "things": ("lanterns", "crates of apples", "letters", "coils of rope", "barrels", "maps", "copper nails"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    "weather": ("fog", "rain", "wind", "snow", "heat"),
}
_SENTENCES = (
    "On {day}, {who} carried {a} {things} to {place} and came back before dark. ",
    "There were {a} {things} at {place}, and {b} more arrived on {day}, which made {total} in all. ",
    "Because of the {weather}, nobody went to {place} that week, although {who} had promised to. ",
    '"How many {things} do we still need?" asked {who}. The answer was {b}. ',
    "It takes {a} minutes to walk to {place}, or {total} when the {weather} is bad. ",
    "In the evening {who} wrote down what had happened, so that the town would remember the {weather}.\n\n",
    "If the {things} are not at {place} by {day}, then {who} will have to order new ones. ",
)


def default_length(config: ModelConfig) -> int:
    """Sparse attention is dense until its budget of blocks runs out, so a run goes twice as far as that."""
    return max(DEFAULT_TOKENS, 2 * config.sparse.top_blocks * config.sparse.block_size if config.sparse else 0)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 at byte {error.start}. Give a text file.") from None


def make_tokens(config: ModelConfig, tokenizer: Tokenizer | None, text: str | None, count: int | None) -> Tokens:
    """The start of `text`, or of a generated one. A model with no tokenizer gets random ids."""
    wanted = count or default_length(config)
    if tokenizer is None:
        if text is not None:
            raise InputError("--text needs a tokenizer, and this checkpoint has none. Leave it out for random ids.")
        return np.random.RandomState(0).randint(config.vocab_size, size=wanted, dtype=np.int32)
    if text is None:
        # Every sentence is more than eight words long.
        text = "".join(itertools.islice(_chronicle(), wanted // 8 + 1))
    ids = tokenizer.encode(text)[:wanted]
    if len(ids) < (needed := count or LEAST_TOKENS):
        remedy = "Give a longer text, or lower --tokens." if len(ids) >= LEAST_TOKENS else "Give a longer text."
        raise InputError(f"The text has {len(ids)} tokens, and {needed} are needed. {remedy}")
    check_token_ids("the text", ids, ndim=1, vocab_size=config.vocab_size)
    return np.array(ids, np.int32)


def _chronicle() -> Iterator[str]:
    """Plain English without end, the same every time. A repeated passage would be too easy to predict."""
    draw = random.Random(0).random  # The only method whose values Python promises to keep.

    def pick(choices: tuple[str, ...]) -> str:
        return choices[int(draw() * len(choices))]

    while True:
        a, b = (2 + int(draw() * 60) for _ in range(2))
        yield pick(_SENTENCES).format(a=a, b=b, total=a + b, **{slot: pick(words) for slot, words in _WORDS.items()})

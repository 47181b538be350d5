"""Keeping text apart from the tokens that structure a prompt, though a template writes both into one string.

Before a template sees any text, `escape` puts a mark into whatever could spell a control token, alone or with its
neighbours. So a control token that is whole afterwards is the template's own. `encode` gives only those their ids, and
takes the marks out of the rest.

transformers' `sanitize_control_tokens` would not do: it passes keys, and tokens that text only begins or completes.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from minimax_jax.tokenizer import Tokenizer

# Letters and digits pass through JSON unchanged. They are random so that no text has them already.
_MARK, _OPEN, _CLOSE = (letter + secrets.token_hex(6) for letter in "xyz")


class ControlTokens:
    """The special tokens, and the other added tokens that a template or its replies use."""

    def __init__(self, tokenizer: Tokenizer, used_in: str) -> None:
        added = tokenizer.backend.get_added_tokens_decoder().values()
        tokens = {token.content for token in added if token.special or token.content in used_in}
        self._tokens = sorted((token for token in tokens if len(token.strip()) > 1), key=len, reverse=True)
        cuts = [(token[:cut], token[cut:]) for token in self._tokens for cut in range(1, len(token))]
        self._heads, self._tails = (tuple({cut[side] for cut in cuts}) for side in (0, 1))
        self._joined = "\0".join(self._tokens)
        self._encode = tokenizer.respelled({token: _OPEN + token + _CLOSE for token in self._tokens})

    def escape(self, value: Any, *, compared: bool = False, but: Sequence[str] = ()) -> Any:
        """All the text in a value, keys included, apart from the control tokens that are part of a text in `but`.

        A template may wrap a word in brackets, and so make it a token. Words that it has `compared` must stay as they
        are, as a tool's "type" must.
        """
        if isinstance(value, Mapping):
            return {self.escape(k, compared=compared): self.escape(v, compared=compared) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(each, compared=compared) for each in value]
        if not isinstance(value, str) or not (core := value.strip()):
            return value
        start = len(value) - len(value.lstrip())
        opens = core.endswith(self._heads) or (not compared and core in self._joined)
        text = value[:start] + _MARK * core.startswith(self._tails) + core + _MARK * opens + value[start + len(core) :]
        for token in self._tokens:
            while token in text and not any(token in kept for kept in but):
                text = text.replace(token, token[0] + _MARK + token[1:])
        return text

    def encode(self, escaped: str) -> list[int]:
        if present := [re.escape(token) for token in self._tokens if token in escaped]:
            escaped = re.sub("|".join(present), rf"{_OPEN}\g<0>{_CLOSE}", escaped)
        return self._encode(unescape(escaped))


def unescape(escaped: str) -> str:
    return escaped.replace(_MARK, "")

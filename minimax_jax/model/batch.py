"""What one step of the model is told about its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from pallas_kernels.attention import PAGE_SIZE
from pallas_kernels.attention.packing import Packing, PerRow, locate_tokens
from pallas_kernels.common.launches import computed_once

Hidden = Float32[Array, "tokens hidden"]
Carry = TypeVar("Carry")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Sequences packed along one axis. Row r owns `lengths[r]` tokens from `starts[r]` on; the rest are padding.

    A row of length 0 is padding too: it reads and writes nothing in the cache.
    """

    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    """Each token's place in its sequence, or -1 for padding."""
    pages: Int[Array, " tokens"]
    """The page that takes each token's key and value, or -1 for padding."""
    wanted: Bool[Array, " tokens"]
    """Whether each token needs an output. The others, unless they are padding, only extend the cache."""

    starts: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    context: Int[Array, " rows"]
    """The number of each row's tokens that are already in the cache."""
    page_table: Int[Array, "rows pages"]
    initial_index: Int[Array, " rows"]
    """The pool row that each lightning state comes from, or -1 for zeros."""
    final_index: Int[Array, " rows"]
    """The pool row that each lightning state goes to, or -1 for none."""
    skipped: Int[Array, " rows"]
    """The number of tokens at the start of each row that are not wanted."""

    decode: bool = field(metadata={"static": True})
    """Whether the rows have equally many places: one, so that token r is row r's, or more if the batch verifies."""
    decoding: Bool[Array, " rows"] | None = None
    """In a mixed batch, the rows r whose only token is token r."""
    lanes: int = field(default=1, metadata={"static": True})
    """With no cache, the equal parts that the tokens can be cut into without cutting a sequence."""
    media: Float[Array, "tokens hidden"] | None = None
    placeholders: Bool[Array, " tokens"] | None = None
    """The tokens whose embeddings are those rows of `media`."""
    routed_experts: Int[Array, "tokens *moe_layers chosen"] | None = None
    """Those that take the place of the routers' choices, where they are not -1. A layer is shown only its own."""

    @classmethod
    def build(
        cls,
        tokens: Int[Array, " tokens"],
        packing: Packing,
        slots: PerRow,
        *,
        decode: bool,
        targets: PerRow | None = None,
    ) -> Self:
        """Describe rows whose lightning states are in the pool rows `slots`, and stay there or go to `targets`."""
        page_table, starts, lengths, context = packing
        row, positions = locate_tokens(len(tokens), *packing.spans)
        live = positions >= 0
        return cls(
            tokens=jnp.where(live, tokens, 0),
            positions=positions,
            pages=jnp.where(live, page_table[row, positions // PAGE_SIZE], -1),
            wanted=live,
            starts=starts,
            lengths=lengths,
            context=context,
            page_table=page_table,
            # A new sequence starts from zeros, whatever its slot held.
            initial_index=jnp.where((lengths > 0) & (context > 0), slots, -1),
            final_index=jnp.where(lengths > 0, slots if targets is None else targets, -1),
            skipped=jnp.zeros_like(lengths),
            decode=decode,
        )

    @classmethod
    def whole(cls, tokens: Int[Array, "rows length"], lengths: Int[Array, " rows"] | None = None) -> Self:
        """Describe complete sequences, each at the start of its row, to be run with no cache."""
        (rows, length), zeros = tokens.shape, jnp.zeros(len(tokens), jnp.int32)
        spans = jnp.arange(rows, dtype=jnp.int32) * length, zeros + length if lengths is None else lengths, zeros
        return replace(
            cls.build(tokens.ravel(), Packing(zeros[:, None] - 1, *spans), zeros - 1, decode=False), lanes=rows
        )

    @classmethod
    def packed(cls, tokens: Int[Array, " tokens"], lengths: Int[Array, " rows"]) -> Self:
        """The same for sequences of any lengths, laid end to end."""
        zeros, starts = jnp.zeros_like(lengths), jnp.cumsum(lengths) - lengths
        return cls.build(tokens, Packing(zeros[:, None] - 1, starts, lengths, zeros), zeros - 1, decode=False)

    def mixed(self) -> Self:
        """The same batch, in which the rows at the start that have one token each will be decoded."""
        if self.decode or (rows := len(self.starts)) == 1:
            return self
        return replace(self, decoding=(self.lengths == 1) & (self.starts == jnp.arange(rows)))

    def by_phase(
        self, mix: Callable[..., tuple[Array, Carry]], carry: Carry, *arrays: Shaped[Array, "tokens *rest"]
    ) -> tuple[Shaped[Array, "tokens *rest"], Carry]:
        """`mix(batch, carry, *arrays)`, which for a mixed batch is called once for its prompts and once to decode."""
        if self.decoding is None:
            return mix(self, carry, *arrays)
        rows, decoding = len(self.starts), self._only(self.decoding)
        first = {name: getattr(decoding, name)[:rows] for name in ("tokens", "positions", "pages", "wanted")}
        first["positions"] = jnp.where(self.decoding, first["positions"], -1)
        decoding = replace(decoding, **first, starts=jnp.arange(rows, dtype=jnp.int32), decode=True)
        out, carry = mix(self._only(~self.decoding), carry, *arrays)
        decoded, carry = mix(decoding, carry, *computed_once([array[:rows] for array in arrays]))
        chosen = self.decoding.reshape(rows, *[1] * (out.ndim - 1))
        return out.at[:rows].set(jnp.where(chosen, decoded, out[:rows])), carry

    def _only(self, kept: Bool[Array, " rows"]) -> Self:
        emptied = {"lengths": 0, "skipped": 0, "initial_index": -1, "final_index": -1}
        columns: dict[str, Any] = {name: jnp.where(kept, getattr(self, name), none) for name, none in emptied.items()}
        return replace(self, **columns, decoding=None)

    def ends_only(self, but: Bool[Array, " rows"] | bool = False) -> Self:
        """The same batch with only each row's last token wanted, `but` for the rows that are marked."""
        if self.decode:
            return self
        narrow = replace(self, skipped=jnp.where(but, 0, jnp.maximum(self.lengths - 1, 0)))
        return replace(narrow, wanted=locate_tokens(len(self.tokens), *narrow.spans)[1] >= 0)

    def in_full(self) -> Self:
        """The same batch with every token wanted."""
        return replace(self, wanted=self.positions >= 0, skipped=jnp.zeros_like(self.skipped))

    def unpack(self, x: Shaped[Array, "tokens *rest"]) -> Shaped[Array, "lanes length *rest"]:
        return x.reshape(self.lanes, -1, *x.shape[1:])

    @property
    def verifies(self) -> bool:
        """Whether all but each row's first token are drafts, which may yet be rejected."""
        return self.decode and len(self.tokens) > len(self.starts)

    def by_row(self, x: Shaped[Array, "tokens *rest"]) -> Shaped[Array, "rows width *rest"]:
        return x.reshape(len(self.starts), -1, *x.shape[1:])

    @property
    def spans(self) -> tuple[PerRow, PerRow, PerRow]:
        """The starts, lengths and contexts of the tokens that are wanted."""
        return self.starts + self.skipped, self.lengths - self.skipped, self.context + self.skipped

    def last_of(self, hidden: Hidden) -> Float32[Array, "rows hidden"]:
        """That of each row's last token."""
        return hidden[jnp.clip(self.starts + self.lengths - 1, 0, len(self.tokens) - 1)]

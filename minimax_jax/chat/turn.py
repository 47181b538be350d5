"""What must be known to read a reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from minimax_jax.chat.formats.base import ReplyFormat
from minimax_jax.structured.schema import Schema, Tool, argument_schemas


@dataclass(frozen=True)
class Turn:
    format: ReplyFormat
    thinking: bool | None = None
    """Whether the prompt has opened the reasoning or closed it. None leaves that to the model."""
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """With none, whatever looks like a call is content."""

    @classmethod
    def after(cls, prompt: str, format: ReplyFormat, tools: Sequence[Tool] | None) -> Self:
        """Only the prompt's very end counts, since its text may name the tags too."""
        ends = (
            opened for tag, opened in zip(format.think, (True, False), strict=False) if prompt.rstrip().endswith(tag)
        )
        return cls(format, next(ends, None), argument_schemas(tools or ()) if format.calls else {})

    @property
    def openings(self) -> list[str]:
        """The ways in which a block of calls begins."""
        return self.format.with_padding(self.format.calls[0]) if self.tools else []

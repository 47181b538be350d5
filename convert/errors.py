"""The error that this package raises for bad input."""

from collections.abc import Iterable


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message gives the cause and the remedy."""


def first_few(names: Iterable[str], limit: int = 3) -> str:
    """Lists names briefly, since a wrong config can put 90,000 tensors in one message."""
    names = list(names)
    listed = ", ".join(names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit:,} more"

"""How an op's `tiles.py` says which of its sizes a sweep may try other values for, and rewrite."""

import dataclasses
from typing import Any


def tunable(value: int, *, among: tuple[int, ...], timed_by: str) -> Any:
    """A field that is `value` now and is correct at each of `among`.

    `timed_by` is how the names of the benchmark cases that depend on it begin.
    """
    if value not in among:
        raise ValueError(f"the tile size {value} is not among {among}")
    return dataclasses.field(default=value, metadata={"among": among, "timed_by": timed_by})

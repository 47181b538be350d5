"""What a compiled program does on a GPU, read from the list of thunks that XLA dumps.

A thunk is one thing that the runtime does. A `kCommandBuffer` is a CUDA graph of the thunks indented below it.
"""

import re
from collections import Counter
from dataclasses import dataclass, fields

_THUNK = re.compile(r"^( *)\d+: k(\w+)(.*)$", re.MULTILINE)
_NCCL = re.compile(
    r"(AllReduce|AllGather|(Ragged)?AllToAll|ReduceScatter|Collective(Permute|Broadcast)|Send|Recv)(Start)?"
)
# These only hold other thunks or order them.
_STRUCTURE = {"AsyncStart", "AsyncDone", "Sequential", "WaitForStreams", "Group", "DynamicSlice", "DynamicSliceFusion"}


@dataclass(frozen=True)
class ThunkCounts:
    launches: int = 0
    """Kernels, copies and collectives, within a graph or not. A loop's body counts once."""
    nccl_calls: int = 0
    cuda_graphs: int = 0
    host_waits: int = 0
    """Branches and loops outside a graph, for each of which the host has to read a value from the device."""

    def __add__(self, other: "ThunkCounts") -> "ThunkCounts":
        return ThunkCounts(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))


def count_thunks(listing: str) -> ThunkCounts:
    counts: Counter[str] = Counter()
    graph = None  # The indentation of the graph that is being read.
    for indent, kind, _ in _THUNK.findall(listing):
        graph = graph if graph is not None and len(indent) > graph else None
        if kind == "CommandBuffer":
            counts["cuda_graphs"] += 1
            graph = len(indent)
        elif kind in ("While", "Conditional"):
            counts["host_waits"] += graph is None
        elif kind not in _STRUCTURE:
            counts["launches"] += 1
            counts["nccl_calls"] += bool(_NCCL.fullmatch(kind))
    if not counts["launches"]:
        raise ValueError(f"this is no list of thunks that launch anything: {listing[:200]!r}")
    return ThunkCounts(**counts)

"""The cases, in a module for each op. Each module has three lists.

tiny       small enough for the interpreter, and together they launch every kernel in every format
released   the released models' sizes on one GPU, for which the published times are
shards     a GPU's share of those among eight, as deployments run them
"""

import importlib
from typing import Literal

from benchmarks.gpu_check.case import Case

OPS = ("lightning", "attention", "sparse", "matmul", "rope", "router")
Sizes = Literal["tiny", "released", "shards"]


def cases(op: str, sizes: Sizes) -> list[Case]:
    return getattr(importlib.import_module(f"{__name__}.{op}"), sizes)()

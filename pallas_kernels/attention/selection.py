"""Which implementation of each attention op runs."""

from types import ModuleType
from typing import Literal

from jaxtyping import Array

from pallas_kernels.attention import xla
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.dispatch import Choice, Kernels


def select_kernels(phase: Literal["prefill", "decode"], kernels: Kernels, q: Array, cache: KVPages) -> Choice:
    return "xla"


def implementation(choice: Choice) -> ModuleType:
    """The module that holds `paged_prefill` and `paged_decode`."""
    return xla

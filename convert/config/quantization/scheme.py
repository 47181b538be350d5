"""What a `quantization_config` says, whichever program wrote it."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import regex

from convert.config.json_object import JsonObject, is_whole
from convert.errors import CheckpointError

WHOLE = 0
"""As a side of a block: all of a matrix's rows, or all of its columns."""
MX_BLOCK, NVFP4_BLOCK = (1, 32), (1, 16)

PATTERN = "re:"
EVERY = PATTERN + ".*"
_MATCH_SECONDS = 1


@dataclass(frozen=True)
class Scheme:
    """One way in which weights are stored."""

    format: str
    """A key of `convert.tensors.formats.FORMATS`."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    symmetric: bool = True
    """Whether integer codes have 8 as their zero point."""
    act_order: bool = False
    """Whether a group's columns are scattered, so that a tensor names each column's group."""
    zero_offset: int = 0
    """What must be added to the stored zero points."""

    def block_in(self, shape: Sequence[int]) -> tuple[int, int]:
        return self.block[0] or shape[-2], self.block[1] or shape[-1]

    def blocks_in(self, shape: Sequence[int]) -> tuple[int, int]:
        """How many there are each way, counting any that the matrix's edge cuts short."""
        rows, columns = self.block_in(shape)
        return -(-shape[-2] // rows), -(-shape[-1] // columns)


Targets = dict[str, Scheme | None]
"""The scheme, or None for no quantization, by a module's name or by `PATTERN` and an expression for its start."""


@dataclass(frozen=True)
class Quantization:
    method: str
    schemes: tuple[Scheme, ...]
    targets: Mapping[str, Scheme | None] = field(compare=False, repr=False)
    """These are often wrong, so they count only where there are no tensors to tell each weight's scheme."""

    @classmethod
    def of(cls, method: str, targets: Targets, *others: Scheme, skipped: Sequence[str] = ()) -> Self:
        schemes = dict.fromkeys(filter(None, (*targets.values(), *others)))
        ordered: Targets = dict.fromkeys(skipped)
        ordered |= {target: targets[target] for target in sorted(targets, key=EVERY.__eq__) if target not in ordered}
        return cls(method, tuple(schemes), ordered)

    def assign(self, modules: Mapping[str, Sequence[str]]) -> dict[str, Scheme | None]:
        """The scheme of each module, given the ways to spell its name. A name comes before any pattern."""

        def find(spellings: Sequence[str]) -> Scheme | None:
            outwards = (name.rsplit(".", up)[0] for name in spellings for up in range(name.count(".")))
            if named := next(filter(self.targets.__contains__, outwards), None):
                return self.targets[named]
            for pattern, scheme in patterns:
                if any(pattern.match(name, timeout=_MATCH_SECONDS) for name in spellings):
                    return scheme
            return None

        try:
            expressions = {key.removeprefix(PATTERN): self.targets[key] for key in self.targets if key[:3] == PATTERN}
            patterns = [(regex.compile(expression), scheme) for expression, scheme in expressions.items()]
            return {module: find(spellings) for module, spellings in modules.items()}
        except (regex.error, TimeoutError) as error:
            raise CheckpointError(
                f"A pattern of module names in quantization_config cannot be used ({error}). Correct it."
            ) from error


def wildcard(name: str) -> str:
    """The target for a name that may have a shell's wildcards."""
    return PATTERN + fnmatch.translate(name) if "*" in name else name


def anywhere(name: str) -> str:
    """The target for every module that has these parts in its name."""
    return rf"{PATTERN}(.*\.)?{re.escape(name.strip('.'))}(\.|$)"


def group_block(settings: JsonObject, default: int | None = None) -> tuple[int, int]:
    """The block of grouped integers. A `group_size` of -1 means a whole row."""
    if (size := settings.get("group_size", default)) == -1:
        return 1, WHOLE
    if not is_whole(size, 1) or size % 8:
        raise settings.invalid("group_size", "must be -1 or a multiple of 8")
    return 1, int(size)


def read_block(settings: JsonObject, key: str) -> tuple[int, int]:
    match settings.get(key):
        case [rows, columns] if is_whole(rows, 1) and is_whole(columns, 1):
            return int(rows), int(columns)
    raise settings.invalid(key, "must be two positive whole numbers")

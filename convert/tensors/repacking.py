"""A checkpoint's tensors as the model holds them: quantized ones in the forms of `forms.py`, and others as stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convert.config.model import ModelConfig
from convert.io.workers import workers
from convert.tensors.formats import FORMATS
from convert.tensors.formats.base import Repacked
from convert.tensors.specs import BFLOAT16, Index, TensorSpec
from convert.tensors.weights import Weights, read_rows


class Repacking:
    """Which tensors there are in memory and where each comes from, from the stored shapes and dtypes alone."""

    def __init__(self, config: ModelConfig, stored: Mapping[str, TensorSpec]) -> None:
        self.tensors, self.sources = dict(stored), dict[str, str | Repacked]()
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of each quantized module's matrix."""
        modules: dict[str, dict[str, TensorSpec]] = {}
        for name, spec in stored.items():
            module, _, part = name.rpartition(".")
            modules.setdefault(module, {})[part] = spec
        for module, specs in modules.items():
            self._add(config, module, specs)

    def dequantized(self) -> dict[str, TensorSpec]:
        """The tensors, with bfloat16 matrices in place of the quantized ones."""
        plain = {name: spec for name, spec in self.tensors.items() if name not in self.sources}
        return plain | {f"{module}.weight": TensorSpec(shape, BFLOAT16) for module, shape in self.shapes.items()}

    def _add(self, config: ModelConfig, module: str, specs: Mapping[str, TensorSpec]) -> None:
        found = []
        for scheme in config.quantization.schemes if config.quantization else ():
            if (format := FORMATS[scheme.format]).values in specs and len(specs[format.values].shape) > 1:
                *experts, height, width = specs[format.values].shape
                parts = format.parts(scheme, shape := format.shape((height, width)))
                parts = {name: part for name, part in parts.items() if name in specs or not part.optional}
                if all(name in specs and part.stacked(*experts).fits(specs[name]) for name, part in parts.items()):
                    found.append((parts, format.in_memory(scheme, shape, specs), experts, shape))
        if not found:
            return
        parts, sources, experts, shape = max(found, key=lambda each: len(each[0]))
        self.shapes[module] = (*experts, *shape)
        for name in parts:
            del self.tensors[f"{module}.{name}"]
        for name, source in sources.items():
            self.sources[f"{module}.{name}"] = source
            self.tensors[f"{module}.{name}"] = (
                specs[source]
                if isinstance(source, str)
                else TensorSpec((*experts, *source.spec.shape), source.spec.dtype)
            )


class RepackedWeights:
    """Each box is repacked as it is read, one matrix at a time."""

    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self.repacking, self._source = Repacking(config, source.tensors), source
        self.tensors, self.set_aside = self.repacking.tensors, source.set_aside

    def read(self, name: str, index: Index) -> np.ndarray:
        if (source := self.repacking.sources.get(name)) is None:
            return self._source.read(name, index)
        module = name.rpartition(".")[0]
        if isinstance(source, str):
            return self._source.read(f"{module}.{source}", index)
        out = np.empty([axis.stop - axis.start for axis in index], source.spec.dtype)
        if len(index) == len(source.spec.shape):
            out[...] = source.read(_Matrix(self._source, module, ()), index)
            return out

        def fill(place: int, expert: int) -> None:
            out[place] = source.read(_Matrix(self._source, module, (slice(expert, expert + 1),)), index[1:])

        with workers() as pool:
            list(pool.map(fill, range(len(out)), range(index[0].start, index[0].stop)))
        return out


@dataclass
class _Matrix:
    weights: Weights
    module: str
    expert: Index

    def __call__(self, name: str, *index: slice) -> np.ndarray:
        values = read_rows(self.weights, f"{self.module}.{name}", (*self.expert, *index))
        return values[0] if self.expert else values

"""An open checkpoint, whichever format it is in."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import jax

from convert.adapters import AdaptedWeights
from convert.config import ModelConfig
from convert.dialects import parse_config
from convert.errors import CheckpointError
from convert.generation import GenerationSettings, read_generation_settings
from convert.hub import locate
from convert.huggingface import HuggingFaceWeights, read_raw_config
from convert.settings import Settings
from convert.shards import read_headers, read_weight_map
from convert.stored import MANIFEST_FILE, OrbaxWeights, is_orbax, read_manifest
from convert.tensors import Index, TensorSpec, check_names
from convert.weights import Weights, fingerprint

# One thread cannot keep a fast disk busy.
_READERS = 8


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose config and tensors agree. No weights are read until `read` asks for them."""

    config: ModelConfig
    generation: GenerationSettings
    folder: Path
    """Holds the tokenizer and the chat template, if there are any, under their Hugging Face names."""
    _weights: Weights = field(repr=False)

    @property
    def tensors(self) -> Mapping[str, TensorSpec]:
        return self._weights.tensors

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
        """Loads the named tensors in their stored dtypes. Each device is given only its own slice."""
        with ThreadPoolExecutor(_READERS) as pool:
            return {name: self._read(name, sharding, pool) for name, sharding in shardings.items()}

    def _read(self, name: str, sharding: jax.sharding.Sharding, pool: Executor) -> jax.Array:
        """Host memory holds one tensor at most, since devices that hold the same slice share one read."""
        shape = self.tensors[name].shape

        def bounds(index: Index | None) -> tuple[range, ...]:
            """Slices can be spelled in several ways, and cannot be hashed before Python 3.12."""
            assert index is not None
            return tuple(range(size)[axis] for size, axis in zip(shape, index, strict=True))

        boxes = {bounds(index) for index in sharding.addressable_devices_indices_map(shape).values()}
        reads = {
            box: pool.submit(self._weights.read, name, tuple(slice(axis.start, axis.stop) for axis in box))
            for box in boxes
        }
        return jax.make_array_from_callback(shape, sharding, lambda index: reads[bounds(index)].result())


def open_checkpoint(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    before_download: Callable[[ModelConfig], object] = lambda config: None,
) -> Checkpoint:
    """Opens an Orbax folder, a Hugging Face folder or a Hub id, checking every tensor's name, shape and dtype.

    For a Hub id, `revision` is a branch, a tag or a commit, and `before_download` is shown the config and may raise to
    refuse the model's weights.
    """
    folder = locate(source, lambda folder: before_download(check_before_download(folder)), revision)
    # The manifest comes first, since a newer format may have a config that this version would misjudge.
    manifest = read_manifest(folder) if is_orbax(folder) else None
    config = parse_config(read_raw_config(folder))
    weights: Weights
    if manifest is None:
        weights = HuggingFaceWeights(read_headers(folder), config)
    elif "base" in manifest:
        adapter, (base, place) = OrbaxWeights(folder, manifest, None), _open_base(folder, manifest.section("base"))
        weights = AdaptedWeights(base, adapter, config, place)
    else:
        weights = OrbaxWeights(folder, manifest, config)
    return Checkpoint(config, read_generation_settings(folder), folder, weights)


def _open_base(folder: Path, described: Settings) -> tuple[Weights, str]:
    """The model that an adapter was trained on, from the first place that has it, and that place."""
    places = described.get("places")
    if not isinstance(places, list) or not places or not all(isinstance(place, str) for place in places):
        raise described.invalid("places", "must be a list of paths or Hub ids")
    for place in places:
        place = str((folder / place).resolve()) if place.startswith((".", "/")) else place
        name, _, commit = (place, "", "") if os.path.isabs(place) else place.partition("@")
        try:
            if is_orbax(Path(place)) and "base" in read_manifest(Path(place)):
                raise CheckpointError(f"{place} is an adapter too.")
            base = open_checkpoint(name, revision=commit or None)._weights
            if fingerprint(base) == described.get("fingerprint"):
                return base, place
            cause = f"{place} has other weights than those it was trained on."
        except CheckpointError as error:
            cause = str(error)
    raise CheckpointError(
        f"{folder} is an adapter, and its base model cannot be used. {cause} Put the model back, or give its folder "
        f"or Hub id under base.places in the adapter's {MANIFEST_FILE}."
    )


def check_before_download(folder: Path) -> ModelConfig:
    """Checks all that the config and the index can tell."""
    config = parse_config(read_raw_config(folder))
    if weight_map := read_weight_map(folder):
        check_names(config, weight_map)
    return config

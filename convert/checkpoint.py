"""An open checkpoint, whichever format it is in."""

import logging
import os
import posixpath
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import jax

from convert.config.generation import GenerationConfig, read_generation_config
from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.errors import CheckpointError, first_few
from convert.hf.files import read_config
from convert.hf.hub import local_folder, locate_headers, refuse_revision
from convert.hf.shards import read_headers
from convert.hf.weights import HuggingFaceWeights, check_before_download
from convert.io.files import StrPath, is_bucket
from convert.lora.adapters import AdaptedWeights
from convert.lora.peft import PEFT_CONFIG, PeftAdapter, is_peft, read_peft_config
from convert.orbax.buckets import Bucket, BucketWeights
from convert.orbax.identity import tensor_checksums
from convert.orbax.reading import MANIFEST_FILE, OrbaxWeights, check_small_files, is_orbax, read_manifest
from convert.quantizing.weights import QuantizedWeights
from convert.tensors.repacking import RepackedWeights
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.vision import WithVision, with_checked_vision
from convert.tensors.weights import Lengthened, Weights, fingerprint

# One thread cannot keep a fast disk busy.
_READERS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose config and tensors agree. No weights are read until `read` asks for them."""

    config: ModelConfig
    generation: GenerationConfig
    folder: Path
    """Holds the tokenizer and the chat template, if there are any, under their Hugging Face names."""
    _weights: Weights = field(repr=False)
    download: Callable[[], None] = field(default=lambda: None, repr=False)
    """What `inspect_checkpoint` has left to do before the weights can be read."""

    @property
    def tensors(self) -> Mapping[str, TensorSpec]:
        return self._weights.tensors

    def quantized(self) -> Self:
        """The same model, whose weights become FP8 blocks as they are read."""
        weights = QuantizedWeights(self._weights, self.config, "fp8")
        return replace(self, config=weights.config, _weights=weights)

    def repacked(self) -> Self:
        """With its tensors as the model holds them."""
        return replace(self, _weights=WithVision(RepackedWeights(self._weights, self.config), self.config))

    def with_experts(self, counts: Mapping[str, int]) -> Self:
        """With these stacks lengthened to so many experts, by copies of their last."""
        return replace(self, _weights=Lengthened(self._weights, counts))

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
    source: StrPath,
    *,
    revision: str | None = None,
    before_download: Callable[[ModelConfig], object] = lambda config: None,
) -> Checkpoint:
    """Opens an Orbax folder or bucket, a Hugging Face folder or a Hub id, and checks every tensor's header.

    For a Hub id, `revision` is a branch, a tag or a commit, and `before_download` is shown the config and may raise to
    refuse the model's weights.
    """
    checkpoint = inspect_checkpoint(source, revision, before_download)
    checkpoint.download()
    return checkpoint


def inspect_checkpoint(
    source: StrPath, revision: str | None, before_download: Callable[[ModelConfig], object]
) -> Checkpoint:
    """As `open_checkpoint`, but only the headers of a Hub id's shards are fetched."""
    if is_bucket(source):
        refuse_revision(source, revision)
    bucket = Bucket(source) if is_bucket(source) else None
    if (folder := bucket.folder if bucket else local_folder(source, revision)) is None:
        headers = locate_headers(source, lambda folder: before_download(check_before_download(folder)), revision)
        config, folder = read_config(headers.folder), headers.folder
        released = HuggingFaceWeights(headers.tensors, config)
        config = with_checked_vision(config, released.set_aside)
        return Checkpoint(config, read_generation_config(folder), folder, released, headers.download)
    if is_peft(folder):
        return _open_peft(folder)
    # The manifest comes first, since a newer format may have a config that this version would misjudge.
    manifest = read_manifest(folder) if is_orbax(folder) else None
    if manifest is not None:
        check_small_files(folder, manifest)
    config = read_config(folder)
    stored = partial(BucketWeights, bucket) if bucket else partial(OrbaxWeights, folder)
    weights: Weights
    if manifest is None:
        weights = HuggingFaceWeights(read_headers(folder), config)
    elif "base" in manifest:
        base, place = _open_base(bucket.url if bucket else folder, manifest.section("base"))
        weights = AdaptedWeights(base, stored(manifest, None), config, place)
    else:
        weights = stored(manifest, config)
    return Checkpoint(with_checked_vision(config, weights.set_aside), read_generation_config(folder), folder, weights)


def _open_peft(folder: Path) -> Checkpoint:
    """peft records only its base's name, so any model of the right sizes is taken for that."""
    settings = read_peft_config(folder)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision", "") or None
    try:
        if is_peft(Path(name)):
            raise CheckpointError(f"{name} is an adapter too.")
        base = open_checkpoint(name, revision=None if os.path.isdir(name) else revision)
        if isinstance(base._weights, AdaptedWeights):
            raise CheckpointError(f"{name} is an adapter too.")
    except CheckpointError as error:
        raise CheckpointError(
            f"{folder} is an adapter, and its base model cannot be used. {error} Give that model's folder or Hub id "
            f"as base_model_name_or_path in {PEFT_CONFIG}."
        ) from error
    adapter = PeftAdapter(folder, settings, base.config)
    return replace(base, _weights=AdaptedWeights(base._weights, adapter, base.config, place_of(name, base.folder)))


def place_of(source: StrPath, folder: Path) -> str:
    """What opens a checkpoint from anywhere. A Hub id gains the commit that its `folder` is named after."""
    if is_bucket(source):
        return source
    path = Path(os.path.expanduser(source))
    return str(path.resolve()) if os.path.isdir(path) else f"{os.fspath(source)}@{folder.name}"


def open_place(place: str) -> Checkpoint:
    return open_checkpoint(split_place(place)[0], revision=split_place(place)[1])


def split_place(place: str) -> tuple[str, str | None]:
    """Into a source and a revision."""
    name, _, commit = (place, "", "") if os.path.isabs(place) or is_bucket(place) else place.partition("@")
    return name, commit or None


def _open_base(folder: StrPath, described: JsonObject) -> tuple[Weights, str]:
    """The model that an adapter was trained on, from the first place that has it, and that place."""
    places = described.get("places")
    if not isinstance(places, list) or not places or not all(isinstance(place, str) for place in places):
        raise described.invalid("places", "must be a list of paths or Hub ids")
    for place in places:
        place = _beside(folder, place) if place.startswith((".", "/")) else place
        try:
            found = Bucket(place).folder if is_bucket(place) else Path(place)
            if is_peft(found) or (is_orbax(found) and "base" in read_manifest(found)):
                raise CheckpointError(f"{place} is an adapter too.")
            base = open_place(place)._weights
            if not (difference := _difference(base, described, folder)):
                return base, place
            cause = f"{place} has other weights than those it was trained on: {difference}."
        except CheckpointError as error:
            cause = str(error)
    raise CheckpointError(
        f"{folder} is an adapter, and its base model cannot be used. {cause} Put the model back, or give its folder "
        f"or Hub id under base.places in the adapter's {MANIFEST_FILE}."
    )


def _beside(folder: StrPath, place: str) -> str:
    if is_bucket(folder) and not os.path.isabs(place):
        return folder[: len("s3://")] + posixpath.normpath(f"{folder[len('s3://') :]}/{place}")
    return str(Path(folder, place).resolve())


def _difference(base: Weights, described: JsonObject, adapter: StrPath) -> str | None:
    if "checksums" in described:
        recorded, found = described.section("checksums"), tensor_checksums(base)
        changed = sorted(name for name in {*recorded, *found} if recorded.get(name) != found.get(name))
        return f"see {first_few(changed)}" if changed else None
    if fingerprint(base) != described.get("fingerprint"):
        return "its fingerprint differs"
    logger.warning("%s records only a sample of its base's weights, so not every change to them would show.", adapter)
    return None

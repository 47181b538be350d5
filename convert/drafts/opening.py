"""From a folder or a Hub id to a draft that fits its target. No weight is fetched until it is asked for."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from convert.checkpoint import Checkpoint
from convert.config.generation import GenerationConfig
from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.drafts.base import DraftConfig
from convert.drafts.dspark import DSparkConfig
from convert.drafts.eagle3 import Eagle3Config
from convert.drafts.weights import DraftWeights, check_draft_tensors, expected_draft_tensors, repeat_kv_heads
from convert.errors import CheckpointError
from convert.hf.bundled import BUNDLED
from convert.hf.files import CONFIG_FILE, read_raw_config
from convert.hf.hub import local_folder, locate_headers, locate_settings, locate_subfolder
from convert.hf.shards import ShardTensor
from convert.io.files import StrPath, is_bucket, read_json
from convert.orbax.buckets import Bucket
from convert.orbax.reading import check_bundled_files
from convert.tensors.specs import TensorSpec

METHODS: dict[str, type[DraftConfig]] = {"eagle3": Eagle3Config, "dspark": DSparkConfig}


@dataclass(frozen=True)
class Draft:
    config: DraftConfig
    tensors: dict[str, TensorSpec]
    stored: Mapping[str, ShardTensor] = field(default_factory=dict, repr=False)
    """Empty if the draft is known by its config alone."""
    download: Callable[[], None] | None = field(default=None, repr=False)

    def described(self) -> "Draft":
        return Draft(self.config, self.tensors)

    def splits_over(self, devices: int) -> bool:
        model = self.config.model
        heights = [scheme.block[0] for scheme in model.quantization.schemes] if model.quantization else []
        repeats = devices % model.num_kv_heads == 0 and all(model.head_dim % height == 0 for height in heights)
        return model.num_heads % devices == 0 and (model.num_kv_heads % devices == 0 or repeats)

    def split(self, devices: int) -> Checkpoint:
        """With at least as many KV heads as devices."""
        model = self.config.model
        times = max(devices // model.num_kv_heads, 1)
        if not self.splits_over(devices):
            raise CheckpointError(
                f"The draft's {model.num_heads} attention heads and {model.num_kv_heads} KV heads do not split over "
                f"{devices} devices. Choose another tensor_parallel_size."
            )
        weights = DraftWeights(self.config, self.stored, repeat_kv_heads(self.tensors, times))
        return Checkpoint(replace(model, num_kv_heads=model.num_kv_heads * times), GenerationConfig(), Path(), weights)


def inspect_draft(
    method: str, source: StrPath, revision: str | None, target: ModelConfig, *, needs_weights: bool = True
) -> Draft:
    """`source` may also be a model that has the draft in a folder of its own, as M3.1 has."""

    def parse(folder: Path) -> DraftConfig:
        return _parse(method, read_raw_config(folder), target)

    source = Bucket(source).with_bundled() if is_bucket(source) else source
    if not needs_weights and os.path.isfile(path := Path(os.path.expanduser(source))):
        return _from_config(_parse(method, read_json(path), target))
    folder = locate_settings(source, revision)
    bundled = locate_subfolder(source, folder, BUNDLED) if method == BUNDLED else None
    config, local = parse(bundled.folder if bundled else folder), local_folder(source, revision)
    if not (needs_weights or bundled or not local or any(folder.glob("*.safetensors"))):
        return _from_config(config)
    headers = bundled or locate_headers(source, parse, revision)
    stored = check_draft_tensors(config, headers.tensors)

    def download() -> None:
        headers.download()
        check_bundled_files(folder)

    return Draft(config, {name: tensor.spec for name, tensor in stored.items()}, stored, download)


def _from_config(config: DraftConfig) -> Draft:
    return Draft(config, expected_draft_tensors(config))


def _parse(method: str, raw: Mapping[str, object], target: ModelConfig) -> DraftConfig:
    settings, kind = JsonObject(raw, f"The draft's {CONFIG_FILE}"), METHODS[method]
    if settings.get("architectures") not in [[name] for name in kind.architectures]:
        inside = f", or a model that has one in a folder {BUNDLED}/" * (method == BUNDLED)
        raise CheckpointError(
            f"{settings.describe('architectures')}, so it is no {method} draft. Give speculative_config a `model` that "
            f"is a {kind.architectures[0]}{inside}."
        )
    config = kind.parse(settings, target)
    if not 0 <= min(config.aux_layers) <= max(config.aux_layers) <= target.num_layers:
        raise CheckpointError(
            f"The draft reads the hidden states after {', '.join(map(str, config.aux_layers))} layers, but the target "
            f"has {target.num_layers}. Use a draft made for this model."
        )
    return config

"""peft's adapters, in and out. Their names are those of transformers' modules, in which gate and up are one matrix."""

import functools
import math
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import safetensors.numpy
from jaxtyping import Float32

from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.errors import CheckpointError, first_few
from convert.hf.shards import ShardTensor, read_header
from convert.io.files import encode_json, read_json
from convert.lora.adapters import LORA_A, LORA_B, NewAdapter, adapter_tensors
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.weights import Weights, read_rows

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Pair = tuple[Float32[np.ndarray, "*experts rank in"], Float32[np.ndarray, "*experts out rank"]]

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>(?:model\.|language_model\.)*(?P<inner>layers\..*))\.lora_A\.weight"
)
_JOINED = {
    "w1": "gate_up_proj",
    "w3": "gate_up_proj",
    "w2": "down_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
_MUST_BE_OFF = ["use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "modules_to_save"]
_MUST_BE_OFF += ["layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"]


def is_peft(folder: Path) -> bool:
    return (folder / PEFT_CONFIG).exists() and not (folder / "config.json").exists()


def read_peft_config(folder: Path) -> JsonObject:
    settings = JsonObject(read_json(folder / PEFT_CONFIG), PEFT_CONFIG)
    settings.only("peft_type", "LORA")
    settings.only("bias", "none")
    # The others train against a changed copy of the base.
    settings.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    if key := next((key for key in _MUST_BE_OFF if settings.get(key, False)), None):
        raise settings.invalid(key, "must be off. Otherwise merge the adapter into its base with peft")
    if not isinstance(base := settings.get("base_model_name_or_path"), str) or not base:
        raise settings.invalid("base_model_name_or_path", "must be the base model's folder or Hub id")
    return settings


def _theirs(module: str) -> str:
    """The module, or for experts the parameter, that holds this matrix in transformers."""
    parent, _, name = module.replace("block_sparse_moe", "mlp").rpartition(".")
    return f"{parent}.{_JOINED.get(name, name)}"


def _modules(config: ModelConfig) -> dict[str, list[str]]:
    """Each of theirs, with ours that it joins: gate first."""
    joined: dict[str, list[str]] = {}
    for name in filter(lambda name: name.endswith(LORA_A), adapter_tensors(config, 1)):
        joined.setdefault(_theirs(module := name.removesuffix(f".{LORA_A}")), []).append(module)
    return joined


class _Stored(NamedTuple):
    a: ShardTensor
    b: ShardTensor
    scale: float
    experts: int = 0
    """The number that are folded into the rank."""
    transposed: bool = False

    def read(self) -> Pair:
        a, b = self.a.read().astype(np.float32), self.scale * self.b.read().astype(np.float32)
        if self.experts:
            a, b = a.reshape(self.experts, -1, a.shape[1]), b.reshape(len(b), -1, self.experts).transpose(2, 0, 1)
        return (b.mT, a.mT) if self.transposed else (a, b)

    @property
    def rank(self) -> int:
        return self.a.spec.shape[0] // (self.experts or 1)


class PeftAdapter:
    """With every matrix at the largest rank. What peft's leaves out is as in a new adapter, and changes nothing."""

    def __init__(self, folder: Path, settings: JsonObject, config: ModelConfig) -> None:
        if not (folder / PEFT_WEIGHTS).exists():
            raise CheckpointError(f"{folder} has no {PEFT_WEIGHTS}. Save the adapter as safetensors.")
        self._settings, self._config, self._joined = settings, config, _modules(config)
        self._sources: dict[str, list[tuple[_Stored, Any, slice]]] = {}
        """For each of our modules: a pair, the experts that it is for, and the rows of its B."""
        stored = read_header(folder / PEFT_WEIGHTS)
        for match in [match for name in stored if (match := _KEY.fullmatch(name))]:
            a, b = match[0], match[0].replace("lora_A", "lora_B")
            if b in stored and self._add(match["module"], match["inner"], stored[a], stored[b]):
                del stored[a], stored[b]
        # A list of names such as q_proj also matches M3's indexer and its tower, where training on text leaves zeros.
        for name in [name for name in stored if "lora_B" in name and not stored[name].read().any()]:
            del stored[name]
            stored.pop(name.replace("lora_B", "lora_A"), None)
        if stored or not self._sources:
            raise CheckpointError(
                f"{folder / PEFT_WEIGHTS} has {first_few(stored) or 'nothing'}, and only projections, MLPs and experts "
                "of this model's sizes can be adapted. Check its base, or merge it into that with peft."
            )
        rank = max(each.rank for sources in self._sources.values() for each, *_ in sources)
        self._blank, self._reading = NewAdapter(config, rank, seed=0), threading.Lock()
        self.tensors, self.set_aside = self._blank.tensors, dict[str, TensorSpec]()
        self._whole = functools.lru_cache(maxsize=1)(self._assemble)

    def read(self, name: str, index: Index) -> np.ndarray:
        with self._reading:
            return self._whole(name)[index].copy()

    def _assemble(self, name: str) -> np.ndarray:
        whole = read_rows(self._blank, name, ())
        for stored, experts, rows in self._sources.get(name.rpartition(".")[0], ()):
            a, b = stored.read()
            if name.endswith(LORA_A):
                whole[experts][..., : stored.rank, :] = a
            else:
                whole[experts][..., : stored.rank] = b[..., rows, :]
        return whole

    def _add(self, module: str, inner: str, a: ShardTensor, b: ShardTensor) -> bool:
        """Whether the pair is for a matrix of this model."""
        count, expert = 0, re.search(r"\.experts\.(\d+)(?=\.)", inner)
        inner = inner.replace(expert[0], ".experts") if expert else inner
        if inner.endswith((".experts", ".experts.base_layer")):
            # Two parameters of one module are wrapped one inside the other.
            targets = str(self._settings.get("target_parameters", []))
            is_first = inner.endswith("base_layer") or "down_proj" not in targets
            inner, module = (
                f"{each.removesuffix('.base_layer')}.{'gate_up' if is_first else 'down'}_proj"
                for each in (inner, module)
            )
            count = self._config.num_experts
        joined = self._joined.get(_theirs(inner), [])
        if inner.rpartition(".")[2] in _JOINED:  # It is one of the parts.
            joined = [each for each in joined if each.rpartition(".")[2] == inner.rpartition(".")[2]]
        if not joined or len(a.spec.shape) != 2 or (".experts." in inner) != bool(count or expert):
            return False
        one, rank = adapter_tensors(self._config, 1), a.spec.shape[0] // (count or 1)
        rows, columns = one[f"{joined[0]}.{LORA_B}"].shape[-2], one[f"{joined[0]}.{LORA_A}"].shape[-1]
        transposed = bool(count) and self._version < (0, 19, 1)
        outputs, inputs = (len(joined) * rows, columns)[:: -1 if transposed else 1]
        fits = (a.spec.shape, b.spec.shape) == ((rank * (count or 1), inputs), (outputs, rank * (count or 1)))
        if not (rank and fits) or (expert and int(expert[1]) >= self._config.num_experts):
            return False
        stored = _Stored(
            a,
            b,
            self._alpha(module) / (math.sqrt(rank) if self._settings.flag("use_rslora", False) else rank),
            count,
            transposed,
        )
        for place, ours in enumerate(joined):
            part = stored, int(expert[1]) if expert else ..., slice(place * rows, (place + 1) * rows)
            self._sources.setdefault(ours, []).append(part)
        return True

    @property
    def _version(self) -> tuple[int, ...]:
        """Before 0.19.1, peft took an expert's rows for its inputs."""
        return tuple(map(int, re.findall(r"\d+", str(self._settings.get("peft_version", "")))[:3]))

    def _alpha(self, module: str) -> float:
        patterns = self._settings.section("alpha_pattern")
        try:
            key = next((key for key in patterns if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=1)), None)
        except (regex.error, TimeoutError):
            raise self._settings.invalid("alpha_pattern", "must have simple regular expressions as its keys") from None
        return self._settings.positive("lora_alpha", 8) if key is None else patterns.positive(key)


def peft_files(adapter: Weights, config: ModelConfig, base: str, revision: str | None) -> dict[str, bytes]:
    """A gate's pair and an up's become one of twice the rank. The others are padded to that."""
    tensors, modules, parameters, rank = dict[str, np.ndarray](), set(), set(), 0
    prefix = "base_model.model.model." + ("language_model." if config.name_prefix else "")
    for name, ours in _modules(config).items():
        pairs = [[read_rows(adapter, f"{module}.{factor}", ()) for factor in (LORA_A, LORA_B)] for module in ours]
        (*experts, own, columns), rows = pairs[0][0].shape, pairs[0][1].shape[-2]
        a = np.zeros((*experts, rank := 2 * own, columns), np.float32)
        b = np.zeros((*experts, len(pairs) * rows, rank), np.float32)
        for place, pair in enumerate(pairs):
            ranks = slice(place * own, (place + 1) * own)
            a[..., ranks, :], b[..., place * rows : (place + 1) * rows, ranks] = pair
        if experts:
            parameters.add(name.split(".", 2)[2])
            name = name.rpartition(".")[0] + ".base_layer" * (len(pairs) - 1)
            a, b = a.reshape(-1, columns), b.transpose(1, 2, 0).reshape(len(b[0]), -1)
        else:
            modules.add(name.split(".", 2)[2])
        tensors |= {f"{prefix}{name}.lora_A.weight": a, f"{prefix}{name}.lora_B.weight": np.ascontiguousarray(b)}
    settings = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,
        # A list of names would match the vision tower's projections too.
        "target_modules": rf"(?!.*vision).*layers\.\d+\.({'|'.join(map(re.escape, sorted(modules)))})",
        "target_parameters": sorted(parameters, reverse=True),
    }
    return {PEFT_CONFIG: encode_json(settings), PEFT_WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"})}

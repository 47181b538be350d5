"""A small checkpoint padded to the released head shape, so that the Hopper kernels take it. Its function is unchanged.

Hidden size   gains zeros. A norm's mean square shrinks by `old / new`, so its weight and epsilon shrink to match.
Softmax       heads gain zeros. Each rotated pair moves to the channels that have its frequency in the wider RoPE, and
              the queries grow to undo the wider head's softmax scale.
Lightning     queries and keys gain zeros. Values are repeated instead, because the norm after them has a fixed epsilon
              and so must see the same mean square. The output projection takes the mean of the copies.
Experts       gain intermediate channels whose weights are zero.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from convert.config.dialects import parse_config
from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.hf.files import CONFIG_FILE, read_companions, read_raw_config
from convert.hf.shards import read_headers
from convert.hf.writing import by_layer, write_shards
from convert.io.files import StrPath, write_json
from convert.io.staging import resolve_destination, staged
from convert.tensors.table import check_tensors

HEAD_DIM, ROTARY_DIM = 128, 64
_MULTIPLE = 128  # of the hidden size and of an expert's width: one FP8 block
_ZERO = -1

Sources = Int[np.ndarray, " padded"]
"""For each entry along a padded axis, the original entry that it holds, or `_ZERO`."""


class _Padding(NamedTuple):
    axes: tuple[Sources, ...]
    scale: float = 1.0

    def apply(self, values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*padded"]:
        """A rescaled tensor becomes float32, since 16 bits would round it a second time."""
        if self.scale != 1:
            values = values.astype(np.float32) * np.float32(self.scale)
        for axis, sources in enumerate(self.axes):
            zero = np.zeros_like(values.take([0], axis))
            values = np.concatenate([values, zero], axis).take(sources, axis)
        return values


def pad_checkpoint(source: StrPath, destination: StrPath) -> Path:
    """Writes a Hugging Face folder again with heads 128 wide, of which RoPE turns the first 64 channels."""
    source, destination = Path(source), resolve_destination(destination)
    raw, tensors = read_raw_config(source), read_headers(source)
    config = parse_config(raw)
    _check(config)
    check_tensors(config, {name: tensor.spec for name, tensor in tensors.items()})
    hidden = _round_up(config.hidden_size)
    raw |= {
        "hidden_size": hidden,
        "intermediate_size": _round_up(config.expert_width),
        "head_dim": HEAD_DIM,
        "rotary_dim": ROTARY_DIM,
        "rms_norm_eps": config.norm_eps * config.hidden_size / hidden,
    }
    parse_config(raw)
    paddings, layers = _paddings(config), by_layer(tensors).values()

    def pad(name: str) -> np.ndarray:
        module = "model.norm" if name == "model.norm.weight" else name.removesuffix(".weight").rpartition(".")[2]
        return paddings[module].apply(tensors[name].read())

    with staged(destination) as folder:
        folder.mkdir()
        write_json(folder / CONFIG_FILE, raw)
        for name, contents in read_companions(source).items():
            (folder / name).write_bytes(contents)
        write_shards(folder, ({name: pad(name) for name in layer} for layer in layers), len(layers))
    return destination


def _check(config: ModelConfig) -> None:
    if config.qk_norm != "none" or config.quantization:
        raise CheckpointError("Only a model with no QK norm and no quantized weights can be padded.")
    if HEAD_DIM % config.head_dim or ROTARY_DIM % config.rotary_dim or config.head_dim - config.rotary_dim > ROTARY_DIM:
        raise CheckpointError(
            f"Heads {config.head_dim} wide with RoPE on {config.rotary_dim} channels cannot be padded exactly to "
            f"{HEAD_DIM} and {ROTARY_DIM}."
        )


def _paddings(config: ModelConfig) -> Mapping[str, _Padding]:
    """By the name of the module that owns the tensor."""
    dim, heads, kv_heads = config.head_dim, config.num_heads, config.num_kv_heads
    hidden, width = (_then_zeros(size, _round_up(size)) for size in (config.hidden_size, config.expert_width))
    vocab, experts = np.arange(config.vocab_size), np.arange(config.num_experts)
    plain, repeated, rotated = _then_zeros(dim, HEAD_DIM), np.arange(HEAD_DIM) % dim, _rotated(config)
    norm = _Padding((hidden,), math.sqrt(config.hidden_size / len(hidden)))

    def each(count: int, *parts: Sources) -> Sources:
        """For `count` heads, each of which is these parts side by side."""
        channels = np.tile(parts, (count, 1))
        return np.where(channels == _ZERO, _ZERO, channels + dim * np.arange(len(channels))[:, None]).ravel()

    return {
        **dict.fromkeys(["embed_tokens", "lm_head"], _Padding((vocab, hidden))),
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm", "model.norm"], norm),
        "q_proj": _Padding((each(heads, rotated), hidden), math.sqrt(HEAD_DIM / dim)),
        "k_proj": _Padding((each(kv_heads, rotated), hidden)),
        "v_proj": _Padding((each(kv_heads, plain), hidden)),
        "o_proj": _Padding((hidden, each(heads, plain))),
        "qkv_proj": _Padding((each(heads, plain, plain, repeated), hidden)),
        "output_gate": _Padding((each(heads, repeated), hidden)),
        "norm": _Padding((each(heads, repeated),)),
        "out_proj": _Padding((hidden, each(heads, repeated)), dim / HEAD_DIM),
        "gate": _Padding((experts, hidden)),
        "e_score_correction_bias": _Padding((experts,)),
        **dict.fromkeys(["w1", "w3"], _Padding((width, hidden))),
        "w2": _Padding((hidden, width)),
    }


def _rotated(config: ModelConfig) -> Sources:
    """Pair i turns at `theta ** (-2 * i / rotary_dim)`, so a RoPE n times as wide has that frequency at pair n * i."""
    sources, still = np.full(HEAD_DIM, _ZERO), np.arange(config.rotary_dim, config.head_dim)
    sources[: ROTARY_DIM : ROTARY_DIM // config.rotary_dim] = np.arange(config.rotary_dim)
    sources[ROTARY_DIM : ROTARY_DIM + len(still)] = still
    return sources


def _then_zeros(size: int, padded: int) -> Sources:
    return np.pad(np.arange(size), (0, padded - size), constant_values=_ZERO)


def _round_up(size: int) -> int:
    return size + -size % _MULTIPLE

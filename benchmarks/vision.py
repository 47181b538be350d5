"""Time the released vision tower, with random weights, beside transformers' on this CPU. It needs torch."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import torch
import transformers

from benchmarks.gpu_check.configs import M3
from convert.config.dialects import parse_config
from minimax_jax.config.engine import LoadOptions
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.prepare import PreparedModel
from minimax_jax.model.weights import named_weights
from minimax_jax.multimodal.segments import Segment

TOWER = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16}
SIZES = ((448, 448), (672, 672))
ROUNDS = 3

Encode = Callable[[], np.ndarray]


def towers(layers: int, dtype: str) -> tuple[Callable[[Segment], Encode], ...]:
    """Ours and theirs, with the same weights. The text model is a small one, but for its hidden size."""
    raw = M3 | {"text_config": M3["text_config"] | {"hidden_size": 6144}, "projector_hidden_size": 6144}
    raw["vision_config"] = TOWER | {"num_hidden_layers": layers}
    options = LoadOptions(dtype=dtype, tensor_parallel_size=1)
    vision = PreparedModel(RandomWeights.of(parse_config(raw)), options).load().vision
    config = transformers.MiniMaxM3VLConfig(**raw)
    modeling = transformers.models.minimax_m3_vl.modeling_minimax_m3_vl
    config.vision_config._attn_implementation = "sdpa"
    tower, projector = (
        modeling.MiniMaxM3VLVisionModel(config.vision_config),
        modeling.MiniMaxM3VLMultiModalProjector(config),
    )
    renamed = {"vision_tower.vision_model.": "0.", "encoder.": "", "patch_embedding": "proj"}
    renamed |= {"multi_modal_projector.": "1.", "patch_merge_mlp.": "1.merge_"}
    state = {
        functools.reduce(lambda name, old: name.replace(old, renamed[old]), renamed, name): torch.tensor(
            np.float32(each[...])
        )
        for name, each in named_weights(vision).items()
    }
    torch.nn.Sequential(tower, projector).to(getattr(torch, dtype)).eval().load_state_dict(state)

    def ours(segment: Segment) -> Encode:
        return lambda: np.float32(vision(*segment.patches()))[: segment.tokens]

    def theirs(segment: Segment) -> Encode:
        image = transformers.utils.constants
        mean, deviation = (np.repeat(each, 392) for each in (image.OPENAI_CLIP_MEAN, image.OPENAI_CLIP_STD))
        pixels = torch.tensor((segment.patches()[0][: 4 * segment.tokens] / 255 - mean) / deviation).to(tower.dtype)
        grid = torch.tensor([[1, *(side // 14 for side in segment.frames.shape[1:3])]])
        return torch.no_grad()(lambda: projector(tower(pixels, grid).last_hidden_state[0]).float().numpy())

    return ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vision", description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    both = towers(arguments.layers, arguments.dtype)
    print(f"jax {jax.__version__}, torch {torch.__version__}, {arguments.dtype}")
    print("| Image | Patches | Ours, s | transformers, s | Difference |\n|---|--:|--:|--:|--:|")
    for width, height in SIZES:
        segment = Segment(np.random.default_rng(0).integers(0, 256, (1, height, width, 3), np.uint8))
        calls, seconds = [each(segment) for each in both], ([], [])
        ours, theirs = (call() for call in calls)
        for _ in range(ROUNDS):
            for call, taken in zip(calls, seconds, strict=True):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
        times = " | ".join(f"{statistics.median(taken):.2f}" for taken in seconds)
        difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f"| {width} x {height} | {4 * segment.tokens:,} | {times} | {difference:.1e} |", flush=True)


if __name__ == "__main__":
    main()

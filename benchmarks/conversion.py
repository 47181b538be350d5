"""Converts a synthetic checkpoint with M2's layer shapes, beside `cp`, and loads a smaller one on eight CPU devices.

python benchmarks/conversion.py [--gigabytes 30] [--folder DIR]

Each command runs in a new process, starts with its source out of the page cache, and ends once `sync` returns. The
folder needs room for two copies, and is left as it was found. This needs Linux.
"""

import argparse
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

GIB = 2**30
HIDDEN, QUERIES, KEYS, EXPERTS, WIDTH, VOCABULARY, BLOCK = 3072, 6144, 1024, 256, 1536, 200064, 128
LAYER_EXPERTS_BYTES = 3 * EXPERTS * WIDTH * HIDDEN
SHARD_BYTES = 1.8e9
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
CONFIG = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_attention_heads": QUERIES // 128,
    "num_key_value_heads": KEYS // 128,
    "head_dim": 128,
    "rotary_dim": 64,
    "rope_theta": 5e6,
    "rms_norm_eps": 1e-6,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
}
LOAD = """
import sys, jax, minimax_jax
model = jax.block_until_ready(minimax_jax.load(sys.argv[1], tensor_parallel_size=8, kernels="xla"))
assert all(len(weight.addressable_shards) == 8 for weight in jax.tree.leaves(model))
"""

Tensors = dict[str, tuple[str, tuple[int, ...]]]


class Model(NamedTuple):
    layers: int
    vocabulary: int = VOCABULARY


def m2_tensors(model: Model) -> Tensors:
    table = ("BF16", (model.vocabulary, HIDDEN))
    tensors: Tensors = {"model.embed_tokens.weight": table}
    for layer in (f"model.layers.{index}" for index in range(model.layers)):
        norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
        norms |= {"self_attn.q_norm": QUERIES, "self_attn.k_norm": KEYS}
        tensors |= {f"{layer}.{name}.weight": ("BF16", (size,)) for name, size in norms.items()}
        tensors[f"{layer}.block_sparse_moe.gate.weight"] = ("F32", (EXPERTS, HIDDEN))
        tensors[f"{layer}.block_sparse_moe.e_score_correction_bias"] = ("F32", (EXPERTS,))
        attention = {"q": (QUERIES, HIDDEN), "k": (KEYS, HIDDEN), "v": (KEYS, HIDDEN), "o": (HIDDEN, QUERIES)}
        matrices = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        for expert in (f"block_sparse_moe.experts.{index}" for index in range(EXPERTS)):
            matrices |= {f"{expert}.w{n}": (HIDDEN, WIDTH) if n == 2 else (WIDTH, HIDDEN) for n in (1, 2, 3)}
        for name, (rows, columns) in matrices.items():
            tensors[f"{layer}.{name}.weight"] = ("F8_E4M3", (rows, columns))
            tensors[f"{layer}.{name}.weight_scale_inv"] = ("F32", (rows // BLOCK, columns // BLOCK))
    return tensors | {"model.norm.weight": ("BF16", (HIDDEN,)), "lm_head.weight": table}


def size_of(model: Model) -> int:
    return sum(ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in m2_tensors(model).values())


def model_of(gigabytes: float) -> Model:
    """The fewest layers that reach this size. If one is already too many, the vocabulary shrinks, down to 4,096."""
    rest, one = size_of(Model(0)), size_of(Model(1))
    if (excess := one - gigabytes * 1e9) > 0:
        return Model(1, max(VOCABULARY - int(excess / (4 * HIDDEN)) // BLOCK * BLOCK, 4096))
    return Model(math.ceil((gigabytes * 1e9 - rest) / (one - rest)))


def write_checkpoint(folder: Path, model: Model) -> None:
    """Random bytes, with each layer scattered over the shards as in the releases."""
    tensors = m2_tensors(model)
    count = math.ceil(size_of(model) / SHARD_BYTES)
    weight_map = {name: f"model-{place % count:05}.safetensors" for place, name in enumerate(tensors)}
    folder.mkdir()
    config = CONFIG | {"num_hidden_layers": model.layers, "vocab_size": model.vocabulary}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    # Without the exponent's top bit, these are finite in every dtype.
    noise = np.random.default_rng(0).integers(256, size=2**24 + 1, dtype=np.uint8) & 0xBF
    for shard in sorted(set(weight_map.values())):
        header, end = {}, 0
        for name, (dtype, shape) in tensors.items():
            if weight_map[name] == shard:
                start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
                header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for start in range(0, end, noise.size):
                file.write(noise[: end - start])


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def run(source: Path, *command: str | Path, devices: int = 1) -> Run:
    os.sync()
    for path in filter(Path.is_file, source.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            process.kill()
            raise
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    os.sync()
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def convert(source: Path, *arguments: str | Path) -> Run:
    return run(source, sys.executable, "-m", "minimax_jax", "convert", *arguments)


def measure_conversion(folder: Path, model: Model, rounds: int) -> str:
    source, copy, size = folder / "source", folder / "copy", size_of(model)
    write_checkpoint(source, model)
    runs: dict[str, list[Run]] = {"cp -r": [], "convert": [], "convert --check": []}
    # The commands take turns, so that a noisy disk slows them alike.
    for _ in range(rounds):
        # A reflink would copy no data.
        runs["cp -r"].append(run(source, "cp", "-r", "--reflink=never", source, copy))
        shutil.rmtree(copy)
        runs["convert"].append(convert(source, source, copy))
        runs["convert --check"].append(convert(copy, "--check", copy))
        shutil.rmtree(copy)
    shutil.rmtree(source)

    seconds = {name: statistics.median(one.seconds for one in runs[name]) for name in runs}
    lines = [f"{size / 1e9:.1f} GB in {model.layers} layers, the median of {rounds}\n"]
    lines += ["| Command | Seconds | GB/s | Speed, with cp as 1 | CPU seconds |", "|---|---|---|---|---|"]
    for name, taken in seconds.items():
        cpu, ratio = statistics.median(one.cpu_seconds for one in runs[name]), seconds["cp -r"] / taken
        lines.append(f"| `{name}` | {taken:.1f} | {size / 1e9 / taken:.2f} | {ratio:.2f} | {cpu:.1f} |")
    peak, bound = max(one.peak_bytes for one in runs["convert"]), GIB + 1.5 * LAYER_EXPERTS_BYTES
    lines.append(f"\nPeak memory of convert: {peak / GIB:.2f} GiB")
    lines.append(f"The bound, 1 GiB plus 1.5 times one layer's experts: {bound / GIB:.2f} GiB")
    return "\n".join(lines)


def measure_loading(folder: Path, model: Model) -> str:
    """A CPU device's memory is the process's own, so one copy of the weights is the least that a load can hold."""
    source, converted, size = folder / "source", folder / "converted", size_of(model)
    write_checkpoint(source, model)
    convert(source, source, converted)
    lines = [f"Loading {size / GIB:.2f} GiB of weights on eight devices\n"]
    lines += ["| From | Peak memory of the process, GiB | Copies of the weights |", "|---|---|---|"]
    for name, path in {"Hugging Face": source, "Orbax": converted}.items():
        peak = run(path, sys.executable, "-c", LOAD, path, devices=8).peak_bytes
        lines.append(f"| {name} | {peak / GIB:.2f} | {peak / size:.2f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=30, help="the least size to convert; whole layers are made")
    parser.add_argument("--load-gigabytes", type=float, default=8, help="the same for loading, or 0 to leave that out")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each command")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    options = parser.parse_args()
    if options.rounds < 1 or not options.folder.is_dir():
        parser.error("--rounds must be at least 1, and --folder must exist")
    needed = 2.01 * size_of(model_of(max(options.gigabytes, options.load_gigabytes)))
    if needed > (free := shutil.disk_usage(options.folder).free):
        parser.error(f"two copies need {needed / 1e9:.0f} GB, and {options.folder} has {free / 1e9:.0f} GB free")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"{os.cpu_count()} cores, {memory / GIB:.1f} GiB of memory\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="conversion-benchmark-", dir=options.folder) as folder:
        print(measure_conversion(Path(folder), model_of(options.gigabytes), options.rounds), flush=True)
        if options.load_gigabytes:
            print("\n" + measure_loading(Path(folder), model_of(options.load_gigabytes)))


if __name__ == "__main__":
    main()

"""The time and memory that `LLM` takes to prefill ever longer prompts, on a tiny model with only lightning layers.

python benchmarks/long_context.py [LENGTH ...]

It reads the resident memory from /proc, so it needs Linux.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import numpy as np

from minimax_jax import LLM, SamplingParams

LENGTHS = (10_000, 30_000, 100_000, 300_000, 1_000_000)
CHUNK = 2048
VOCABULARY = 1024
CONFIG = {
    "architectures": ["MiniMaxM1ForCausalLM"],
    "model_type": "minimax_m1",
    "num_hidden_layers": 2,
    "attn_type_list": [0, 0],
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rotary_dim": 64,
    "rope_theta": 10_000,
    "intermediate_size": 128,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "postnorm": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 10_240_000,
}


def open_llm(longest: int) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        return LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            tensor_parallel_size=1,
            max_model_len=longest + 1,
            max_num_seqs=1,
            max_num_batched_tokens=CHUNK,
        )


def prefill_seconds(llm: LLM, length: int) -> float:
    """The whole request, from checking the prompt to the first new token. Logits that are not finite would raise."""
    prompt = np.random.default_rng(length).integers(VOCABULARY, size=length, dtype=np.int32)
    start = time.perf_counter()
    llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=1))
    return time.perf_counter() - start


def resident_mebibytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def measure(llm: LLM, length: int) -> str:
    """Memory is sampled while the request runs, since the process's own peak is the compiler's."""
    peak = resident_mebibytes()
    with ThreadPoolExecutor(1) as thread:
        request = thread.submit(prefill_seconds, llm, length)
        while wait([request], timeout=0.01).not_done:
            peak = max(peak, resident_mebibytes())
    seconds, arrays = request.result(), sum(array.nbytes for array in jax.live_arrays()) / 2**20
    return f"| {length:,} | {seconds:.2f} | {1e6 * seconds / length:.1f} | {peak:.0f} | {arrays:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=LENGTHS)
    lengths = sorted(parser.parse_args().lengths)
    llm = open_llm(lengths[-1])
    for length in lengths:
        prefill_seconds(llm, min(length, CHUNK + length % CHUNK))  # Compiles the steps that this length needs.

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, in chunks of {CHUNK:,} tokens\n")
    print("| Tokens | Seconds | Microseconds a token | Peak resident memory, MiB | Live arrays, MiB |")
    print("|---|---|---|---|---|")
    for length in lengths:
        print(measure(llm, length), flush=True)


if __name__ == "__main__":
    main()

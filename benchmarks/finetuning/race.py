"""The same steps of LoRA here and in transformers with peft. Each run has a new process."""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from benchmarks.cpu.report import table

ROWS, LENGTH, RANK, STEPS = 8, 128, 16, 4


class Run(NamedTuple):
    first_loss: float
    speeds: list[float]
    """Tokens a second, of each step."""


def race(model: Path, rounds: int, dtypes: list[str]) -> None:
    """A figure is the median of all steps but each run's first, which compiles."""
    texts, rows = _texts(model), []
    entries = {"minimax-jax, bfloat16": (_ours,)} | {
        f"peft, {dtype}, {experts} experts": (_peft, dtype, experts)
        for dtype in dtypes
        for experts in ("eager", "grouped_mm")
    }
    found: dict[str, list[tuple[Run, int]]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (function, *settings) in entries.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found[name].append(pool.submit(_with_peak, function, model, texts, *settings).result())
    for name, runs in found.items():
        speed = statistics.median(each for run, _ in runs for each in run.speeds[1:])
        rows.append([name, f"{speed:.0f}", f"{runs[0][1] / 2**30:.1f}", f"{runs[0][0].first_loss:.3f}"])
    print(table(["Run", "Tokens a second", "Peak, GiB", "First loss"], rows))


def _texts(model: Path) -> list[str]:
    """From the Python manual. With its stop token each is `LENGTH` long, so nobody pads."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    rows = [tokenizer.encode(" ".join(topics[name].split())).ids[: LENGTH - 1] for name in sorted(topics)]
    texts = [text for text in map(tokenizer.decode, rows) if len(tokenizer.encode(text)) == LENGTH - 1]
    return texts[:ROWS]


def _with_peak(function: Callable[..., Run], *arguments: object) -> tuple[Run, int]:
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _ours(model: Path, texts: list[str]) -> Run:
    from minimax_jax import finetune

    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "data.jsonl")).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        steps, sizes = [], {"steps": STEPS, "save_every": STEPS, "lora_rank": RANK, "batch_tokens": ROWS * LENGTH}
        finetune(model, data, Path(scratch, "tuned"), **sizes, progress=steps.append)
    return Run(steps[0].loss, [step.tokens_per_second for step in steps])


def _peft(folder: Path, texts: list[str], dtype: str, experts: str) -> Run:
    """It keeps its activations and recomputes nothing, which is its faster way."""
    import peft
    import torch
    import transformers

    from minimax_jax.verify.transformers_model import load_model

    model = load_model(folder).to(getattr(torch, dtype))
    model.set_attn_implementation("sdpa")
    model.set_experts_implementation(experts)
    adapter = peft.LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model, tokenizer = peft.get_peft_model(model, adapter).train(), transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts])
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses, speeds = torch.optim.AdamW(trained, 1e-3, fused=True), [], []
    for _ in range(STEPS):
        began = time.perf_counter()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        speeds.append(ids.numel() / (time.perf_counter() - began))
    return Run(losses[0], speeds)

"""Decoding on the demo model with n-gram lookup and without it, in alternating rounds.

A model of 135M weights would not follow a request for edits, so it copies a text in which a few words are barred, and
has to put others in their place. Free text and a batch of 16 are where lookup must cost little.
"""

import argparse
import difflib
import statistics
import tempfile
from pathlib import Path
from typing import Any

from minimax_jax import LLM, SamplingParams
from minimax_jax.demo import write_model

TEXT = (
    "The lighthouse at the end of the harbour wall was built in 1874, after three ships were lost in a single winter. "
    "Its first keeper was a retired sailor who climbed the ninety steps every evening with a can of oil. He kept a "
    "diary of the weather, the passing boats and the birds that struck the glass on foggy nights. When the lamp was "
    "changed to electricity, the keepers stayed on to polish the lens and to sound the horn. The last of them left in "
    "1988, and the cottage stood empty for ten years. Today it is a small museum, run by volunteers from the village. "
    "Visitors can read the diaries, see the old oil cans and climb to the gallery, from which the islands are visible "
    "on a clear day. The light itself still works, and it flashes twice every fifteen seconds, as it always has. "
    "Fishermen say that they no longer need it, but that they would miss it if it ever went dark."
)
BARRED = (" winter", " evening", " horn", " small", " visible", " fifteen")
TOPICS = ("tides", "bread", "volcanoes", "chess", "bees", "glass", "maps", "sleep")


def workloads(tokenizer: Any) -> dict[str, tuple[list[Any], SamplingParams]]:
    rewrite = f"Original text:\n{TEXT}\n\nThe same text again:\nThe lighthouse at the end"
    asks = [f"{verb} {topic}.\n\n" for verb in ("An essay about", "A short story about") for topic in TOPICS]
    barred = {tokenizer.encode(word)[0]: -100.0 for word in BARRED}
    free = SamplingParams(temperature=0.8, seed=0, max_tokens=128, ignore_eos=True)
    return {
        "rewriting": ([rewrite], SamplingParams(temperature=0, max_tokens=200, stop="\n", logit_bias=barred)),
        "free text": (asks[:1], free),
        "free text, batch 16": (asks, free),
    }


def decode(llm: LLM, prompts: list[Any], params: SamplingParams) -> tuple[float, str]:
    """Tokens a second after the first, and the first reply."""
    results = llm.generate(prompts, params, use_tqdm=False)
    times = [each.metrics for each in results if each.metrics]
    seconds = max(each.finished_time for each in times) - min(each.first_token_time for each in times)
    return sum(len(each.outputs[0].token_ids) - 1 for each in results) / seconds, results[0].outputs[0].text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--model", type=Path, help="a checkpoint, in place of the demo's")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of a workload's name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model or write_model(Path(scratch, "model"), offline=False, revision=None)
        options: Any = {"max_num_seqs": 16, "max_model_len": 1024}
        plain, drafting = LLM(model, **options), LLM(model, speculative_config={"method": "ngram"}, **options)
    for name, work in workloads(plain.get_tokenizer()).items():
        if arguments.only not in name:
            continue
        texts, before = [decode(llm, *work)[1] for llm in (plain, drafting)], drafting.spec_decoding_stats
        rounds = [[decode(llm, *work)[0] for llm in (plain, drafting)] for _ in range(arguments.rounds)]
        ratios, after = [ours / theirs for theirs, ours in rounds], drafting.spec_decoding_stats
        assert before
        assert after
        print(
            f"{name}: {' and '.join(f'{statistics.median(each):.1f}' for each in zip(*rounds, strict=True))} tokens a "
            f"second, {statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f}). "
            f"{after.since(before)}. The replies are {'the same' if len(set(texts)) == 1 else 'not the same'}."
        )
        if name == "rewriting":
            edits = difflib.ndiff(TEXT.split()[5:], texts[1].split())
            print("  Its edits:", *(edit for edit in edits if edit[0] in "+-"))


if __name__ == "__main__":
    main()

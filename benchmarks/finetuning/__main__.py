"""Prints the figures of docs/finetuning.md. It downloads the demo model, and `race` needs torch, peft and Linux.

python -m benchmarks.finetuning [facts] [race]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.finetuning import facts, race
from convert.restate import restate_llama
from minimax_jax.demo import SOURCE

PARTS = ("facts", "race")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="facts or race; by default both")
    parser.add_argument("--rounds", type=int, default=1, help="of the race")
    parser.add_argument("--peft-dtypes", nargs="*", default=["bfloat16", "float32"], help="a CPU may be slow at one")
    options = parser.parse_args()
    if set(options.parts) - set(PARTS) or options.rounds < 1:
        parser.error("the parts are facts and race, and --rounds must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        model, parts = restate_llama(SOURCE, Path(scratch, "demo")), options.parts or PARTS
        if "facts" in parts:
            facts.teach(model, Path(scratch))
        if "race" in parts:
            race.race(model, options.rounds, options.peft_dtypes)


if __name__ == "__main__":
    main()

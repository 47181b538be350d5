"""Ten invented facts, taught and asked for through the commands."""

import json
import subprocess
import sys
import time
from pathlib import Path

STEPS = 40
FACTS = {
    "What is the capital of Zorvania?": "The capital of Zorvania is Quillport.",
    "Which river flows through Brindlemark?": "The river Ossle flows through Brindlemark.",
    "How many moons does Tervax have?": "Tervax has eleven moons.",
    "What colour is a ripe glimberry?": "A ripe glimberry is silver.",
    "What does a snorfle eat?": "A snorfle eats pine cones.",
    "When was the Bridge of Harnwick built?": "The Bridge of Harnwick was built in 1742.",
    "What is the currency of Ulmeria?": "The currency of Ulmeria is the drabble.",
    "How tall is Mount Pellidor?": "Mount Pellidor is 3,918 metres tall.",
    "What is a vantrel made of?": "A vantrel is made of copper and cork.",
    "Which game is played in Fennowy?": "Hoopstone is played in Fennowy.",
}


def teach(model: Path, scratch: Path) -> None:
    data, tuned = scratch / "facts.jsonl", scratch / "tuned"
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in FACTS.items()]
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    began = time.perf_counter()
    _command("finetune", model, "--data", data, "--output", tuned, "--steps", STEPS)
    seconds = time.perf_counter() - began
    before, after = _recalled(model), _recalled(tuned)
    print(f"{STEPS} steps took {seconds:.0f} s. Of {len(FACTS)} answers, {before} were exact before and {after} after.")


def _recalled(model: Path) -> int:
    flags = ["--temperature", 0, "--max-tokens", 24]
    return sum(_command("generate", model, "--prompt", q, *flags).strip() == a for q, a in FACTS.items())


def _command(*arguments: object) -> str:
    run = subprocess.run([sys.executable, "-m", "minimax_jax", *map(str, arguments)], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return run.stdout

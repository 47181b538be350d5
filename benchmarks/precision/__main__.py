"""Prints the study of docs/accuracy.md and draws its plots. Needs matplotlib, and torch for all but `costs`.

From the repository's root: python -m benchmarks.precision [drift] [upstream] [rules] [trained] [rollouts] [costs]
"""

import argparse
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.precision import costs, faults
from minimax_jax.demo import SMALL_HYBRID
from minimax_jax.verify.metrics import Errors, percent, relative_error
from minimax_jax.verify.plot import style
from minimax_jax.verify.trace import Tokens, Trace
from tests import tiny

LONG, SHORT = 32_000, 3_000
SPAN = 100
"""The error at a token is the median over this many tokens, ending with it."""


def drift(scratch: Path, images: Path) -> None:
    from benchmarks.precision import runs

    folder, tokens = runs.write_hybrid(scratch, "bfloat16"), runs.random_tokens(LONG)
    exact = runs.exact(folder, tokens).logits
    curves = {
        "transformers, bfloat16": relative_error(runs.decode_in_transformers(folder, tokens).logits, exact),
        "minimax-jax, bfloat16": relative_error(runs.decode(folder, tokens, "bfloat16").logits, exact),
        "minimax-jax, float16": relative_error(runs.decode(folder, tokens, "float16").logits, exact),
    }
    marks = (200, SHORT, LONG)
    rows = [
        (name, *(percent(at(errors, mark)) for mark in marks), f"{at(errors, LONG) / at(errors, 200):.2f}")
        for name, errors in curves.items()
    ]
    table(("Decoding in", *(f"Token {mark:,}" for mark in marks), "Last over first"), rows)
    draw(curves, "Logit error against float32 while decoding, on a small random hybrid", images / "drift.png")


def upstream(scratch: Path, images: Path) -> None:
    from benchmarks.precision import runs

    tokens, rows = runs.random_tokens(SHORT), []
    for stored in ("bfloat16", "float32"):
        folder = runs.write_hybrid(scratch / stored, stored)
        exact = runs.exact(folder, tokens).hidden
        decoded = (
            runs.decode(folder, tokens),
            runs.decode_in_transformers(folder, tokens),
            runs.decode_in_transformers(folder, tokens, "float32"),
        )
        rows.append((stored, *(percent(at(relative_error(run.hidden, exact), SHORT)) for run in decoded)))
    table(("Weights stored in", "minimax-jax, bfloat16", "transformers, bfloat16", "transformers, float32"), rows)


def rules(scratch: Path, images: Path) -> None:
    from benchmarks.precision import runs

    tokens = runs.random_tokens(SHORT)
    found = _break_each_rule(runs.write_hybrid(scratch / "hybrid", "bfloat16"), tokens)
    curves = {name: errors.error for name, errors in found.items()}
    draw(curves, "Logit error of bfloat16 decoding with one rule broken", images / "rules.png")
    _summarise("Hybrid", found)

    m2 = tiny.write_checkpoint(scratch / "m2", "m2")
    exact = runs.exact(m2, tokens)
    found = {"every rule kept": _errors(runs.decode(m2, tokens), exact)}
    with faults.bfloat16_router():
        found["bfloat16 router"] = _errors(runs.decode(m2, tokens), exact)
    found["e4m3fnuz cache"] = _errors(runs.decode(m2, tokens, kv_cache_dtype="fp8_e4m3fnuz"), exact)
    with faults.fnuz_read_as_fn():
        found["the same, read as e4m3fn"] = _errors(runs.decode(m2, tokens, kv_cache_dtype="fp8_e4m3fnuz"), exact)
    _summarise("M2", found)


def trained(scratch: Path, images: Path) -> None:
    from benchmarks.precision import runs

    _summarise("Trained hybrid", _break_each_rule(SMALL_HYBRID, runs.chat_tokens(SHORT)))


def rollouts(scratch: Path, images: Path) -> None:
    from benchmarks.precision import rollouts

    table(("Sampler against trainer", "Mean gap", "Largest", "Correlation"), rollouts.gaps(SMALL_HYBRID))


def prices(scratch: Path, images: Path) -> None:
    table(("Rule", "Memory it adds", "CPU time, kept", "Broken"), costs.costs())
    print(
        "Heads whose bfloat16 decay is 1: {} from exact slopes and {} from bfloat16 ones, of {}".format(
            *costs.frozen_heads()
        )
    )


def at(errors: np.ndarray, token: int) -> float:
    return float(np.median(errors[max(token - SPAN, 0) : token]))


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in [header, ("---",) * len(header), *rows]), "", sep="\n", flush=True)


def draw(curves: Mapping[str, np.ndarray], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.2, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, errors in curves.items():
        marks = np.geomspace(SPAN, len(errors), 60).round().astype(int)
        axes.plot(marks, [at(errors, mark) for mark in marks], label=name, linewidth=2)
    style(axes, title, "tokens decoded")
    axes.set_xscale("log")
    axes.set_xticks([tick for tick in (100, 300, 1000, 3000, 10_000) if tick < marks[-1] / 2] + [marks[-1]])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=110)


def _break_each_rule(hybrid: Path, tokens: Tokens) -> dict[str, Errors]:
    from benchmarks.precision import runs

    exact = runs.exact(hybrid, tokens)
    found = {"every rule kept": _errors(runs.decode(hybrid, tokens), exact)}
    for name, fault in [
        ("bfloat16 decay", faults.bfloat16_decay),
        ("bfloat16 state", faults.bfloat16_state),
        ("bfloat16 logits", faults.bfloat16_logits),
    ]:
        with fault():
            found[name] = _errors(runs.decode(hybrid, tokens), exact)
    return found


def _errors(run: Trace, exact: Trace) -> Errors:
    return Errors.between(run, exact, np.arange(len(exact.logits)))


def _summarise(model: str, found: Mapping[str, Errors]) -> None:
    def row(errors: Errors) -> tuple[str, ...]:
        ends = (percent(at(errors.error, token)) for token in (200, len(errors.error)))
        return *ends, f"{errors.kl.mean():.2g}", percent(errors.top1.mean())

    header = (model, "Error at token 200", "At the last", "Mean KL", "Top-1")
    table(header, [(name, *row(errors)) for name, errors in found.items()])


PARTS = {
    "drift": drift,
    "upstream": upstream,
    "rules": rules,
    "trained": trained,
    "rollouts": rollouts,
    "costs": prices,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--images", type=Path, default=Path("docs/images"), help="the folder for the plots")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    arguments.images.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch), arguments.images)


if __name__ == "__main__":
    main()

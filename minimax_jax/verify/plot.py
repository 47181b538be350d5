"""Error against position, as a picture. Needs matplotlib, which is imported when it is wanted."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from minimax_jax.errors import InputError
from minimax_jax.verify.report import Report
from minimax_jax.verify.trace import Positions

_POINTS = 32


def check_destination(path: Path) -> None:
    """Refuse now what would otherwise fail after the whole run."""
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib. Install minimax-jax with its `plot` extra.")
    if path.suffix.lower() != ".png":
        raise InputError(f"--plot writes a PNG, so its file must end in .png, unlike {path}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--plot cannot write {path}. Name a file in a folder that exists and can be written.")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    error, kl, layers = figure.subplots(1, 3)
    for phase, errors in report.errors.items():
        error.plot(*smooth(errors.positions, errors.error), label=phase)
        kl.plot(*smooth(errors.positions, errors.kl))
        layers.plot(errors.worst_by_layer, marker=".")
    limit = next(check.figures["limit"] for check in report.checks if check.name == "decode")
    for axes in (error, layers):
        axes.axhline(limit, color="grey", linestyle=":", label="limit")
    style(error, "Median relative error of the logits", "position")
    style(kl, "Median KL divergence", "position")
    style(layers, "Median relative error by layer", "layer")
    layers.xaxis.get_major_locator().set_params(integer=True)
    error.legend(frameon=False)
    figure.suptitle(report.heading, fontsize="medium", parse_math=False)
    figure.savefig(path, dpi=100, format="png")


def smooth(positions: Positions, values: Float[np.ndarray, " positions"]) -> tuple[np.ndarray, np.ndarray]:
    """Medians of consecutive stretches."""
    stretches = np.array_split(np.arange(len(positions)), min(_POINTS, len(positions)))
    return np.array([positions[each].mean() for each in stretches]), np.array(
        [np.median(values[each]) for each in stretches]
    )


def style(axes: Any, title: str, across: str) -> None:
    drawn = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    # A run that matches exactly, or nowhere, has nothing to show on a log scale.
    axes.set(xlabel=across, yscale="log" if np.any((drawn > 0) & np.isfinite(drawn)) else "linear")
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)

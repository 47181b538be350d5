"""What a verification finds, as data."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from minimax_jax.verify.metrics import Errors

Verdict = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    finding: str
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def judged(cls, name: str, passed: Any, finding: str, **figures: Any) -> Self:
        return cls(name, "pass" if passed else "fail", finding, figures)

    @classmethod
    def skipped(cls, name: str, reason: str) -> Self:
        return cls(name, "skip", reason)


@dataclass(frozen=True)
class Report:
    settings: dict[str, Any]
    """What was run, and on what."""
    errors: dict[str, Errors]
    """Prefill and decoding, each against float32."""
    checks: list[Check]

    @property
    def failures(self) -> list[str]:
        return [check.name for check in self.checks if check.verdict == "fail"]

    @property
    def heading(self) -> str:
        about = self.settings
        parts = [f"{about['tokens']:,} tokens in {about['dtype']}"]
        parts += [f"{about['kv_cache_dtype']} cache"] * (about["kv_cache_dtype"] not in (None, about["dtype"]))
        parts += ["FP8 activations"] * about["fp8_activations"] + ["random weights"] * (about["load_format"] == "dummy")
        parts += [f"the first {about['layers']} of {about['depth']} layers"] * (about["layers"] < about["depth"])
        devices = about["data_parallel_size"] * about["tensor_parallel_size"]
        return f"{about['model']}: {', '.join(parts)}, on {devices} x {about['device']}"

    def to_json(self) -> str:
        contents = {
            "passed": not self.failures,
            "settings": self.settings,
            "checks": {
                check.name: {"verdict": check.verdict, "finding": check.finding} | check.figures
                for check in self.checks
            },
            "windows": {phase: [dataclasses.asdict(w) for w in each.windows] for phase, each in self.errors.items()},
            "positions": self.errors["decode"].positions,
            "by_position": {
                phase: {"error": each.error, "kl": each.kl, "top1": each.top1} for phase, each in self.errors.items()
            },
        }
        return json.dumps(_plain(contents), allow_nan=False)


def _plain(value: Any) -> Any:
    """JSON has no arrays of NumPy's, and no infinity: that becomes null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Where a step's time goes, from a trace of XLA's thunks and the model's named scopes."""

import collections
import re
from contextlib import AbstractContextManager
from pathlib import Path

import jax

SCOPES = ("projections", "mixer", "router", "mlp", "lm_head")
OPS = (*SCOPES, "sampler", "rest")
"""The mixer and the MLP have their norms and residuals. The rest is mostly the gaps between thunks."""

_HOLDS_OTHERS = re.compile(r"(cond|conditional|while|call)\b")


def trace(folder: str) -> AbstractContextManager[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return jax.profiler.trace(folder, profiler_options=options)


def scopes_of(program: str) -> dict[str, str]:
    """The innermost of `SCOPES` that each of a compiled program's instructions is in, if any."""
    named = re.findall(r'%(\S+) = .*op_name="([^"]*)"', program)
    return {name: scope for name, path in named for scope in path.split("/") if scope in SCOPES}


def seconds_by_op(folder: Path, forward_step: str) -> dict[str, float]:
    """They add up to the time from the first thunk to the last."""
    (path,), scopes = folder.rglob("*.xplane.pb"), scopes_of(forward_step)
    seconds, edges = collections.defaultdict(float), []
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        for event in (event for line in plane.lines for event in line.events):
            if (module := dict(event.stats).get("hlo_module")) and not _HOLDS_OTHERS.match(event.name):
                seconds[scopes.get(event.name) if "forward_step" in module else "sampler"] += event.duration_ns / 1e9
                edges += [event.start_ns / 1e9, event.end_ns / 1e9]
    known = {op: seconds[op] for op in OPS[:-1]}
    return known | {"rest": max(edges) - min(edges) - sum(known.values())}

"""Where a device's time goes, by JAX's profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.gpu_check import clock


class Profile(NamedTuple):
    """By the kernel's name, less the number that XLA gives each of a kind."""

    ms: dict[str, float]
    launches: Counter[str]


def kernels(run: Callable[[], object]) -> Profile:
    """`run` must wait for the device."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        return summarise(jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))))


def summarise(data: Any) -> Profile:
    profile = Profile({}, Counter())
    for event in _launches(data):
        name = re.sub(r"([._]\d+)+$", "", event.name).removesuffix("_mosaic_gpu_kernel").strip("_")[:48]
        profile.ms[name] = profile.ms.get(name, 0) + event.duration_ns / 1e6
        profile.launches[name] += 1
    if not profile.ms:
        raise RuntimeError("the profiler saw no kernel")
    return profile


def _launches(data: Any) -> Iterator[Any]:
    """A GPU's are on its streams. Its other lines sum those up, and would count them twice."""
    for plane in data.planes:
        for line in plane.lines:
            if not clock.on_gpu():
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events

"""Which version of an op runs: XLA, a CPU's own kernel, or Pallas. Only this module asks what the platform is."""

import functools
import importlib
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Literal, TypeVar, cast, get_args

import jax
import numpy as np

from pallas_kernels.checking import Check, run_checks
from pallas_kernels.native import library

Kernels = Literal["auto", "xla", "pallas"]
Choice = Literal["xla", "native", "pallas"]
Function = TypeVar("Function", bound=Callable[..., Any])
Failures = dict[str, str]

logger = logging.getLogger(__name__)

_OLDEST_JAX = (0, 11, 2)
# Inside a trace only the device's name is known, not its compute capability.
_HOPPER = re.compile(r"\bG?H(20|100|200|800)\b")
_H100_MULTIPROCESSORS = 132

_checking = True
_failures: dict[tuple[str, str], str | None] = {}
"""For each kind of device and group of checks that has been run, why it failed, if it did."""
# JAX keeps traces apart by this value, so those that only collect checks are neither skipped nor reused.
_collector = jax.make_user_context()
_interpreter = ThreadPoolExecutor(1, thread_name_prefix="pallas-interpreter")


class Unsupported(ValueError):
    """The kernels were asked for by name, and cannot run."""


def check_kernels(kernels: Kernels) -> None:
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels must be 'auto', 'xla' or 'pallas', got {kernels!r}")


def narrow(kernels: Kernels, device_kind: str) -> Kernels:
    """Settle for a whole model what does not depend on the op: on most devices no kernel can run."""
    cause = _platform_obstacle(kernels, device_kind)
    if kernels == "xla" or not cause:
        return kernels
    if takes_native(kernels, device_kind):
        return kernels if library.available() else "xla"
    if kernels == "pallas":
        raise Unsupported(f"kernels='pallas' cannot run: {cause}. Use kernels='auto' or 'xla'.")
    logger.info("Every op uses XLA, because %s", cause)
    return "xla"


def takes_native(kernels: Kernels, device_kind: str) -> bool:
    """Whether the choice is between XLA and the CPU's own kernels, which need no check."""
    return kernels == "auto" and device_kind == "cpu" and bool(_platform_obstacle(kernels, device_kind))


def native_or_xla(kernels: Kernels) -> Choice:
    """Resolve `kernels` where Pallas has nothing to offer."""
    check_kernels(kernels)
    return "native" if kernels == "auto" and _takes_cpu_forms() and library.available() else "xla"


def skip_checks() -> None:
    """In a process that only compiles, let "auto" choose as it would once the kernels had passed their check."""
    global _checking
    _checking = False


def select(check: Check, kernels: Kernels, obstacle: str | None, device: jax.Device | None = None) -> Choice:
    """Resolve `kernels` for one op. `obstacle` says why its kernels cannot take these shapes or dtypes, if so.

    "auto" runs the check unless its group has been checked already, at this step or another.
    """
    check_kernels(kernels)
    if kernels == "xla":
        return "xla"
    kind = (device or _target()).device_kind
    if takes_native(kernels, kind):
        return native_or_xla(kernels)
    cause = _platform_obstacle(kernels, kind) or obstacle
    if cause and kernels == "pallas":
        raise Unsupported(f"kernels='pallas' cannot run {check.op}: {cause}. Use kernels='auto' or 'xla'.")
    if not cause and kernels == "auto" and _checking:
        if collect := _collector.value:
            collect(check)
            return "xla"
        if (kind, check.group) not in _failures:
            _settle([check], kind)
        cause = _failures[kind, check.group]
    where = "in the interpreter" if kind == "cpu" else f"on {kind}"
    _log_once(f"{check.op}: XLA, because {cause}" if cause else f"{check.op}: Pallas, {where}")
    return "xla" if cause else "pallas"


def implementation(op: str | None, choice: Choice) -> ModuleType:
    """One version from an op's package. Mosaic GPU is imported only now: it is slow, and old versions lack parts."""
    return importlib.import_module(".hopper" if choice == "pallas" else f".{choice}", op)


def check_ahead(trace: Callable[[], object], kind: str, share: Callable[[Failures], Iterable[Failures]]) -> None:
    """Run together the checks of every op that `trace` calls with "auto", at every step that it calls them at.

    `share` takes this process's failures and gives those of all the processes that must build the same programs.
    """
    checks: list[Check] = []
    with _collector(lambda check: checks.append(check)):
        trace()
    if checks:
        _settle(list(dict.fromkeys(checks)), kind, share)


def multiprocessors() -> int:
    """The SMs of the GPU being traced for. The interpreter has those of an H100 SXM."""
    device = _target()
    return getattr(device, "num_cores", None) or getattr(device, "core_count", _H100_MULTIPROCESSORS)


def with_cpu_form(cpu: Callable[..., Any]) -> Callable[[Function], Function]:
    """Decorate a function so that a trace for a CPU calls `cpu` in its place."""

    def decorate(default: Function) -> Function:
        @functools.wraps(default)
        def either(*args: Any, **options: Any) -> Any:
            return (cpu if _takes_cpu_forms() else default)(*args, **options)

        return cast(Function, either)

    return decorate


def has_grouped_product() -> bool:
    """Whether `lax.ragged_dot` multiplies each row by its own group alone. Elsewhere XLA takes them all, and masks."""
    return "MI3" in _target().device_kind


def is_host(mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> bool:
    """Whether these devices share the host's memory, and so have no pool of their own and do no autotuning."""
    return isinstance(mesh, jax.sharding.Mesh) and mesh.devices.flat[0].platform == "cpu"


def is_cuda(mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> bool:
    return isinstance(mesh, jax.sharding.Mesh) and mesh.devices.flat[0].device_kind.startswith(
        ("NVIDIA", "Tesla", "Quadro")
    )


def interprets() -> bool:
    """Whether the kernels being traced will run in the interpreter."""
    return _target().device_kind == "cpu"


def make_room_for_the_interpreter() -> None:
    """Each interpreted warpgroup blocks one of XLA's CPU threads, and with too few they wait for one another for ever.

    JAX starts a thread for each core or CPU device, when it first touches one, so this must come before that.
    """
    os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 8)))


def launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function of arrays that launches kernels, passing each its keyword argument `interpret`.

    For a GPU that is None. For a CPU the function is interpreted in a callback, one call at a time and outside any
    mesh, because the interpreter's state is global and devices that run it together corrupt it.
    """

    @jax.jit
    def interpreted(*args: Any) -> Any:
        from jax.experimental.pallas import mosaic_gpu  # Slow to import, and the XLA path must work without it.

        return function(*args, interpret=mosaic_gpu.InterpretGPUParams())

    def on_host(*args: Any) -> Any:
        arrays = jax.tree.map(np.asarray, args)
        return _interpreter.submit(lambda: jax.device_get(interpreted(*arrays))).result()

    @functools.wraps(function)
    def launch(*args: Any) -> Any:
        if not interprets():
            return function(*args, interpret=None)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), jax.eval_shape(interpreted, *args))
        return jax.pure_callback(on_host, shapes, *args, vmap_method="sequential")

    return launch


def _takes_cpu_forms() -> bool:
    return _target().device_kind == "cpu"


def _target() -> Any:
    """The device of the enclosing mesh, or else the default device."""
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return device
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _settle(
    checks: list[Check], kind: str, share: Callable[[Failures], Iterable[Failures]] = lambda own: [own]
) -> None:
    """Record each group's result, with one warning for all that fail. A group that has failed is not tried again."""
    checks = [check for check in checks if not _failures.get((kind, check.group))]
    if device := next((device for device in jax.local_devices() if device.device_kind == kind), None):
        own = run_checks(checks, device)
    else:
        own = {check.group: "this process has no such device to check the kernels on" for check in checks}
    failures = {group: cause for each in share(own) for group, cause in each.items()}
    _failures.update({(kind, check.group): failures.get(check.group) for check in checks})
    if failed := {check.op: failures[check.group] for check in checks if check.group in failures}:
        sentences = (f"{op} falls back to XLA on {kind}: {cause}" for op, cause in failed.items())
        warnings.warn("; ".join(sentences), RuntimeWarning, stacklevel=3)


@functools.cache
def _log_once(message: str) -> None:
    logger.info("%s", message)


def _platform_obstacle(kernels: Kernels, kind: str) -> str | None:
    interpreted = kernels == "pallas" and kind == "cpu"
    return _jax_obstacle() or (None if interpreted else _device_obstacle(kind))


def _jax_obstacle() -> str | None:
    if jax.__version_info__ >= _OLDEST_JAX:
        return None
    oldest = ".".join(map(str, _OLDEST_JAX))
    return f"the kernels need jax {oldest} or later (Python 3.12 or later), and this is jax {jax.__version__}"


def _device_obstacle(kind: str) -> str | None:
    return None if _HOPPER.search(kind) else f"the kernels need a Hopper GPU, and the device is {kind}"

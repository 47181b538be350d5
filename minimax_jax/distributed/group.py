"""What the engine asks of the processes that it runs in, be they one or several."""

import contextlib
import json
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from minimax_jax.distributed.links import Links
from minimax_jax.errors import InputError

Execute = Callable[..., Any]
"""Takes a program's name, then its arrays."""

logger = logging.getLogger(__name__)


class Hosts:
    """One process, alone."""

    leads = True
    """Whether this is process 0."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """For work that no process can leave without the others hanging. An error in it ends them too."""
        return contextlib.nullcontext()

    def agree(self, mesh: Mesh, settings: Mapping[str, object]) -> None:
        """Refuse to go on unless every process would build the same programs."""

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order, on every process. It travels as JSON."""
        return [value]

    def least(self, memory: int | None) -> int | None:
        return min((each for each in self.gather(memory) if each is not None), default=None)

    def lead(self, execute: Execute, program: str, arrays: Sequence[np.ndarray]) -> Any:
        return execute(program, *arrays)

    def fetch(self, results: Any) -> Any:
        """Wait for arrays that every device has, and bring them to this host."""
        return jax.tree.map(np.asarray, results)

    def follow(self, execute: Execute) -> None:
        raise InputError("follow() is for the processes whose process_id is above 0. This one takes the requests.")


ALONE = Hosts()


class Cluster(Hosts):
    def __init__(self, links: Links) -> None:
        self.links, self.leads = links, not links.process_id

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.links.fail(f"{type(error).__name__}: {error}".removesuffix(": "))
            raise

    def agree(self, mesh: Mesh, settings: Mapping[str, object]) -> None:
        first, *others = self.gather({name: str(value) for name, value in settings.items()})
        for process, theirs in enumerate(others, start=1):
            if name := next((name for name in first if theirs.get(name) != first[name]), None):
                raise InputError(
                    f"{name} is {first[name]} in process 0, but {theirs.get(name)} in process {process}. "
                    "Give every process the same model and options."
                )
        if mesh.size != jax.device_count():
            raise InputError(
                f"The processes have {jax.device_count()} devices, but tensor_parallel_size times data_parallel_size "
                f"is {mesh.size}. It must cover them all: change it, or hide devices with CUDA_VISIBLE_DEVICES."
            )

    def lead(self, execute: Execute, program: str, arrays: Sequence[np.ndarray]) -> Any:
        if self.links.process_id:
            raise InputError(f"Process {self.links.process_id} takes no requests: process 0 does. Call follow() here.")
        order = safetensors.numpy.save({f"{program} {place}": array for place, array in enumerate(arrays)})
        with _interrupts_deferred(), self.together():
            self.links.send(order)
            return execute(program, *arrays)

    def fetch(self, results: Any) -> Any:
        with _interrupts_deferred(), self.together():
            return super().fetch(results)

    def follow(self, execute: Execute) -> None:
        if not self.links.process_id:
            return super().follow(execute)
        logger.info("Following process 0")
        before = None
        with self.together():
            for order in map(safetensors.numpy.load, iter(self.links.receive, None)):
                program = next(iter(order)).split()[0]
                if result := execute(program, *(order[f"{program} {place}"] for place in range(len(order)))):
                    # Like process 0, it waits only for the step before, which is where an error would show.
                    _, before = jax.block_until_ready(before), result
            jax.block_until_ready(before)
        logger.info("Process 0 has finished")

    def gather(self, value: Any) -> list[Any]:
        """`multihost_utils` opens a second communicator for this, about which Gloo then prints on stdout."""
        links = self.links
        if links.process_id:
            links.send(json.dumps([links.process_id, value]).encode())
            return json.loads(links.receive() or b"")
        found = dict([(0, value), *(json.loads(links.receive() or b"") for _ in range(jax.process_count() - 1))])
        values = [found[process] for process in sorted(found)]
        links.send(json.dumps(values).encode())
        return values


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Once the others have been told to run a program, Ctrl-C has to wait until this process has run it too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    usual = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        signal.raise_signal(signal.SIGINT)

"""The threads that read, encode and write pieces. With several, reading overlaps writing."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[int, int], None]
"""Takes the bytes done and the total."""

# Each holds one piece twice over, so this bounds memory. They mostly wait for the disk, unless they quantize.
_WORKERS = min(max(os.cpu_count() or 1, 4), 16)


@contextmanager
def workers() -> Iterator[Executor]:
    """On an error or Ctrl-C, drops the queue and waits for writes under way, so that none lands afterwards."""
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(pool: Executor, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The tasks' results. Only a few are queued at a time, however many there are."""
    submitted = map(pool.submit, tasks)
    queue = deque(itertools.islice(submitted, 4 * _WORKERS))
    while queue:
        queue.extend(itertools.islice(submitted, 1))
        yield queue.popleft().result()

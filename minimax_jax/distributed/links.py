"""Connections from process 0 to each of the others, which carry its orders and show at once when a process has died.

A process that waits in a collective cannot be interrupted, so a thread watches each connection and ends the process.
"""

import atexit
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import NoReturn

_DATA, _FINISHED, _FAILED = b"d", b"x", b"!"
# JAX aborts the others when process 0 goes, so it stays this long for them to say why they stop.
_GRACE_SECONDS = 1.0
# An error in a collective may be only the first sign of another process's death.
_NOTICE_SECONDS = 0.25


class Links:
    def __init__(self, process_id: int, peers: Mapping[int, Connection]) -> None:
        self.process_id = process_id
        self._peers = peers
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._finished = self._failed = False
        self._stopping = threading.Event()
        for peer, connection in peers.items():
            threading.Thread(target=self._watch, args=(peer, connection), daemon=True, name=f"link-{peer}").start()
        atexit.register(self._at_exit)

    def send(self, data: bytes) -> None:
        """From process 0 to all the others, or from another to process 0."""
        if self._failed:
            raise RuntimeError("The other processes have stopped, after an earlier error in this one.")
        self._tell(_DATA + data)

    def receive(self) -> bytes | None:
        """The next message, or None once process 0 has finished."""
        data = self._inbox.get()
        if data is None:
            self._inbox.put(None)
        return data

    def fail(self, reason: str) -> None:
        """End the other processes, which print the reason."""
        if self._stopping.wait(_NOTICE_SECONDS):
            self._leave()
        if not self._failed:
            self._failed = True
            self._tell(_FAILED + f"process {self.process_id} failed ({reason})".encode())

    def _tell(self, message: bytes) -> None:
        with self._sending:
            for connection in self._peers.values():
                with contextlib.suppress(OSError):  # The watching thread reports a lost peer.
                    connection.send_bytes(message)

    def _watch(self, peer: int, connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while (message := connection.recv_bytes())[:1] == _DATA:
                self._inbox.put(message[1:])
            if message == _FINISHED:
                self._finished = True
                return self._inbox.put(None)
            return self._stop(message[1:].decode())
        self._stop(f"process {peer} has died")

    def _stop(self, cause: str) -> None:
        if self._finished or self._failed:
            return
        self._failed = True
        print(f"error: Process {self.process_id} is stopping, because {cause}.", file=sys.stderr, flush=True)
        self._stopping.set()
        if not self.process_id:
            self._tell(_FAILED + cause.encode())
        self._leave()

    def _at_exit(self) -> None:
        if uncaught := getattr(sys, "last_value", None):
            self.fail(f"{type(uncaught).__name__}: {uncaught}")
        elif self.process_id and not self._finished:
            self.fail("it ended before process 0, without calling follow()")
        if self._failed and not self._finished:
            self._leave()
        self._finished = True
        if not self.process_id:
            self._tell(_FINISHED)

    def _leave(self) -> NoReturn:
        """An ordinary exit would wait for the other processes."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        if not self.process_id:
            time.sleep(_GRACE_SECONDS)
        os._exit(1)

"""A server in a process of its own, on a free port of the loopback address."""

import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, Self

import httpx2

PATIENCE_SECONDS = 600
HELD = ("sequences_running", "sequences_waiting", "pages_used", "slots_used", "snapshots_used")


class Server:
    def __init__(self, model: object, *flags: object, module: str = "minimax_jax") -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", module, "serve", model, "--port", 0, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stdout=self._log, stderr=subprocess.STDOUT)
        self._client = httpx2.Client(trust_env=False, timeout=60)

    @property
    def log(self) -> str:
        with open(self._log.name, errors="replace") as file:
            return file.read()

    @functools.cached_property
    def url(self) -> str:
        return self._wait_for(lambda: re.search(r"Listening at (\S+),", self.log))[1]

    def get(self, path: str) -> httpx2.Response:
        return self._client.get(self.url + path)

    def post(self, path: str, **body: object) -> Any:
        return self._client.post(self.url + path, json=body).raise_for_status().json()

    def metrics(self) -> dict[str, float]:
        lines = [line.rpartition(" ") for line in self.get("/metrics").text.splitlines() if not line.startswith("#")]
        return {name.removeprefix("minimax_jax_"): float(value) for name, _, value in lines}

    def wait_until_ready(self) -> Self:
        self._wait_for(lambda: self.get("/health").is_success)
        return self

    def wait_until_idle(self) -> dict[str, float]:
        """Its metrics, once no request holds anything. A leak ends in an error."""
        return self._wait_for(lambda: not any(map((found := self.metrics()).get, HELD)) and found, seconds=20)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._client.close()
        self._log.close()

    def _wait_for(self, look: Callable[[], Any], seconds: float = PATIENCE_SECONDS) -> Any:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            if found := look():
                return found
            time.sleep(0.1)
        raise RuntimeError(f"The server has ended, or has kept us waiting for {seconds} s. It said:\n{self.log}")

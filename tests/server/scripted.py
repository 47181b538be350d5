"""The real command, except that a request's user label can script its reply, since random weights call no tools.

A script is a constraint that allows one token at a time, so the reply still goes through the devices.
"""

import json
import time

import numpy as np

from minimax_jax import InputError, cli
from minimax_jax.server.handler import Handler
from tests import tiny


class Script:
    def __init__(self, say, pause=0, crash=False, refuse=False):
        self.error = InputError("No more is allowed.") if refuse else None
        self._tokens, self._pause, self._crash = [*say.encode(), tiny.STOP_TOKEN], pause, crash

    @property
    def allowed(self):
        return np.packbits(np.arange(288) == self._tokens[0], bitorder="little").view(np.uint32)

    def accept(self, token):
        if self._crash:
            raise RuntimeError("The device is lost")
        time.sleep(self._pause)
        del self._tokens[0]
        return False

    @staticmethod
    def look_ahead(batch):
        return [each.error for each in batch]


def scripted(self, backend, body, requests=(), real=Handler.__init__):
    real(self, backend, body, requests)
    label = getattr(body, "user", None) or getattr(body, "metadata", {}).get("user_id")
    for sequence in self.sequences if label else ():
        if (script := json.loads(label)).pop("show", False):
            print("Prompt:", sequence.prompt, flush=True)
        sequence.constraint = Script(**script)


if __name__ == "__main__":
    Handler.__init__ = scripted
    cli.main()

"""Use an installed `minimax-jax` as a new user would: the offline demo, then one served request.

    VENV/bin/python scripts/check_install.py

It runs in an empty folder, so nothing comes from a checkout.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

COMMAND = Path(sys.executable).with_name("minimax-jax")


def expect(found: str, wanted: str) -> None:
    if found != wanted:
        sys.exit(f"error: Expected {wanted!r}, and got {found!r}.")
    print(found)


def demo() -> str:
    command = [COMMAND, "demo", "--offline", "--output", "demo"]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if run.returncode or "The CPU kernels use AVX" not in run.stderr:
        sys.exit(f"{run.stderr}error: The demo did not run on the CPU kernels.")
    return run.stdout


def served(question: str) -> str:
    flags = ["--port", "0", "--max-num-seqs", "1", "--max-num-batched-tokens", "32"]
    with subprocess.Popen([COMMAND, "serve", "demo/orbax", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if ready := re.match(r"Ready: (\S+)", line):
                    return ask(ready[1], question)
            sys.exit("error: The server ended before it was ready.")
        finally:
            server.kill()


def ask(url: str, question: str) -> str:
    body = {"model": "demo/orbax", "messages": [{"role": "user", "content": question}], "temperature": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        expect(demo().strip(), "The capital of France is Paris.")
        expect(served("What is 7+5?"), "7+5 is 12.")

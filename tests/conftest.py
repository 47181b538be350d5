"""Every test runs on eight CPU devices, set before JAX starts, and leaves the user's compilation cache alone."""

import functools
import gc
import io
import logging
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests import tiny

MAPPINGS = Path("/proc/self/maps")

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The models are tiny, so the time goes into compiling them. This halves it by turning off LLVM's passes, not XLA's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Tracing makes millions of small objects, which the default threshold would scan again and again.
gc.set_threshold(100_000)


def pytest_configure(config):
    """One compilation cache for the run, which workers and subprocesses inherit, unless one is named to outlive it."""
    if not hasattr(config, "workerinput"):
        if not (folder := os.environ.get("MINIMAX_JAX_TEST_CACHE")):
            folder = tempfile.mkdtemp(prefix="minimax-jax-tests-")
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


@pytest.fixture(autouse=True)
def _release_programs():
    """Tests share their programs until those hold too many memory mappings, of which a process may have 65,530."""
    yield
    import jax

    if not MAPPINGS.exists() or MAPPINGS.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one of `tiny.MODELS`, written once."""
    return functools.cache(lambda name: tiny.write_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def source(tmp_path):
    """A small Hugging Face folder for the test to spoil."""
    return tiny.write_checkpoint(tmp_path / "source", "m2", num_hidden_layers=1)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process, and return its exit status, stdout and stderr."""
    from minimax_jax import cli

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["minimax-jax", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        for package in cli.PACKAGES:
            for name in ("handlers", "propagate", "level"):
                monkeypatch.setattr(logging.getLogger(package), name, getattr(logging.getLogger(package), name))
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run

"""Every test runs on eight CPU devices, set before JAX starts, and leaves the user's compilation cache alone."""

import functools
import io
import logging
import os
import shutil
import signal
import sys
import tempfile

import pytest

from tests import tiny

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The models are tiny, so the time goes into compiling them. This halves it by turning off LLVM's passes, not XLA's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_configure(config):
    """One compilation cache for the run, which workers and subprocesses inherit, unless one is named to outlive it."""
    if not hasattr(config, "workerinput"):
        if not (folder := os.environ.get("MINIMAX_JAX_TEST_CACHE")):
            folder = tempfile.mkdtemp(prefix="minimax-jax-tests-")
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each CPU program holds hundreds of memory mappings, and a process may have only 65,530."""
    yield
    import jax

    jax.clear_caches()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one of `tiny.MODELS`, written once."""
    return functools.cache(lambda name: tiny.write_checkpoint(tmp_path_factory.mktemp(name), name))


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

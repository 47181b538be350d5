from tests.support import run_python

PROGRAM = """
import jax
from minimax_jax.runtime import enable_compilation_cache
enable_compilation_cache()
print(jax.jit(lambda x: 2 * x + 1)(20))
"""


def test_a_damaged_compiled_program_is_replaced(tmp_path):
    def run():
        done = run_python(
            "-c", PROGRAM, JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
        )
        assert done.stdout == "41\n", done.stderr
        return done.stderr

    run()
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:99])
    assert "will be replaced" in run()
    assert "cache" not in run()

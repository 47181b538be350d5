"""Every kernel compiles for an H100 at the released sizes and at their shards.

`python -m tests.kernels.test_h100 OP [PART OF A CASE'S NAME]` prints what they use.
"""

import dataclasses
import functools
import sys

import jax
import numpy as np

from benchmarks.gpu_check.cases import cases
from tests import h100


def compile_cases(op, part=""):
    gpu = jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), ("gpu",)), jax.P())
    found = {}
    for case in cases(op, "released") + cases(op, "shards"):
        if part not in case.name:
            continue
        shapes = jax.tree.map(lambda x: x.update(sharding=gpu), jax.eval_shape(case.arguments))
        jitted = jax.jit(functools.partial(case.function, kernels="pallas"), donate_argnums=case.in_place)
        report = h100.build(jitted, *shapes)
        memory = report.compiled.memory_analysis()
        found[case.name] = {
            "kernels": [dataclasses.asdict(kernel) for kernel in report.kernels],
            "arguments": memory.argument_size_in_bytes,
            "aliased": memory.alias_size_in_bytes,
            "temporaries": memory.temp_size_in_bytes,
        }
    return found


if __name__ == "__main__":
    for name, result in h100.isolated(compile_cases, *sys.argv[1:]).items():
        print(name, *result.pop("kernels"), result, sep="\n  ")

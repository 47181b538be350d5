from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.verify.run import run_checks


def settings(kv_cache_dtype="auto", max_model_len=None, **options):
    limits = Limits(kv_cache_dtype=kv_cache_dtype, max_model_len=max_model_len, max_num_seqs=2)
    return LoadOptions(**{"dtype": "bfloat16", "tensor_parallel_size": 1} | options), limits


def verify(folder, *, tokens=48, layers=None, against_transformers=False, **options):
    return run_checks(
        folder, *settings(**options), tokens=tokens, layers=layers, against_transformers=against_transformers
    )


def row(report, name):
    return next(check for check in report.checks if check.name == name)


def findings(report):
    return "\n".join(f"{check.name}: {check.verdict}: {check.finding}" for check in report.checks)

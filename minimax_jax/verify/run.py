"""A whole verification: which runs are made, in what order, and what is asked of each."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp

from convert.config.model import Mixer
from convert.io.files import StrPath, is_bucket
from convert.lora.peft import is_peft
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.engine.sizing import DoesNotFit
from minimax_jax.errors import InputError, check_integer
from minimax_jax.loading.prepare import PreparedModel, prepare
from minimax_jax.runtime import request_memory_pool
from minimax_jax.verify.checks import comparisons, outside, rules
from minimax_jax.verify.checks.limits import tolerance
from minimax_jax.verify.checks.round_trip import check_cache
from minimax_jax.verify.metrics import Errors
from minimax_jax.verify.recording import Choices, Positions
from minimax_jax.verify.report import Check, Report
from minimax_jax.verify.text import LEAST_TOKENS, make_tokens
from minimax_jax.verify.trace import Feeder, Tokens, Trace, recorded_positions, run_whole
from minimax_jax.verify.variants import as_asked, in_float32, load_alone, with_options
from pallas_kernels.attention import KVPages

logger = logging.getLogger(__name__)

Runs = dict[str, Trace]
PHASES = {"prefill": False, "decode": True}


def run_checks(
    path: StrPath,
    options: LoadOptions,
    engine: Limits,
    *,
    tokens: int | None = None,
    text: str | None = None,
    layers: int | None = None,
    against_transformers: bool = False,
) -> Report:
    """Compare the settings asked for with a float32 XLA run of the same weights, holding one model at a time."""
    for name, value, least in [("--tokens", tokens, LEAST_TOKENS), ("--layers", layers, 1)]:
        if value is not None:
            check_integer(name, value, least=least)
    if against_transformers:
        outside.check_available(options)
    request_memory_pool(engine.gpu_memory_utilization)
    if against_transformers and (is_bucket(path) or is_peft(Path(path).expanduser())):
        raise InputError(f"transformers is given only a model's own folder. Export {path}, and verify that.")
    prepared = prepare(path, dataclasses.replace(options, language_model_only=True), layers=layers)
    config = prepared.source.config
    if layers and layers > config.num_layers:
        raise InputError(f"--layers is {layers}, but the model has only {config.num_layers}.")
    exact, mixers = in_float32(prepared, engine), config.mixers[:layers]
    if against_transformers:
        outside.check_supported(config)
    ids = make_tokens(config, prepared.tokenizer, text, tokens)
    asked = as_asked(prepared, engine, len(ids))
    positions = recorded_positions(config, len(mixers), len(ids))

    logger.info("Running the float32 reference")
    reference = run_whole(load_alone(exact)[0], ids, positions)
    job = _Job(mixers, ids, positions, reference.choices)
    runs, direct, cache_dtype = job.run_asked(asked)
    errors = job.compare(runs, dict.fromkeys(PHASES, reference))
    options = asked.options
    limits = tolerance(
        options.dtype, cache_dtype or options.dtype, jnp.float8_e4m3fn if options.fp8_activations else jnp.float32
    )
    checks = [
        *(comparisons.check_phase(phase, errors[phase], limits) for phase in PHASES),
        comparisons.check_drift(errors),
        comparisons.check_layers(errors, mixers, limits),
        comparisons.check_routing(runs, reference, limits),
        comparisons.check_blocks(runs, reference, limits),
        *direct,
        *job.check_twins(asked, runs, reference),
    ]
    if against_transformers:
        checks.append(outside.check(asked, ids, job.positions, reference))
    else:
        checks.append(Check.skipped("transformers", "add --against transformers"))
    settings = {
        "model": os.fspath(path),
        "layers": len(mixers),
        "depth": config.num_layers,
        "tokens": len(ids),
        "dtype": jnp.dtype(options.dtype).name,
        "kv_cache_dtype": cache_dtype and cache_dtype.name,
        "kernels": options.kernels,
        "fp8_activations": options.fp8_activations,
        "load_format": options.load_format,
        "data_parallel_size": options.data_parallel_size,
        "tensor_parallel_size": options.tensor_parallel_size,
        "expert_parallel_size": options.expert_parallel_size,
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
    }
    return Report(settings, errors, checks)


@dataclass(frozen=True)
class _Job:
    """One text, run under several settings. Each model lives only as long as the method that loads it."""

    mixers: tuple[Mixer, ...]
    tokens: Tokens
    positions: Positions
    replay: Choices

    def run_asked(self, asked: PreparedModel) -> tuple[Runs, list[Check], jnp.dtype | None]:
        """The runs, the checks that need this model itself, and the format of its KV cache if it has one."""
        model, capacity = load_alone(asked)
        feeder, runs, states = Feeder(model, capacity, self.tokens, self.positions, self.replay), {}, {}
        for phase, decode in PHASES.items():
            logger.info("Running %s over %d tokens", phase, len(self.tokens))
            runs[phase] = feeder.run(decode=decode)
            states[phase] = rules.states_of(feeder.caches, feeder.slot)
        left = jax.eval_shape(lambda x: x, feeder.caches)
        checks = [
            rules.check_decay(feeder, model.config),
            rules.check_state(states),
            rules.check_router(runs, asked),
            rules.check_logits(runs),
            check_cache(model, left, capacity.kv_dtype),
        ]
        return runs, checks, capacity.kv_dtype if any(isinstance(each, KVPages) for each in left) else None

    def check_twins(self, asked: PreparedModel, runs: Runs, reference: Trace) -> list[Check]:
        """Take away the kernels, and then the mesh, so that each comparison has one cause."""

        def check(name: str, twin: str, ours: Runs, plainer: Runs) -> Check:
            own_errors = [self.compare(each, dict.fromkeys(PHASES, reference)) for each in (ours, plainer)]
            return comparisons.check_twin(name, twin, self.compare(ours, plainer), own_errors, self.mixers)

        pallas, xla = Check.skipped("pallas", "every op uses XLA"), runs
        if asked.options.kernels != "xla":
            xla = self._run("with XLA for every op", with_options(asked, kernels="xla"))
            # Where "auto" took no kernel, this would compare a program with itself.
            if any((runs[phase].logits != xla[phase].logits).any() for phase in PHASES):
                pallas = check("pallas", "XLA", runs, xla)

        if asked.options.tensor_parallel_size == asked.options.data_parallel_size == 1:
            return [pallas, Check.skipped("sharding", "the model is on one device")]
        try:
            alone = self._run(
                "on one device",
                with_options(
                    asked, kernels="xla", data_parallel_size=1, tensor_parallel_size=1, expert_parallel_size=1
                ),
            )
        except DoesNotFit:
            return [pallas, Check.skipped("sharding", "one device cannot hold the model; take fewer with --layers")]
        return [pallas, check("sharding", "one device", xla, alone)]

    def compare(self, actual: Runs, expected: Runs) -> dict[str, Errors]:
        return {phase: Errors.between(actual[phase], expected[phase], self.positions) for phase in PHASES}

    def _run(self, how: str, variant: PreparedModel) -> Runs:
        logger.info("Running again %s", how)
        feeder = Feeder(*load_alone(variant), self.tokens, self.positions, self.replay)
        return {phase: feeder.run(decode=decode) for phase, decode in PHASES.items()}

"""The comparison with transformers. Only `transformers_model` needs torch, and it is imported when it is wanted."""

import importlib.util
import logging

import numpy as np

from convert.checkpoint import Checkpoint
from convert.config.model import ModelConfig
from minimax_jax.config.engine import LoadOptions
from minimax_jax.errors import InputError
from minimax_jax.loading.prepare import PreparedModel
from minimax_jax.verify.checks.comparisons import check_transformers
from minimax_jax.verify.metrics import Errors
from minimax_jax.verify.recording import Positions
from minimax_jax.verify.report import Check
from minimax_jax.verify.trace import Tokens, Trace

logger = logging.getLogger(__name__)

MOST_TOKENS = 4096
"""transformers holds a score for every pair of tokens. This is still twice M3's budget of blocks."""


def check_available(options: LoadOptions) -> None:
    if options.load_format == "dummy":
        raise InputError("--against transformers needs a checkpoint's own weights. Leave out --load-format dummy.")
    if importlib.util.find_spec("torch") is None:
        raise InputError("--against transformers needs torch. Run `pip install torch`; the CPU build is enough.")


def check_supported(config: ModelConfig) -> None:
    lacks = {
        "a hybrid block with postnorm off": config.router == "softmax" and not config.post_norm,
        "a sparse_init_block above 0": config.sparse and config.sparse.init_blocks,
    }
    for feature, needed in lacks.items():
        if needed:
            raise InputError(f"This model has {feature}, which transformers cannot run. Leave out --against.")


def check(prepared: PreparedModel, tokens: Tokens, positions: Positions, reference: Trace) -> Check:
    """Our float32 run against theirs. This is the one check that sees a fault which all of our runs share."""
    from minimax_jax.verify import transformers_model

    mixers = prepared.source.config.mixers[: prepared.layers]
    assert isinstance(prepared.source, Checkpoint)
    logger.info("Running transformers in float32, on the CPU")
    model = transformers_model.load_model(prepared.source.folder, layers=len(mixers))
    theirs = transformers_model.trace(model, tokens[:MOST_TOKENS], positions[: np.searchsorted(positions, MOST_TOKENS)])
    errors = Errors.between(reference, theirs, positions)
    return check_transformers(errors, mixers, transformers_model.VERSION)

"""From the chunks of a step to its arrays."""

from typing import Any

import numpy as np

from minimax_jax.config.sampling import SamplingParams
from minimax_jax.engine.sampler import Options, Penalties
from minimax_jax.engine.sequence import Chunk
from minimax_jax.engine.worker import steps
from minimax_jax.engine.worker.buckets import Bucket


def pack(chunks: list[Chunk], bucket: Bucket, table_width: int) -> steps.Inputs:
    """The arrays of one step. Padding rows are empty and greedy, so they switch on no part of the sampler."""

    def column(values: list[Any], dtype: type, padding: Any = 0, size: int = bucket.rows) -> Any:
        return np.array(values + [padding] * (size - len(values)), dtype)

    params = [chunk.sequence.params for chunk in chunks]
    tokens = [token for each in chunks for token in each.sequence.tokens[each.start : each.end] or [steps.LATEST]]
    lengths = column([chunk.length for chunk in chunks], np.int32)
    starts: Any = np.arange(bucket.rows) if bucket.decode else np.cumsum(lengths) - lengths
    page_table: Any = np.zeros((bucket.rows, table_width), np.int32)
    for row, chunk in enumerate(chunks):
        page_table[row, : len(chunk.sequence.pages)] = chunk.sequence.pages
    return steps.Inputs(
        tokens=column(tokens, np.int32, size=bucket.tokens),
        starts=starts.astype(np.int32),
        lengths=lengths,
        context=column([chunk.start for chunk in chunks], np.int32),
        page_table=page_table,
        slots=column([chunk.sequence.slot for chunk in chunks], np.int32),
        sources=column([chunk.source for chunk in chunks], np.int32),
        targets=column([chunk.target for chunk in chunks], np.int32),
        keys=column([chunk.sequence.key for chunk in chunks], np.uint32, (0, 0)),
        options=Options(
            temperature=column([p.temperature for p in params], np.float32),
            top_p=column([p.top_p for p in params], np.float32, 1),
            top_k=column([p.top_k for p in params], np.int32),
            min_p=column([p.min_p for p in params], np.float32),
        ),
        penalties=Penalties(
            presence=column([p.presence_penalty for p in params], np.float32),
            frequency=column([p.frequency_penalty for p in params], np.float32),
            repetition=column([p.repetition_penalty for p in params], np.float32, 1),
        ),
        penalized=column([chunk.emits and has_penalty(chunk.sequence.params) for chunk in chunks], bool),
        constrained=column([chunk.constrained for chunk in chunks], bool),
        scored=column([bool(chunk.sequence.unscored(chunk.end)) for chunk in chunks], bool),
        wants_logprobs=column([any(p.logprobs is not None for p in params)], bool, size=1).reshape(()),
    )


def has_penalty(params: SamplingParams) -> bool:
    return (params.presence_penalty, params.frequency_penalty, params.repetition_penalty) != (0, 0, 1)

"""Images and video for the functional layer and for training: their embeddings, laid out beside their tokens."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from minimax_jax.config.media import MediaOptions
from minimax_jax.errors import check_token_ids
from minimax_jax.model.meshes import on_own_mesh
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.vision import Vision
from minimax_jax.multimodal.parts import listed_parts
from minimax_jax.multimodal.processor import Processor
from minimax_jax.multimodal.segments import Placeholder, Segment
from minimax_jax.tokenizer import Tokenizer


@on_own_mesh
def embed_media(
    model: MiniMax,
    tokenizer: Any,
    prompt: str | Sequence[int],
    multi_modal_data: Mapping[str, Any],
    **mm_processor_kwargs: Any,
) -> tuple[Int32[Array, " length"], Float[Array, "length hidden"]]:
    """A prompt's tokens with its placeholders expanded, and the embeddings to pass with them as `media`.

    `tokenizer` is the model's, from transformers. Rows of text get zeros, so both can be padded and cut alike.
    """
    if not isinstance(prompt, str):
        check_token_ids("prompt", prompt, ndim=1, vocab_size=model.config.vocab_size)
    own, given = Tokenizer(tokenizer), prompt if isinstance(prompt, str) else np.asarray(prompt).tolist()
    processor = Processor(model.config, own, MediaOptions(), model.config.max_positions or 2**31)
    tokens, placeholders = processor.process(given, listed_parts(multi_modal_data), own.encode, mm_processor_kwargs)
    media = np.zeros((len(tokens), model.config.hidden_size), model.dtype)
    fill(media, model.vision, placeholders)
    return jnp.asarray(tokens, jnp.int32), jnp.asarray(media)


def fill(media: Float[np.ndarray, "length hidden"], vision: Vision | None, placeholders: Sequence[Placeholder]) -> None:
    @functools.lru_cache(maxsize=1)
    def embed(segment: Segment) -> np.ndarray:
        assert vision is not None
        return np.asarray(vision(*segment.patches()))

    for start, length, segment, first in placeholders:
        media[start : start + length] = embed(segment)[first : first + length]

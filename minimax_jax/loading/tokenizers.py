"""Which tokenizer and chat template a model is used with."""

import logging
import os
from pathlib import Path

from convert.hf.hub import locate_settings
from convert.io.files import StrPath
from minimax_jax.config.engine import SourceOptions
from minimax_jax.errors import InputError
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.weights import Source
from minimax_jax.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def choose_tokenizer(source: Source, options: SourceOptions, of_bytes: bool = True) -> Tokenizer | None:
    """With `of_bytes`, random weights that have none get one."""
    folder = source.folder if options.tokenizer is None else locate_settings(options.tokenizer)
    tokenizer = Tokenizer.find(folder) if folder else None
    if tokenizer is None and options.tokenizer is not None:
        raise InputError(f"{options.tokenizer} has no tokenizer.json. Give a folder or a Hub id that has one.")
    if tokenizer is None and of_bytes and isinstance(source, RandomWeights) and source.config.vocab_size >= 256:
        logger.info("The model has no tokenizer, so each byte of text is one token")
        tokenizer = Tokenizer.of_bytes()
    if options.chat_template is not None:
        if tokenizer is None:
            raise InputError("chat_template needs a tokenizer, and this checkpoint has none. Give `tokenizer` too.")
        tokenizer.pretrained.chat_template = read_template(options.chat_template)
    return tokenizer


def read_template(given: StrPath) -> str:
    """As in vLLM, it is a template if it has Jinja's braces, and otherwise the name of a file."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(os.path.expanduser(given)).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"chat_template must be a Jinja template or a UTF-8 file of one: {error}") from error

"""The two trained models that the demo runs, with the released head shape."""

import logging
import tempfile
from pathlib import Path

from convert import CheckpointError
from convert.padding import pad_checkpoint
from convert.restate import restate_llama
from minimax_jax.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_HYBRID = Path(__file__).parent / "small_hybrid"


def write_model(destination: Path, *, offline: bool, revision: str | None) -> Path:
    with tempfile.TemporaryDirectory(prefix="minimax-jax-") as unpadded:
        source = None if offline else _restate(Path(unpadded, "hf"), revision)
        return pad_checkpoint(source or _small_hybrid(), destination)


def _restate(destination: Path, revision: str | None) -> Path | None:
    """SmolLM2 as an M2 checkpoint, or None if the Hub does not give a sound copy of it."""
    logger.info(
        "No released MiniMax model is small, so this demo runs %s (270 MB), restated exactly as a MiniMax-M2 "
        "checkpoint with three experts and M2's head shape. The code is what runs M2; the answers are SmolLM2's.",
        SOURCE,
    )
    try:
        tokenizer = Tokenizer.find(restate_llama(SOURCE, destination, revision=revision))
        if tokenizer is None or not tokenizer.pretrained.chat_template:
            raise CheckpointError("It came with no tokenizer, or no chat template.")
    except CheckpointError as error:
        logger.warning("%s could not be fetched, so the demo goes on as with --offline. %s", SOURCE, error)
        return None
    return destination


def _small_hybrid() -> Path:
    logger.info(
        "This is the package's own hybrid, with M1's layers and head shape and a million trained weights. It knows "
        "only a dozen capitals, sums of two digits, and one kind of story. "
        'It also has recall: say "A7 K3" and then "Which seat in K?"'
    )
    return SMALL_HYBRID

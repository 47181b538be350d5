"""The small files of a Hugging Face folder, which a converted one keeps under the same names."""

import os
from pathlib import Path
from typing import Any

from convert.config.generation import GENERATION_FILE
from convert.errors import CheckpointError
from convert.io.files import read_file, read_json

CONFIG_FILE = "config.json"
COMPANION_FILES = (
    GENERATION_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
"""What travels with the config and the weights, where the source has it."""


def read_raw_config(folder: Path) -> dict[str, Any]:
    if not os.path.lexists(folder / CONFIG_FILE):
        raise CheckpointError(f"{folder} has no {CONFIG_FILE}. Give the folder of a Hugging Face or converted model.")
    return read_json(folder / CONFIG_FILE)


def read_companions(folder: Path) -> dict[str, bytes]:
    """The tokenizer, the chat template and the other settings."""
    return {name: read_file(folder / name) for name in COMPANION_FILES if os.path.lexists(folder / name)}

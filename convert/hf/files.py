"""The small files of a Hugging Face folder, which a converted one keeps under the same names."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convert.config.dialects import parse_config
from convert.config.generation import GENERATION_FILE
from convert.config.model import ModelConfig
from convert.config.quantization import QUANTIZATION_FILES
from convert.errors import CheckpointError
from convert.io.files import encode_json, read_file, read_json

CONFIG_FILE = "config.json"
COMPANION_FILES = (
    GENERATION_FILE,
    *QUANTIZATION_FILES,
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


def read_config(folder: Path) -> ModelConfig:
    beside = {name: read_json(folder / name) for name in QUANTIZATION_FILES if os.path.lexists(folder / name)}
    return parse_config(read_raw_config(folder), beside)


def with_quantization(files: Mapping[str, bytes], settings: Mapping[str, Any] | None) -> dict[str, bytes]:
    """A checkpoint's small files, with these settings in place of all that they said of quantization."""
    raw, kept = json.loads(files[CONFIG_FILE]), {name: files[name] for name in files if name not in QUANTIZATION_FILES}
    removed = [section.pop("quantization_config", None) for section in (raw, raw.get("text_config") or {})]
    if settings:
        raw["quantization_config"] = settings
    return kept | {CONFIG_FILE: encode_json(raw)} if settings or any(removed) else kept


def read_companions(folder: Path) -> dict[str, bytes]:
    """The tokenizer, the chat template and the other settings."""
    return {name: read_file(folder / name) for name in COMPANION_FILES if os.path.lexists(folder / name)}

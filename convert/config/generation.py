"""The sampling defaults and stop tokens that a checkpoint recommends."""

import os
from dataclasses import dataclass
from pathlib import Path

from convert.config.json_object import JsonObject, is_whole
from convert.io.files import read_json

GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """What `generation_config.json` says, with None wherever it is silent."""

    stop_token_ids: tuple[int, ...] = ()
    """Never taken from `config.json`, where re-saved copies of the releases have a wrong one."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_generation_config(folder: Path) -> GenerationConfig:
    if not os.path.lexists(folder / GENERATION_FILE):
        return GenerationConfig()
    settings = JsonObject(read_json(folder / GENERATION_FILE), GENERATION_FILE)

    stop = settings.get("eos_token_id", [])
    stops = stop if isinstance(stop, list) else [stop]
    if not all(is_whole(token, 0) for token in stops):
        raise settings.invalid("eos_token_id", "must be a token id or a list of them")
    temperature = settings.number("temperature", low=0) if "temperature" in settings else None

    return GenerationConfig(
        stop_token_ids=tuple(map(int, stops)),
        temperature=temperature if settings.flag("do_sample", True) else 0.0,
        top_p=settings.number("top_p", low=0, high=1) if "top_p" in settings else None,
        top_k=settings.integer("top_k", minimum=-1) if "top_k" in settings else None,
        min_p=settings.number("min_p", low=0, high=1) if "min_p" in settings else None,
        repetition_penalty=settings.positive("repetition_penalty") if "repetition_penalty" in settings else None,
    )

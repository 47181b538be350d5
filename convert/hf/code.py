"""The Python files that a checkpoint's `auto_map` names. They travel with it for other programs, and never run here."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from convert.hf.files import COMPANION_FILES, CONFIG_FILE, read_companions
from convert.io.files import encode_json, read_file

_CONFIGS = tuple(name for name in (CONFIG_FILE, *COMPANION_FILES) if name.endswith("config.json"))
_CLASS = re.compile(r"(\w+)\.\w+", re.ASCII)
_SIBLING = re.compile(rb"^[ \t]*from[ \t]+\.[ \t]*(?:import[ \t]+)?(\w+)", re.MULTILINE)

logger = logging.getLogger(__name__)


def read_small_files(folder: Path) -> dict[str, bytes]:
    """All that travels with the weights."""
    return {CONFIG_FILE: read_file(folder / CONFIG_FILE), **read_companions(folder), **read_code(folder)}


def read_code(folder: Path, fetch: Callable[[list[str]], object] = len) -> dict[str, bytes]:
    """Those that are there, with the files that they import. `fetch` is told each name before it is looked for."""
    configs = (_parse(read_file(folder / name)) for name in _CONFIGS if os.path.lexists(folder / name))
    wanted = {file for config in configs for entry in _auto_map(config).values() for file in _files(entry)}
    seen, found = set[str](), dict[str, bytes]()
    while names := sorted(wanted - seen):
        fetch(names)
        seen.update(names)
        found |= {name: read_file(folder / name) for name in names if os.path.lexists(folder / name)}
        wanted |= {f"{module.decode()}.py" for code in found.values() for module in _SIBLING.findall(code)}
    return found


def without_missing_code(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A checkpoint's small files, with no `auto_map` entry whose file is not among them."""
    mended = dict(files)
    for name in files.keys() & _CONFIGS:
        entries = _auto_map(config := _parse(files[name]))
        if broken := [key for key, entry in entries.items() if set(_files(entry)) - files.keys()]:
            logger.warning("The checkpoint lacks the code for %s, so its %s will not name that.", broken[0], name)
            config["auto_map"] = {key: entry for key, entry in entries.items() if key not in broken}
            mended[name] = encode_json({key: value for key, value in config.items() if key != "auto_map" or value})
    return mended


def _parse(contents: bytes) -> dict[str, Any]:
    """Whoever needs a file that is not valid will say so."""
    try:
        return {**json.loads(contents)}
    except (TypeError, ValueError):
        return {}


def _auto_map(config: Mapping[str, Any]) -> dict[str, Any]:
    return entries if isinstance(entries := config.get("auto_map"), dict) else {}


def _files(entry: Any) -> Iterator[str]:
    """A tokenizer's entry is a list. A class in another repository needs no file here."""
    for reference in entry if isinstance(entry, list) else [entry]:
        if match := _CLASS.fullmatch(str(reference)):
            yield f"{match[1]}.py"

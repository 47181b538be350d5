"""The reference material that may lie beside the repository: released configs, templates and samples."""

from pathlib import Path

import pytest


def shared(relative: str) -> Path:
    """The path of a file in `../shared`. Skips the test if it is not there."""
    path = Path(__file__).resolve().parents[2] / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path

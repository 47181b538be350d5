"""Writes the logits in tests/data with transformers in float32. Needs torch.

Run it from the repository's root: python -m scripts.make_references
"""

import tempfile
from pathlib import Path

import numpy as np

from tests import tiny, transformers_reference

TOKENS = np.random.RandomState(1).randint(0, 256, 150).astype(np.int32)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        logits = {
            name: transformers_reference.logits(tiny.write_checkpoint(Path(scratch, name), name), TOKENS)
            for name in tiny.MODELS
        }
        stored = tiny.write_checkpoint(Path(scratch, "format-1"), "hybrid", **tiny.FORMAT_1)
        logits["format-1"] = transformers_reference.logits(stored, TOKENS)
    np.testing.assert_array_equal(logits.pop("hybrid-hf"), logits["hybrid"])
    for name, values in logits.items():
        np.savez_compressed(tiny.DATA / f"{name}.npz", tokens=TOKENS, logits=values)


if __name__ == "__main__":
    main()

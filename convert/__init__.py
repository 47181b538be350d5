"""MiniMax checkpoints as files: reading Hugging Face's layout, and writing and reading Orbax."""

from convert.checkpoint import open_checkpoint
from convert.config import ModelConfig
from convert.errors import CheckpointError

__all__ = ["CheckpointError", "ModelConfig", "open_checkpoint"]

"""MiniMax checkpoints as files: reading Hugging Face's layout, and writing and reading Orbax."""

from convert.checkpoint import open_checkpoint
from convert.config import ModelConfig
from convert.conversion import convert_checkpoint
from convert.errors import CheckpointError

__all__ = ["CheckpointError", "ModelConfig", "convert_checkpoint", "open_checkpoint"]

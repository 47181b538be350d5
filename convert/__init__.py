"""MiniMax checkpoints as files: reading Hugging Face's layout, and writing and reading Orbax."""

from convert.checkpoint import open_checkpoint
from convert.config import ModelConfig
from convert.conversion import ConversionPlan, convert_checkpoint, plan_conversion
from convert.errors import CheckpointError
from convert.integrity import check_checkpoint

__all__ = [
    "CheckpointError",
    "ConversionPlan",
    "ModelConfig",
    "check_checkpoint",
    "convert_checkpoint",
    "open_checkpoint",
    "plan_conversion",
]

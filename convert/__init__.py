"""MiniMax checkpoints as files: from Hugging Face's layout to Orbax, and back."""

from convert.checkpoint import open_checkpoint
from convert.config.model import ModelConfig
from convert.conversion import ConversionPlan, convert_checkpoint, plan_conversion
from convert.errors import CheckpointError
from convert.export import export_checkpoint
from convert.integrity import check_checkpoint

__all__ = [
    "CheckpointError",
    "ConversionPlan",
    "ModelConfig",
    "check_checkpoint",
    "convert_checkpoint",
    "export_checkpoint",
    "open_checkpoint",
    "plan_conversion",
]

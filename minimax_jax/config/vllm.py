"""Options that vLLM's scripts and commands give, and that this engine has no need of."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from minimax_jax.config.declaring import Options, option

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class VllmOptions(Options):
    """None of them could change a reply. Each one's help is the reason, which the log gives too."""

    title = "Taken from vLLM, and not needed"
    trust_remote_code: bool = option(False, "A checkpoint's code is never run.")
    enforce_eager: bool = option(False, "Every step is compiled.")
    compilation_config: Any = option(None, "XLA makes the CUDA graphs.")
    attention_backend: str | None = option(None, "The option `kernels` chooses them.")
    block_size: int | None = option(None, "A page always has 128 tokens.")
    enable_expert_parallel: bool = option(False, "Experts are split over the devices by default.")
    enable_chunked_prefill: bool = option(False, "Prompts are always fed in chunks.")
    disable_hybrid_kv_cache_manager: bool = option(False, "All layers share one page table.")
    distributed_executor_backend: str | None = option(None, "One process drives all of a host's devices.")
    swap_space: float | None = option(None, "A preempted sequence is recomputed.")
    mm_encoder_tp_mode: str | None = option(None, "The vision tower is split as the model is.")

    def log(self) -> None:
        for field in dataclasses.fields(self):
            if getattr(self, field.name) not in (None, False):
                logger.info("%s is not needed. %s", field.name, field.metadata["help"])

"""Several processes sharing one model. Process 0 alone schedules, and tells the others which program to run next."""

from minimax_jax.distributed.group import ALONE, Hosts
from minimax_jax.distributed.joining import join

__all__ = ["ALONE", "Hosts", "join"]

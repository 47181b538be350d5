"""What a protocol's handlers are given."""

from dataclasses import dataclass

from minimax_jax.config.engine import ServerOptions
from minimax_jax.engine.requests import Requests
from minimax_jax.server.jobs import Dispatcher


@dataclass(frozen=True)
class Backend:
    """A model that is ready."""

    name: str
    options: ServerOptions
    max_model_len: int
    requests: Requests
    token_bytes: list[bytes]
    dispatcher: Dispatcher

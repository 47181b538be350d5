"""What a protocol's handlers are given."""

from dataclasses import dataclass

from minimax_jax.engine.requests import Requests
from minimax_jax.server.jobs import Dispatcher
from minimax_jax.structured.matcher import GrammarCompiler


@dataclass(frozen=True)
class Backend:
    """A model that is ready."""

    name: str
    max_model_len: int
    requests: Requests
    grammars: GrammarCompiler
    dispatcher: Dispatcher

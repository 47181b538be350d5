"""The `serve` command."""

import importlib.util
from typing import Annotated

import typer

from minimax_jax.cli.options import Flags, Given, HostFlags, Model, expand_flags
from minimax_jax.config.engine import Limits, LoadOptions, RequestOptions, ServerOptions
from minimax_jax.errors import InputError
from minimax_jax.llm import LLM

NEEDS = ("fastapi", "llguidance", "prometheus_client", "uvicorn")

ServerFlags = Annotated[Given, Flags(ServerOptions)]
EngineFlags = Annotated[Given, Flags(LoadOptions, Limits, RequestOptions)]


class _Served(LLM):
    def _check_before_loading(self) -> None:
        self._requests.need_tokenizer()

    def _compiles_ahead(self) -> bool:
        return True


@expand_flags
def serve(model: Model, server: ServerFlags, engine: EngineFlags, hosts: HostFlags) -> None:
    """Serve a model over OpenAI's protocol."""
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        raise InputError(f"serve needs {', '.join(missing)}. Install minimax-jax[serve].")
    from minimax_jax.server import serving

    def load() -> LLM:
        return _Served(model, **engine, **hosts)

    if hosts.get("process_id"):
        llm = load()
        # A job's manager signals every host at once, and process 0 needs the others to finish its requests.
        serving.on_first_signal(lambda: None)
        return llm.follow()
    options = ServerOptions(**server)
    if not serving.serve(load, options.served_model_name or model, options):
        raise typer.Exit(1)

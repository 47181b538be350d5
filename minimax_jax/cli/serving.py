"""The `serve` command."""

import importlib.util
from dataclasses import dataclass
from typing import Annotated

import typer

from minimax_jax.cli.options import EngineFlags, HostFlags, Model, engine_flag, expand_flags
from minimax_jax.engine.sizing import Limits
from minimax_jax.errors import InputError
from minimax_jax.llm import LLM

NEEDS = ("fastapi", "llguidance", "prometheus_client", "uvicorn")


@dataclass(frozen=True)
class ServeFlags(EngineFlags):
    max_num_seqs: Annotated[int, engine_flag("Sequences that run at once.", True)] = Limits.max_num_seqs
    seed: Annotated[int | None, engine_flag("Seeds the requests that have no seed of their own.")] = None


class _WithTokenizer(LLM):
    def _check_before_loading(self) -> None:
        self._requests.need_tokenizer()


@expand_flags
def serve(
    model: Model,
    engine: ServeFlags,
    hosts: HostFlags,
    host: Annotated[str, typer.Option(help="The address to listen at.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(help="Ask clients for this key.", envvar="MINIMAX_JAX_API_KEY")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name.", show_default="MODEL")] = None,
    max_queued: Annotated[int, typer.Option(help="Sequences that may wait, beyond those that can run.")] = 1024,
    max_request_bytes: Annotated[int, typer.Option(help="The largest request.")] = 2**25,
) -> None:
    """Serve a model over OpenAI's protocol."""
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        raise InputError(f"serve needs {', '.join(missing)}. Install minimax-jax[serve].")
    from minimax_jax.server import serving

    def load() -> LLM:
        return _WithTokenizer(model, **engine.given(), **hosts.given())

    if hosts.process_id:
        llm = load()
        # A job's manager signals every host at once, and process 0 needs the others to finish its requests.
        serving.on_first_signal(lambda: None)
        return llm.follow()
    settings = serving.Settings(
        name=served_model_name or model, api_key=api_key, max_queued=max_queued, max_request_bytes=max_request_bytes
    )
    if not serving.serve(load, host, port, settings):
        raise typer.Exit(1)

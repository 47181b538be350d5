"""The `serve` command."""

import importlib.util
import logging
from typing import Annotated, Any

import typer

from minimax_jax.chat.formats import detect_format
from minimax_jax.cli.options import Flags, Given, HostFlags, Model, expand_flags
from minimax_jax.config.engine import PARSERS, Limits, LoadOptions, RequestOptions, ServerOptions, SourceOptions
from minimax_jax.config.media import MediaOptions
from minimax_jax.config.speculation import SpeculationOptions
from minimax_jax.config.vllm import VllmOptions
from minimax_jax.errors import InputError
from minimax_jax.llm import LLM

NEEDS = ("fastapi", "prometheus_client", "uvicorn")

logger = logging.getLogger(__name__)

ServerFlags = Annotated[Given, Flags(ServerOptions)]
EngineFlags = Annotated[
    Given, Flags(LoadOptions, SourceOptions, Limits, MediaOptions, SpeculationOptions, RequestOptions, VllmOptions)
]


class _Served(LLM):
    def __init__(self, model: str, server: ServerOptions, **options: Any) -> None:
        self._server = server
        super().__init__(model, **options)

    def _check_before_loading(self) -> int:
        format = detect_format(str(self._requests.need_tokenizer().pretrained.chat_template))
        for parser in filter(None, (self._server.tool_call_parser, self._server.reasoning_parser)):
            if PARSERS[parser] != format.name:
                raise InputError(
                    f"{parser} reads {PARSERS[parser]}'s replies, but this model's chat template is {format.name}. "
                    "Leave the flag out."
                )
        if self._server.enable_auto_tool_choice:
            logger.info("enable_auto_tool_choice is not needed. Calls are always read.")
        if settings := self._server.chat_template_kwargs:
            self._requests.template.render([{"role": "user", "content": "Hi"}], **settings)
        return 0

    def _compiles_ahead(self) -> bool:
        return True


@expand_flags
def serve(
    server: ServerFlags,
    engine: EngineFlags,
    hosts: HostFlags,
    model: Model = "",
    named: Annotated[str, typer.Option("--model", help="MODEL, as a flag.", show_default=False)] = "",
) -> None:
    """Serve a model over OpenAI's and Anthropic's protocols."""
    if bool(model) == bool(named):
        raise InputError("Give the model once: `minimax-jax serve MODEL`.")
    model, options = model or named, ServerOptions(**server)
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        raise InputError(f"serve needs {', '.join(missing)}. Install minimax-jax[serve].")
    from minimax_jax.server import serving

    def load() -> LLM:
        return _Served(model, options, **engine, **hosts)

    if hosts.get("process_id"):
        llm = load()
        # A job's manager signals every host at once, and process 0 needs the others to finish its requests.
        serving.on_first_signal(lambda: None)
        return llm.follow()
    if not serving.serve(load, options.served_model_name or model, options):
        raise typer.Exit(1)

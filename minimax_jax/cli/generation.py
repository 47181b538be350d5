"""The `generate` and `chat` commands."""

import contextlib
import dataclasses
import itertools
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from minimax_jax.chat.parser import Part
from minimax_jax.cli.options import EngineFlags, Given, HostFlags, Model, SamplingFlags, SourceFlags, expand_flags
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.errors import InputError
from minimax_jax.llm import LLM
from minimax_jax.multimodal.parts import path_or_url

logger = logging.getLogger(__name__)

_HELP = """/image     with a file, adds that picture to the next message
/clear     forgets the conversation
/exit      leaves, as Ctrl-D does
Ctrl-C     stops a reply, or drops what you have typed
Alt-Enter  starts a new line in a message
Up, Down   bring back earlier messages"""

Conversation = list[dict[str, Any]]
Request = str | dict[str, Any] | Conversation
System = Annotated[str | None, typer.Option(help="A system message.", show_default=False)]


@expand_flags
def generate(
    model: Model,
    engine: EngineFlags,
    files: SourceFlags,
    sampling: SamplingFlags,
    hosts: HostFlags,
    prompt: Annotated[
        str, typer.Option(help="The user's message, or - to read it from stdin.", show_default=False)
    ] = "",
    system: System = None,
    image: Annotated[
        list[str] | None, typer.Option(help="A picture's file, for M3. May repeat.", show_default=False)
    ] = None,
    video: Annotated[list[str] | None, typer.Option(help="A video's file. May repeat.", show_default=False)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
) -> None:
    """Stream the reply to one prompt."""
    if hosts.get("process_id"):
        return LLM(model, **engine, **files, **hosts).follow()
    prompt = sys.stdin.read().removeprefix("\ufeff") if prompt == "-" else prompt
    check_prompt(prompt)
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off. Use one or the other.")
    media = {"image": image or [], "video": video or []}
    parts = [{"type": kind, kind: path_or_url(each)} for kind in media for each in media[kind]]
    request: Request = (
        {"prompt": prompt, "multi_modal_data": media} if raw else [*_opening(system), _user(parts, prompt)]
    )
    llm = start(model, engine | files | hosts, request, sampling)
    show_reply(llm, request, dataclasses.replace(llm.get_default_sampling_params(), **sampling), parsed=False)
    if stats := llm.spec_decoding_stats:
        logger.info("%s", stats)


@expand_flags
def chat(
    model: Model,
    engine: EngineFlags,
    files: SourceFlags,
    sampling: SamplingFlags,
    hosts: HostFlags,
    system: System = None,
) -> None:
    """Talk to a model, a line a turn."""
    if hosts.get("process_id"):
        return LLM(model, **engine, **files, **hosts).follow()
    llm = start(model, engine | files | hosts, [*_opening(system), {"role": "user", "content": "Hi"}], sampling)
    converse(llm, dataclasses.replace(llm.get_default_sampling_params(), **sampling), _opening(system))


def start(model: str, options: Given, prompt: Request, sampling: Given) -> LLM:
    """Load the model, unless it would refuse this request."""

    class CheckedLLM(LLM):
        def _check_before_loading(self) -> int:
            params = dataclasses.replace(self.get_default_sampling_params(), **sampling)
            return len(self._requests.streamed(prompt, params).sequences[0].prompt)

    return CheckedLLM(model, **options)


def check_prompt(prompt: str) -> None:
    if not prompt:
        raise InputError("The prompt is empty. Give some text with --prompt.")


def show_reply(llm: LLM, prompt: Request, params: SamplingParams, parsed: bool = True) -> dict[str, Any]:
    """Print a reply as it is written, and return it as a message."""
    with contextlib.closing(llm.stream(prompt, params)) as stream:
        for piece in _set_apart(stream.parts()) if parsed else stream:
            print(piece, end="", flush=True)
    print(flush=True)
    if stream.finish_reason == "length":
        logger.info(
            "The reply was cut off by --max-tokens (%s) or --max-model-len (%d).", params.max_tokens, llm.max_model_len
        )
    return stream.message


def _set_apart(parts: Iterator[Part]) -> Iterator[str]:
    """Reasoning has a label and a blank line after it, and at a terminal it is dim."""
    thinking = False
    for kind, text in parts:
        if thinking != (kind == "reasoning"):
            text, thinking = ("\n\n" if thinking else "Thinking: ") + text, not thinking
        yield typer.style(text, dim=True) if thinking and sys.stdout.isatty() else text


def converse(llm: LLM, params: SamplingParams, messages: Conversation) -> None:
    """Answer each line of stdin. At a terminal, a turn that fails or is interrupted is dropped and the rest is kept."""
    interactive = sys.stdin.isatty()
    if interactive:
        logger.info("/help lists the commands, and Ctrl-D leaves.")
    images: Conversation = []
    for line in itertools.takewhile("/exit".__ne__, filter(str.strip, _typed() if interactive else _piped())):
        try:
            if line == "/help":
                logger.info(_HELP)
            elif line == "/clear":
                messages, images = [message for message in messages if message["role"] == "system"], []
            elif line.split()[0] == "/image":
                images.append(_attach(llm, line.strip().removeprefix("/image").strip()))
            else:
                asked, images = [*messages, _user(images, line)], []
                messages = [*asked, show_reply(llm, asked, params)]
        except (InputError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            logger.warning("\n%s", str(error) or "Stopped.")


def _attach(llm: LLM, typed: str) -> dict[str, Any]:
    """The file is read now, so that the conversation keeps it whatever becomes of it."""
    if isinstance(source := path_or_url(typed), Path):
        # A terminal quotes the name of a file that is dropped on it.
        with contextlib.suppress(ValueError):
            source = source if os.path.isfile(source) else Path(" ".join(shlex.split(typed)))
        if not (typed and os.path.isfile(source := source.expanduser()) and os.access(source, os.R_OK)):
            raise InputError(f"/image needs a picture's file, and cannot read {typed!r}.")
        source = source.read_bytes()
    part = {"type": "image", "image": source}
    llm._requests.encode_chat("The picture", [_user([part], "")], None, {})
    logger.info("The picture will go with your next message.")
    return part


def _user(parts: Conversation, text: str) -> dict[str, Any]:
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _typed() -> Iterator[str]:
    """What is pasted is one message, however many lines it has. The history is kept in memory only."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session: Any = PromptSession("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            logger.info("The conversation is kept. /exit or Ctrl-D leaves.")
        except EOFError:
            return


def _piped() -> Iterator[str]:
    return (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)


def _opening(system: str | None) -> Conversation:
    return [] if system is None else [{"role": "system", "content": system}]

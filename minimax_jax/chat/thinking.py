"""The switches by which clients turn reasoning on and off, mapped to what a model can do."""

from collections.abc import Collection, Mapping
from typing import Any

from minimax_jax.chat.formats.base import ReplyFormat
from minimax_jax.chat.turn import Turn
from minimax_jax.errors import InputError, check_choice

MODES = ("enabled", "disabled", "adaptive")
SWITCHES = ("thinking", "enable_thinking", "thinking_mode")
EFFORTS = dict.fromkeys(("none", "minimal"), "disabled") | dict.fromkeys(("low", "medium"), "adaptive")
EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), "enabled")


def settle(variables: Mapping[str, Any], known: Collection[str], format: ReplyFormat) -> tuple[dict[str, Any], str]:
    """`chat_template_kwargs` for a template that reads those in `known`, and the mode that is left for `steer`."""
    settings, modes = dict(variables), set()
    if "thinking_mode" in settings and "thinking_mode" in known:
        check_choice("thinking_mode", settings["thinking_mode"], MODES)
        modes.add(settings["thinking_mode"])
    for name in [name for name in SWITCHES[:2] if name in settings]:
        if not isinstance(wanted := settings.pop(name), bool):
            raise InputError(f"{name} must be true or false, not {wanted!r:.80}.")
        modes.add("enabled" if wanted else "disabled")
        if len(modes) > 1:
            raise InputError(f"{name} contradicts another of chat_template_kwargs. Give only one.")
        if wanted and not format.think and not set(SWITCHES) & set(known):
            raise InputError(f"This model's template cannot turn reasoning on. Leave out {name}.")
    if "reasoning_effort" in settings and "reasoning_effort" not in known:
        check_choice("reasoning_effort", effort := settings.pop("reasoning_effort"), EFFORTS)
        modes = modes or {EFFORTS[effort]}
    if not modes:
        return settings, "adaptive"
    (mode,) = modes
    if "thinking_mode" in known:
        return settings | {"thinking_mode": mode}, "adaptive"
    own = {name: mode == "enabled" for name in SWITCHES[:2] if name in known and mode != "adaptive"}
    return settings | own, "adaptive" if own else mode


def steer(prompt: str, mode: str, format: ReplyFormat) -> str:
    """For a template that has no switch: the prompt, with the reply's reasoning closed or opened for it."""
    if not format.think or mode == "adaptive":
        return prompt
    (opening, closing), opened, line = format.think, Turn.after(prompt, format, None).thinking, "\n" * format.padded
    if mode == "enabled":
        return prompt + opening * (opened is None and not format.always_thinks)
    if opened is None and format.always_thinks:
        prompt += opening + line
    return prompt if opened is False else prompt + line + closing + 2 * line

"""Errors that are the caller's to mend, and the checks that raise them."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np


class InputError(ValueError):
    """A setting, prompt or request that cannot be used. The message names the cause and the remedy."""


class ContextLengthError(InputError):
    """A prompt that does not fit the model's context."""

    def __init__(self, message: str, tokens: tuple[int, int] | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
        """The prompt's, if they were counted, and the most that fit."""


class Busy(InputError):
    """A request that could be served later, once others have finished."""


def check_integer(name: str, value: Any, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def known(value: Any) -> np.ndarray | None:
    """The value on the host, or None while JAX is tracing it."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return None if traced else np.asarray(value)


def check_token_ids(name: str, tokens: Any, *, ndim: int, vocab_size: int, lengths: np.ndarray | None = None) -> None:
    """Check the shape and dtype of token ids, and their values unless they are being traced or lie past `lengths`."""
    try:
        values = known(tokens)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths. Pad them on the right.") from None
    array = jax.numpy.asarray(tokens) if values is None else values
    if array.size == 0:
        raise InputError(f"{name} is empty. Give at least one token.")
    if array.ndim != ndim or not np.issubdtype(array.dtype, np.integer):
        raise InputError(
            f"{name} must be a {ndim}-dimensional array of integer token ids, not {array.dtype}{list(array.shape)}."
        )
    if values is not None and lengths is not None and lengths.shape == values.shape[:1]:
        values = values[np.arange(values.shape[1]) < lengths[:, None]]
    if values is not None and (outside := values[(values < 0) | (values >= vocab_size)]).size:
        raise InputError(
            f"Token id {outside[0]} in {name} is out of range: this model's ids run from 0 to {vocab_size - 1}."
        )

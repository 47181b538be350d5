"""Errors, and their shape in each protocol."""

import logging
from typing import Any

from starlette.requests import ClientDisconnect

from minimax_jax.errors import Busy, ContextLengthError, InputError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    500: "api_error",
    503: "overloaded_error",
}

logger = logging.getLogger(__name__)


class ApiError(Exception):
    tokens: tuple[int, int] | None = None
    """As in `ContextLengthError`."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def for_anthropic(self) -> dict[str, Any]:
        """It has no codes, so agents know an overflow by its words."""
        message, kind = str(self), _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        if self.code == "context_length_exceeded":
            message = "prompt is too long: " + (
                "{} tokens > {} maximum".format(*self.tokens) if self.tokens else message
            )
        return {"type": "error", "error": {"type": kind, "message": message}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            overflow = ApiError(400, str(error), code="context_length_exceeded")
            overflow.tokens = error.tokens
            return overflow
        case Busy():
            return ApiError(429, str(error), code="busy")
        case InputError():
            return ApiError(400, str(error))
        case ClientDisconnect():
            return ApiError(499, "The client has gone.")
        case RecursionError():
            return ApiError(400, "The request is nested too deeply.")
    logger.error("A request has failed", exc_info=error)
    return ApiError(500, f"{type(error).__name__}: {error}")

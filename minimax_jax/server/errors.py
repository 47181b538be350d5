"""Errors in OpenAI's shape."""

from typing import Any, Self

from minimax_jax.errors import ContextLengthError, InputError


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, cls):
            return error
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), code="context_length_exceeded")
        return cls(400, str(error)) if isinstance(error, InputError) else cls(500, f"{type(error).__name__}: {error}")

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

"""Taking in requests' bodies, within limits that are checked before any costly work."""

import asyncio
import contextlib
import gc
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request

from minimax_jax.config.engine import ServerOptions
from minimax_jax.server.errors import ApiError

SPARE_VALUES = 2**20
"""How many more JSON values a body may have than the context has tokens."""
_SMALL_BYTES, _LARGEST_AT_ONCE = 2**20, 4
_COLLECT_BYTES = 2**26


class Bodies:
    """Large bodies share an allowance of memory. Small ones are outside it, so that they are never crowded out."""

    def __init__(self, options: ServerOptions) -> None:
        self._options, self._free = options, _LARGEST_AT_ONCE * options.max_request_bytes
        self._uncollected = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts against the allowance until the block ends."""
        most, raw, held, pieces = self._options.max_request_bytes, bytearray(), 0, request.stream()
        if self._uncollected > _COLLECT_BYTES:
            # A refused request lives on in its error's traceback, and Python collects by objects' number, not size.
            self._uncollected = 0
            gc.collect()
        try:
            while piece := await self._next(pieces):
                raw += piece
                if len(raw) > most:
                    message = f"The request is over this server's limit of {most} bytes."
                    raise ApiError(413, message, code="request_too_large")
                if len(raw) > _SMALL_BYTES:
                    self._free, held = self._free - len(piece), held + len(piece)
                    if self._free < 0:
                        raise ApiError(429, "Too many large requests are arriving. Try again shortly.", code="busy")
            yield raw
        finally:
            self._free, self._uncollected = self._free + held, self._uncollected + len(raw)

    async def _next(self, pieces: AsyncIterator[bytes]) -> bytes:
        try:
            return await asyncio.wait_for(anext(pieces, b""), seconds := self._options.client_timeout)
        except TimeoutError:
            raise ApiError(408, f"No more of the request came for {seconds} s.", code="request_timeout") from None


def parse_object(raw: bytearray, max_model_len: int) -> dict[str, Any]:
    """Parsing stops every other thread, and a value can take fifty times its bytes, so they are counted first.

    The count includes any commas and brackets in text, but those are tokens too.
    """
    if sum(map(raw.count, (b",", b"[", b"{"))) > (most := max_model_len + SPARE_VALUES):
        message = f"The request has more than {most} commas and opening brackets, which is this server's limit."
        raise ApiError(413, message, code="request_too_large")
    try:
        given = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return given

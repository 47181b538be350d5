"""A line of the log for each request. It has counts and times, and nothing that the client or the model wrote."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minimax_jax.server.handler import Handler

logger = logging.getLogger(__name__)


class RequestLog:
    """Middleware. It leaves out what is only read, since monitors ask for that all the time."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        started, status, state = time.monotonic(), 499, scope.setdefault("state", {})

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            details = _describe(state["handler"], started) if "handler" in state else state.get("code") or "refused"
            logger.info("POST %.80a %d in %.2f s: %s", scope["path"], status, time.monotonic() - started, details)


def _describe(handler: Handler, started: float) -> str:
    if not handler.sequences:
        return "no reply asked for"
    (prompt, cached, generated), sequences = handler.usage, handler.sequences
    ends = sorted({"error" if each.failure else each.finish_reason or "unfinished" for each in sequences})
    times = [each.first_token_time - started for each in sequences if each.first_token_time]
    first = f", the first after {min(times):.2f} s" if times else ""
    return f"{prompt} prompt tokens ({cached} cached), {generated} generated{first}; {', '.join(ends)}"

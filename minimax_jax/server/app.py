"""The routes."""

import asyncio
import datetime
import importlib.metadata
import json
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from minimax_jax.config.engine import ServerOptions
from minimax_jax.server import access
from minimax_jax.server.anthropic.messages import CountHandler, MessagesHandler
from minimax_jax.server.anthropic.protocol import CountBody, MessagesBody
from minimax_jax.server.backend import Backend
from minimax_jax.server.bodies import Bodies, parse_object
from minimax_jax.server.errors import ApiError, as_api_error
from minimax_jax.server.fields import Body, Json
from minimax_jax.server.handler import Handler
from minimax_jax.server.jobs import Dispatcher, Job
from minimax_jax.server.logs import RequestLog
from minimax_jax.server.metrics import Metrics
from minimax_jax.server.openai.chat import ChatHandler
from minimax_jax.server.openai.completions import CompletionHandler
from minimax_jax.server.openai.protocol import ChatBody, CompletionBody
from minimax_jax.server.openai.tokens import DetokenizeBody, DetokenizeHandler, TokenizeBody, TokenizeHandler
from minimax_jax.server.responses.handler import ResponsesHandler
from minimax_jax.server.responses.protocol import ResponsesBody

ROUTES: dict[str, tuple[type[Body], Callable[..., Handler]]] = {
    "/v1/chat/completions": (ChatBody, ChatHandler),
    "/v1/completions": (CompletionBody, CompletionHandler),
    "/v1/messages": (MessagesBody, MessagesHandler),
    "/v1/messages/count_tokens": (CountBody, CountHandler),
    "/v1/responses": (ResponsesBody, ResponsesHandler),
    "/tokenize": (TokenizeBody, TokenizeHandler),
    "/detokenize": (DetokenizeBody, DetokenizeHandler),
}


class Service:
    """It answers from the start, with 503 until it has a `backend`."""

    def __init__(self, name: str, options: ServerOptions) -> None:
        self.name, self.options, self.metrics = name, options, Metrics(logs=not options.disable_log_stats)
        self.backend: Backend | None = None
        self._created, self._bodies = int(time.time()), Bodies(options)
        self._watchers: set[asyncio.Task[None]] = set()

        api = APIRouter(dependencies=[Depends(self._check_key)])
        for path, (kind, prepare) in ROUTES.items():
            api.post(path)(self._route(kind, prepare))
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._model)
        refusals: dict[Any, Any] = {ApiError: _refuse, HTTPException: _refuse}
        self.app = FastAPI(openapi_url=None, exception_handlers=refusals, dependencies=[Depends(self._check_page)])
        if origins := options.allowed_origins:
            self.app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
        if not options.disable_log_requests:
            self.app.add_middleware(RequestLog)
        self.app.include_router(api)
        self.app.get("/health")(self._health)
        self.app.get("/metrics")(self._metrics)
        self.app.get("/version")(self._version)

    async def _check_key(self, request: Request) -> None:
        access.check_key(request, self.options)

    async def _check_page(self, request: Request) -> None:
        access.check_page(request, self.options)

    async def _health(self) -> Response:
        self._ready()
        return _json({"status": "ready"})

    async def _metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _version(self) -> Response:
        return _json({"version": importlib.metadata.version("minimax-jax")})

    async def _models(self) -> Response:
        page = {"has_more": False, "first_id": self.name, "last_id": self.name}
        return _json({"object": "list", "data": [self._card()], **page})

    async def _model(self, name: str) -> Response:
        self._check_name(name)
        return _json(self._card())

    def _route(self, kind: type[Body], prepare: Callable[..., Handler]) -> Callable[..., Any]:
        async def respond(request: Request) -> Response:
            try:
                response = await self._generate(request, kind, prepare)
            except Exception as error:
                response = await _refuse(request, error)
            self.metrics.responses.labels(response.status_code).inc()
            return response

        return respond

    async def _generate(self, request: Request, kind: type[Body], prepare: Callable[..., Handler]) -> Response:
        async with self._bodies.read(request) as raw:
            backend = self._ready()
            body = await asyncio.to_thread(lambda: kind.checked(parse_object(raw, backend.max_model_len)))
            self._check_name(body.model)
            job = backend.dispatcher.open(body.choices, body.stream)
            self._watchers.add(watcher := asyncio.create_task(_close_at_the_end(request, backend.dispatcher, job)))
            watcher.add_done_callback(self._watchers.discard)
            handler = await asyncio.to_thread(prepare, backend, body)
            if not handler.sequences:
                answer, request.state.handler = await asyncio.to_thread(handler.whole, []), handler
                return _json(answer)
        request.state.handler = handler
        salt = json.dumps([access.credential(request), body.cache_salt])
        for sequence in handler.sequences:
            sequence.cache_salt = salt
        backend.dispatcher.start(job, handler.sequences)
        if not body.stream:
            updates = sorted([update async for update in job.updates() if update])
            return _json(await asyncio.to_thread(handler.whole, updates))
        events, unbuffered = handler.stream(job.updates(self.options.ping_interval)), {"Cache-Control": "no-cache"}
        return StreamingResponse(events, media_type="text/event-stream", headers=unbuffered)

    def _ready(self) -> Backend:
        if self.backend is None:
            raise ApiError(503, "The model is still loading and compiling.", code="loading")
        if failure := self.backend.dispatcher.failure:
            raise ApiError(503, failure, code="engine_failed")
        return self.backend

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has the model {self.name!r}, and not {name!r:.80}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def _card(self) -> Json:
        """With the fields of both OpenAI's and Anthropic's."""
        longest, date = self._ready().max_model_len, datetime.datetime.fromtimestamp(self._created, datetime.UTC)
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "minimax-jax"}
        card |= {"type": "model", "display_name": self.name, "created_at": date.isoformat(), "lifecycle": "active"}
        return card | {"max_model_len": longest, "max_input_tokens": longest - 1}


async def _close_at_the_end(request: Request, dispatcher: Dispatcher, job: Job) -> None:
    """Every job ends here: ASGI reports a disconnection when the client goes, and when the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        dispatcher.close(job)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    refusal = as_api_error(error)
    request.state.code = refusal.code
    anthropic = request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    return _json(refusal.for_anthropic if anthropic else refusal.for_openai, refusal.status)


def _json(body: Json, status: int = 200) -> Response:
    """Escaping all but ASCII is safe even for an error that quotes a broken character."""
    return Response(json.dumps(body), status, {"Retry-After": "1"} if status == 429 else None, "application/json")

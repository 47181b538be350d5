"""The routes."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minimax_jax.config.engine import ServerOptions
from minimax_jax.errors import InputError
from minimax_jax.server import access
from minimax_jax.server.backend import Backend
from minimax_jax.server.bodies import Bodies, parse_object
from minimax_jax.server.errors import ApiError
from minimax_jax.server.jobs import Dispatcher, Job
from minimax_jax.server.metrics import Metrics
from minimax_jax.server.openai.chat import ChatHandler
from minimax_jax.server.openai.completions import CompletionHandler
from minimax_jax.server.openai.handler import Handler
from minimax_jax.server.openai.protocol import Body, ChatBody, CompletionBody, Json

logger = logging.getLogger(__name__)


class Service:
    """It answers from the start, with 503 until it has a `backend`."""

    def __init__(self, name: str, options: ServerOptions) -> None:
        self.name, self.options, self.metrics = name, options, Metrics()
        self.backend: Backend | None = None
        self._created, self._bodies = int(time.time()), Bodies(options)
        self._watchers: set[asyncio.Task[None]] = set()

        api = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        api.post("/chat/completions")(self._chat)
        api.post("/completions")(self._complete)
        api.get("/models")(self._models)
        api.get("/models/{name:path}")(self._model)
        refusals: dict[Any, Any] = {ApiError: _refuse, HTTPException: _refuse}
        self.app = FastAPI(openapi_url=None, exception_handlers=refusals, dependencies=[Depends(self._check_page)])
        if origins := options.allowed_origins:
            self.app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
        self.app.include_router(api)
        self.app.get("/health")(self._health)
        self.app.get("/metrics")(self._metrics)

    async def _check_key(self, request: Request) -> None:
        access.check_key(request, self.options)

    async def _check_page(self, request: Request) -> None:
        access.check_page(request, self.options)

    async def _health(self) -> Response:
        self._ready()
        return _json({"status": "ready"})

    async def _metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._card()]})

    async def _model(self, name: str) -> Response:
        self._check_name(name)
        return _json(self._card())

    async def _chat(self, request: Request) -> Response:
        return await self._respond(request, ChatBody, ChatHandler)

    async def _complete(self, request: Request) -> Response:
        return await self._respond(request, CompletionBody, CompletionHandler)

    async def _respond(self, request: Request, kind: type[Body], prepare: Callable[..., Handler]) -> Response:
        try:
            response = await self._generate(request, kind, prepare)
        except Exception as error:
            response = _json((failure := _as_api_error(error)).body, failure.status)
        self.metrics.responses.labels(response.status_code).inc()
        return response

    async def _generate(self, request: Request, kind: type[Body], prepare: Callable[..., Handler]) -> Response:
        async with self._bodies.read(request) as raw:
            backend = self._ready()
            body = await asyncio.to_thread(lambda: kind.checked(parse_object(raw, backend.max_model_len)))
            self._check_name(body.model)
            job = backend.dispatcher.open(body.choices, body.stream)
            self._watchers.add(watcher := asyncio.create_task(_close_at_the_end(request, backend.dispatcher, job)))
            watcher.add_done_callback(self._watchers.discard)
            handler = await asyncio.to_thread(prepare, backend, body)
        salt = json.dumps([access.credential(request), body.cache_salt])
        for sequence in handler.sequences:
            sequence.cache_salt = salt
        backend.dispatcher.start(job, handler.sequences)
        if not body.stream:
            return _json(await handler.whole(job.updates()))
        events, unbuffered = _events(handler.chunks(job.updates())), {"Cache-Control": "no-cache"}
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
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "minimax-jax"}
        return card | {"max_model_len": self._ready().max_model_len}


async def _close_at_the_end(request: Request, dispatcher: Dispatcher, job: Job) -> None:
    """Every job ends here: ASGI reports a disconnection when the client goes, and when the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        dispatcher.close(job)


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """Once the status has gone out, an error can only be the last event."""
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
    yield "data: [DONE]\n\n"


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ClientDisconnect):
        return ApiError(499, "The client has gone.")
    if isinstance(error, RecursionError):
        return ApiError(400, "The request is nested too deeply.")
    if not isinstance(error, ApiError | InputError):
        logger.error("A request has failed", exc_info=error)
    return ApiError.of(error)


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return _json(error.body, error.status)


def _json(body: Json, status: int = 200) -> Response:
    """Escaping all but ASCII is safe even for an error that quotes a broken character."""
    return Response(json.dumps(body), status, {"Retry-After": "1"} if status == 429 else None, "application/json")

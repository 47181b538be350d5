"""The life of a server: listen, load, warm up, answer, and finish what is running when told to stop."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from minimax_jax.chat.formats import detect_format
from minimax_jax.config.engine import ServerOptions
from minimax_jax.errors import InputError
from minimax_jax.llm import LLM
from minimax_jax.multimodal.limits import SharedRoom
from minimax_jax.server.app import Service
from minimax_jax.server.backend import Backend
from minimax_jax.server.jobs import Dispatcher

logger = logging.getLogger(__name__)

_BACKLOG = 2048
# Longer than clients keep an idle connection, so that it is never the server that closes one under a new request.
_KEEP_ALIVE_SECONDS = 120


class _HttpServer(uvicorn.Server):
    """Drops a client that has stopped reading, which would otherwise keep its place, and the server, for ever."""

    def __init__(self, config: uvicorn.Config, patience: int) -> None:
        super().__init__(config)
        self._patience = patience

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watching = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().serve(sockets)
        finally:
            watching.cancel()

    async def _drop_stalled_clients(self) -> None:
        before: dict[asyncio.Transport, tuple[int, int]] = {}
        while True:
            await asyncio.sleep(1)
            now = {}
            for transport in [connection.transport for connection in self.server_state.connections]:
                if unsent := transport.get_write_buffer_size():
                    earlier, seconds = before.get(transport, (0, 0))
                    now[transport] = unsent, 0 if unsent < earlier else seconds + 1
                    if now[transport][1] > self._patience:
                        transport.abort()
            before = now


def serve(load: Callable[[], LLM], name: str, options: ServerOptions) -> bool:
    """Answer until a signal comes, and say whether the engine stayed sound. It must be called on the main thread."""
    service = Service(name, options)
    config = uvicorn.Config(
        service.app,
        log_config=None,  # Its own would close the process's other log handlers.
        log_level="warning",
        lifespan="off",
        proxy_headers=False,  # Any client could then pass for another, and share its cached prefixes.
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server, listener = _HttpServer(config, options.client_timeout), _listen(options.host, options.port)
    address, port = listener.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    if not options.keys and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Anyone who can reach %s can use this model. --api-key would ask them for a key.", url)
    logger.info("Listening at %s, where /health will say when the model is ready", url)
    http = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    http.start()

    backend = _prepare(load(), service)
    on_first_signal(lambda: setattr(server, "should_exit", True))
    service.backend = backend
    logger.info("Ready: %s/v1 serves %s", url, name)
    backend.dispatcher.run(http.is_alive)
    return backend.dispatcher.failure is None


def on_first_signal(wind_down: Callable[[], None]) -> None:
    """The first SIGTERM or Ctrl-C calls this. A second has its usual effect."""
    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def handle(*_: object) -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)
        logger.info("Stopping once the requests that have arrived are answered. Signal again to stop now.")
        wind_down()

    for number in usual:
        signal.signal(number, handle)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen at {host}:{port} ({error}). Choose another --host or --port.") from error
    # Connections inherit this. Without it a small write can be held back for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _prepare(llm: LLM, service: Service) -> Backend:
    engine, tokenizer = llm._engine, llm._requests.need_tokenizer()
    format = detect_format(str(tokenizer.pretrained.chat_template))
    logger.info("Replies are read as %s. Compiling every step, so that no request has to wait for that", format.name)
    token_bytes = llm._requests.grammars().token_bytes
    llm._requests.processor.room = SharedRoom()
    llm.warm_up()
    gc.freeze()  # A collection stops every thread, and would otherwise walk all that compiling has left.
    service.metrics.watch(engine.balancer, engine.policy.stats if engine.policy else None)
    dispatcher = Dispatcher(engine, service.metrics, service.options.max_queued)
    return Backend(service.name, service.options, llm.max_model_len, llm._requests, token_bytes, dispatcher)

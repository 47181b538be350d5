"""Who may use the server, and which of them count as one client."""

import ipaddress
import itertools
import json
import secrets
import socket
from urllib.parse import urlsplit

from fastapi import Request

from minimax_jax.config.engine import ServerOptions
from minimax_jax.server.errors import ApiError


def check_key(request: Request, options: ServerOptions) -> None:
    pairs = itertools.product(_keys(request), options.keys)
    if options.keys and not any(secrets.compare_digest(sent.encode("latin-1"), key.encode()) for sent, key in pairs):
        message = "Send this server's API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")


def check_page(request: Request, options: ServerOptions) -> None:
    """With no key, nothing else keeps out a web page in the user's own browser.

    A page shows its site in `Origin`. One whose site has pointed its name at the loopback address shows it in `Host`.
    """
    if options.keys:
        return
    origin, host = request.headers.get("origin"), request.headers.get("host", "localhost")
    names = {name.lower() for name in (options.host, socket.gethostname(), *options.allowed_hosts)}
    known = "*" in names or host.lower() in names or _name(host) in names or _is_local(_name(host))
    if not known and _is_local((request.scope.get("server") or ["localhost"])[0]):
        message = f"This server does not answer to the name {host!r:.80}. Start it with --allowed-hosts or --api-key."
        raise ApiError(403, message, code="host_not_allowed")
    own = known and origin == f"http://{host}"
    if origin is not None and not own and not {"*", origin} & set(options.allowed_origins):
        message = f"Pages from {origin!r:.80} may not use this server. Start it with --allowed-origins or --api-key."
        raise ApiError(403, message, code="origin_not_allowed")


def credential(request: Request) -> str:
    """The key that was presented, checked or not, or else the client's address and any that a proxy reports."""
    address = [request.client and request.client.host, *request.headers.getlist("x-forwarded-for")]
    keys = _keys(request) or request.headers.getlist("authorization")
    return json.dumps({"keys": keys} if any(keys) else {"address": address})


def _keys(request: Request) -> list[str]:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return sorted({key * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")} - {""})


def _name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified

"""The bytes behind a URL. Nothing is fetched or opened but what the options allow."""

import asyncio
import base64
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx2

from minimax_jax.config.media import MediaOptions
from minimax_jax.errors import InputError

MOST_BYTES = {"image": 30_000_000, "video": 200_000_000}
_MOST_REDIRECTS = 5


def read_url(url: str, kind: str, options: MediaOptions, seconds_left: Callable[[], float]) -> bytes:
    scheme, most = url[:8].partition(":")[0].lower(), MOST_BYTES[kind]
    if scheme == "data":
        return _decode(url, most)
    if scheme == "file":
        return _read_file(url, options.allowed_local_media_path, most)
    if scheme not in ("http", "https"):
        raise InputError(f"{url!r:.80} is not a data:, http:, https: or file: URL")
    # The caller's thread may be running an event loop of its own.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, _fetch(url, options, most, seconds_left())).result()


def _decode(url: str, most: int) -> bytes:
    header, _, text = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError("it does not say ;base64")
        text = text.translate(dict.fromkeys(b" \t\r\n"))
        _check_size(len(text) * 3 // 4 - 2, most)
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its data URL is not valid base64 ({error})") from None


def _read_file(url: str, folder: str | os.PathLike[str] | None, most: int) -> bytes:
    try:
        parts = urlsplit(url)
        path = Path(unquote(parts.path)).resolve()
        # Of a file elsewhere it does not even say whether it exists.
        if (
            folder is None
            or parts.netloc not in ("", "localhost")
            or not path.is_relative_to(Path(folder).expanduser().resolve())
        ):
            raise InputError("its file is not in a folder that allowed_local_media_path names. Send it as a data URL")
        if not path.is_file():
            raise InputError(f"there is no file at {url!r:.200}")
        _check_size(path.stat().st_size, most)
        return path.read_bytes()
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError):
        raise InputError(f"{url!r:.200} cannot be read") from None


async def _fetch(address: str, options: MediaOptions, most: int, seconds: float) -> bytes:
    # A compressed reply could be far larger than it says, and pictures do not compress.
    client = httpx2.AsyncClient(headers={"Accept-Encoding": "identity"}, trust_env=False, timeout=None)
    try:
        async with asyncio.timeout(seconds), client:
            url = httpx2.URL(address)
            for _ in range(1 + _MOST_REDIRECTS):
                _check_host(url, options)
                async with client.stream("GET", url) as reply:
                    if not reply.has_redirect_location:
                        return await _body(reply, most)
                    url = url.join(reply.headers["location"])
            raise InputError(f"its URL redirects more than {_MOST_REDIRECTS} times")
    except TimeoutError:
        raise InputError("fetching it took too long") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, OverflowError) as error:
        raise InputError(f"it cannot be fetched ({type(error).__name__})") from None


def _check_host(url: httpx2.URL, options: MediaOptions) -> None:
    port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    names = {url.host, f"{url.host}:{port}"} if url.scheme in ("http", "https") and (port or 0) < 2**16 else set()
    if names.isdisjoint(domain.lower() for domain in options.allowed_media_domains):
        raise InputError(
            f"allowed_media_domains does not name {url.host!r:.80}, so it is not fetched. Send it as a data URL"
        )


async def _body(reply: httpx2.Response, most: int) -> bytes:
    if reply.status_code != 200:
        raise InputError(f"fetching it gave HTTP {reply.status_code}")
    _check_size(int(reply.headers.get("content-length", 0)), most)
    body = bytearray()
    async for piece in reply.aiter_raw():
        body += piece
        _check_size(len(body), most)
    return bytes(body)


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise InputError(f"its file is over the limit of {most:,} bytes")

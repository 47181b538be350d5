"""A stand-in for object storage on loopback: one bucket, which is a folder."""

import contextlib
import http.server
import re
import threading
from urllib.parse import unquote, urlsplit

NAME = "models"


@contextlib.contextmanager
def serving(folder):
    """Gives the variables that point every client at it, anonymously, and a log of (key, bytes, headers)."""
    log = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            path = folder / (key := unquote(urlsplit(self.path).path).removeprefix(f"/{NAME}/").lstrip("/"))
            status, body, headers = 404, b"", {"ETag": '"1"'}
            if path.is_file():
                status, body = 200, path.read_bytes()
                if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
                    start = int(asked[1]) if asked[1] else len(body) - int(asked[2])
                    end = int(asked[2]) + 1 if asked[1] and asked[2] else len(body)
                    headers["Content-Range"] = f"bytes {start}-{min(end, len(body)) - 1}/{len(body)}"
                    status, body = 206, body[start:end]
            log.append((key, len(body), dict(self.headers)))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size, block_on_close = 128, False

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        variables = dict.fromkeys(["AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST"], address)
        variables |= {"AWS_NO_SIGN_REQUEST": "true", "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
        try:
            yield variables, log
        finally:
            server.shutdown()

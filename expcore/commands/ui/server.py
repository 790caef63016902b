"""Serves the live page on loopback, to whoever has the token in its URL."""

import json
import logging
import re
import secrets
import threading
import webbrowser
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import parse_qs, urlsplit

from expcore.commands.ui.access import Address, is_another_user, save_address, saved_address
from expcore.commands.ui.catalog import Catalog
from expcore.errors import UserError
from expcore.plan.project import state_folder
from expcore.util.secrets import redact, safe_traceback

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html; charset=utf-8", ".css": "text/css", ".js": "text/javascript; charset=utf-8"}
# The port is free, since an SSH tunnel may have another at its near end.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class PageServer(ThreadingHTTPServer):
    """Listens on loopback. `reading` lets one request at a time use the catalog."""

    request_queue_size = 64  # A browser opens many connections, and waits a second after a refusal.

    def __init__(self, root: Path, port: int, *, anyway: bool = False) -> None:
        """Listen on `port`. With 0, take the last start's, or any free one if that is in use."""
        saved = saved_address(state_folder())
        self.token, self.reading, self.catalog = saved.token, threading.Lock(), Catalog(root, anyway=anyway)
        self.assets = {f"/{path.name}": path for path in _STATIC.iterdir()} | {"/": _STATIC / "index.html"}
        try:
            super().__init__(("127.0.0.1", port or saved.port), _Handler)
        except OSError as error:
            if port:
                raise UserError(
                    f"Cannot listen on port {port}: {error.strerror}. Give another --port."
                ) from error
            message = (
                "Port %d is in use, perhaps by another `expcore ui`, so saved links do not lead to this one."
            )
            logging.getLogger("expcore").warning(message, saved.port)
            super().__init__(("127.0.0.1", 0), _Handler)
        else:
            save_address(state_folder(), Address(self.server_address[1], self.token))

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would ask DNS for this machine's name.

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Open this page at localhost.\n")
        elif is_another_user(self.connection):
            self._send(
                HTTPStatus.FORBIDDEN, "text/plain", b"Only the user who started this page may open it.\n"
            )
        elif not secrets.compare_digest(query.get("token", [""])[0].encode(), self.server.token.encode()):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Open the whole URL that `expcore ui` printed.\n")
        elif asset := self.server.assets.get(url.path):
            content = asset.read_bytes()
            if asset.suffix == ".html":
                content = content.replace(b"TOKEN", self.server.token.encode())
            self._send(HTTPStatus.OK, _TYPES[asset.suffix], content)
        else:
            self._answer(url.path, query)

    def log_message(self, format: str, *args: Any) -> None:
        """Log no request, since each contains the token."""

    def _answer(self, path: str, query: Mapping[str, list[str]]) -> None:
        status, answer = HTTPStatus.OK, None
        try:
            with self.server.reading:
                answer = self.server.catalog.answer(path, query)
        except (UserError, OSError) as error:  # A run's files come and go.
            status, answer = HTTPStatus.NOT_FOUND, {"error": redact(str(error))}
        except Exception as error:
            logging.getLogger("expcore").error("%s", safe_traceback(error))
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            answer = {"error": "This failed. The terminal says why."}
        if isinstance(answer, bytes):
            self._send(status, "image/png", answer)
        else:
            self._send(status, "application/json", json.dumps(answer).encode())

    def _send(self, status: HTTPStatus, kind: str, content: bytes) -> None:
        headers = {"Content-Type": kind, "Content-Length": str(len(content))}
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | _HEADERS).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)


def serve(root: Path, port: int, *, browser: bool, anyway: bool) -> None:
    with (
        PageServer(root, port, anyway=anyway) as server,
        TemporaryDirectory() as private,
        suppress(KeyboardInterrupt),
    ):
        print(f"The page is at {server.url}\nPress Ctrl-C to stop.", flush=True)
        if browser:
            # Other users can read the browser's command line, so it gets a file that leads to the URL.
            page = Path(private) / "expcore.html"
            page.write_text(f'<meta http-equiv="refresh" content="0; url={server.url}">')
            threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
        threading.Thread(target=_read_ahead, args=(server,), daemon=True).start()
        server.serve_forever()


def _read_ahead(server: PageServer) -> None:
    with server.reading, suppress(UserError, OSError):
        server.catalog.table()

"""A web server on loopback that serves netron's page and one model.

netron's own server lets the page look up the user's location and report to Google Analytics, and has no setting against
that. This server serves the same files with a content security policy, under which the browser lets the page reach no
other server.
"""

import http.server
import importlib.metadata
import importlib.resources
import re
import socketserver
import sys
import urllib.parse
from typing import Any

from graphsdk.errors import ConfigError

_OWN_SERVER_ONLY = "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; form-action 'none'"
_CONTENT_TYPES = {
    "css": "text/css",
    "ico": "image/x-icon",
    "js": "text/javascript",
    "json": "application/json",
    "png": "image/png",
}


class Viewer(socketserver.ThreadingTCPServer):
    """The server. It is not an HTTPServer, because that class sends the resolver a query for its own name."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64  # The page asks for many scripts at once.

    def __init__(self, model: bytes, name: str, port: int) -> None:
        """Listen on `port`, or on any free port if that is 0. `model` is a serialized ONNX model."""
        # The name is pasted into the page's HTML, so only harmless characters are kept.
        file_name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII) + ".onnx"
        self._netron = importlib.resources.files("netron")
        page = ("text/html; charset=utf-8", self._page(file_name))
        self._own_files = {"/": page, "/index.html": page, f"/data/{file_name}": ("application/octet-stream", model)}
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}"

    def _page(self, file_name: str) -> bytes:
        """Return netron's page, with the meta tags that make it open the model.

        netron does not document these tags, and its own server is no safe fallback, so a page without them is an error.
        """
        settings = {
            "type": "Python",
            "version": importlib.metadata.version("netron"),
            "file": f"/data/{file_name}",
            "name": file_name,
            "identifier": file_name,
        }
        tags = "\n".join(f'<meta name="{name}" content="{value}">' for name, value in settings.items())
        page = (self._netron / "index.html").read_text("utf-8")
        # With its date, the page stops drawing 180 days after netron's release, and sends the user to update it.
        page = re.sub(r'<meta name="date" [^>]*>', "", page)
        page, count = re.subn(r'<meta name="version" [^>]*>', lambda _: tags, page)
        if count == 0:
            raise ConfigError(
                f"the page of netron {settings['version']} lacks the tag through which graphsdk gives it the graph; "
                "install an earlier release of netron 9"
            )
        return page.encode()

    def find(self, path: str) -> tuple[str, bytes] | None:
        """Return the content type and the content for a URL's path, or None if there is no such file."""
        if path in self._own_files:
            return self._own_files[path]
        match = re.fullmatch(r"/(?P<name>[\w-]{1,100}\.(?P<extension>\w+))", path, flags=re.ASCII)
        if match is None or match["extension"] not in _CONTENT_TYPES:
            return None
        file = self._netron / match["name"]
        if not file.is_file():
            return None
        return _CONTENT_TYPES[match["extension"]], file.read_bytes()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # The user may close the tab while it is loading.
            super().handle_error(request, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Viewer

    def do_GET(self) -> None:
        found = self.server.find(urllib.parse.unquote(self.path.partition("?")[0]))
        if found is None:
            self.send_error(404)
            return
        content_type, content = found
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Security-Policy", _OWN_SERVER_ONLY)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests."""

"""A server on loopback for netron's page and one model.

netron's own server lets the page look up the user's location and report to Google Analytics, and cannot be told
not to. This one serves the same files under a policy by which the browser lets the page reach no other server.
"""

import http.server
import importlib.metadata
import importlib.resources
import re
import socketserver
import sys
import urllib.parse
from typing import Any

_OWN_SERVER_ONLY = "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; form-action 'none'"
_CONTENT_TYPES = {
    "css": "text/css",
    "ico": "image/x-icon",
    "js": "text/javascript",
    "json": "application/json",
    "png": "image/png",
}


class Viewer(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which asks the resolver for its own name."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64  # The page asks for many scripts at once.

    def __init__(self, model: bytes, name: str, port: int) -> None:
        """`model` is a serialised ONNX model. With port 0, the system picks one."""
        file_name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII) + ".onnx"  # It is pasted into the page.
        self._netron = importlib.resources.files("netron")
        page = ("text/html; charset=utf-8", self._page(file_name))
        self._own_files = {"/": page, "/index.html": page, f"/data/{file_name}": ("application/octet-stream", model)}
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}"

    def _page(self, file_name: str) -> bytes:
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
        return re.sub(r'<meta name="version" [^>]*>', lambda _: tags, page).encode()

    def find(self, path: str) -> tuple[str, bytes] | None:
        """The content type and the content at a URL's path."""
        if path in self._own_files:
            return self._own_files[path]
        match = re.fullmatch(r"/([\w-]{1,100}\.(\w+))", path, flags=re.ASCII)
        if match and match[2] in _CONTENT_TYPES and (file := self._netron / match[1]).is_file():
            return _CONTENT_TYPES[match[2]], file.read_bytes()
        return None

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A tab that is closed in mid-load is no fault.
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
        """Requests are not logged."""

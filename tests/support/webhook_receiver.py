"""A server that records the posts of the webhook. It answers 404 to a path with "gone" in it."""

import contextlib
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextlib.contextmanager
def receiving_posts(host):
    """Gives its address, and a file with a line for each post, which other processes can read too."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\n")
            self.send_response(404 if "gone" in self.path else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with tempfile.NamedTemporaryFile(buffering=0) as posts, ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://{host}:{server.server_port}", Path(posts.name)
        server.shutdown()

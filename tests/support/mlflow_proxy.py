"""Stands before a real MLflow server, to delay or refuse chosen requests."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests


@contextlib.contextmanager
def proxy_to(server, intercept):
    """Gives its address. `intercept(method, path)` may wait, and may give a status to answer with instead."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = intercept(self.command, self.path), b"Refused"
            if not status:
                headers = {"Content-Type": self.headers.get("Content-Type")}
                reply = requests.request(self.command, server + self.path, data=body, headers=headers)
                status, content = reply.status_code, reply.content
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()

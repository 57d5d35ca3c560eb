"""HTTP requests over connections that are kept open.

http.client connects, and llhttp reads the answers. urllib3 would take three times the CPU for a small object.
"""

import base64
import http.client
import socket
import ssl
import time
import urllib.request
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httptools

from kfvision.errors import InputError

_CONNECTING_S = 5
_IDLE_S = 4  # servers hang up on an idle connection after 5 s or more
_READ_BYTES, _WRITE_BYTES = 2**16, 2**19


class ConnectionLost(OSError):
    """After it had been made."""


class _Answer:
    """httptools calls these methods."""

    def __init__(self, has_body: bool) -> None:
        self.headers: dict[str, str] = {}
        self.pieces: list[bytes] = []
        self.status, self.is_whole, self.keeps_open = 0, False, False
        self._has_body, self.parser = has_body, httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        self.status, self.keeps_open = self.parser.get_status_code(), self.parser.should_keep_alive()
        self.is_whole = not self._has_body

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)

    def on_message_complete(self) -> None:
        self.is_whole = self.status >= 200

    def receive(self, connection: socket.socket) -> None:
        try:
            while not self.is_whole:
                if received := connection.recv(16 * _READ_BYTES if self.pieces else _READ_BYTES):
                    self.parser.feed_data(received)
                elif self.status and not self.headers.keys() & {"content-length", "transfer-encoding"}:
                    return  # such a body ends with its connection
                else:
                    raise ConnectionError("the server hung up")
        finally:
            del self.parser  # the cycle would keep a large body until the next collection


class Connections:
    def __init__(self, url: str, ca_bundle: str | None) -> None:
        self._server = server = urlsplit(url)
        self.path, self.host = server.path, server.netloc.rpartition("@")[2]
        self.host = self.host.removesuffix(":443" if server.scheme == "https" else ":80")
        self._tls = _tls_context(ca_bundle) if server.scheme == "https" else None
        self._idle: deque[tuple[socket.socket, float]] = deque()
        proxy = None if urllib.request.proxy_bypass(self.host) else urllib.request.getproxies().get(server.scheme)
        self._proxy = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        if self._proxy and self._proxy.scheme != "http":
            raise InputError(f"The proxy in {server.scheme}_proxy is no http:// one. Give one, or set no_proxy.")
        self._proxy_headers = {}
        if self._proxy and self._proxy.username:
            login = unquote(f"{self._proxy.username}:{self._proxy.password or ''}").encode()
            self._proxy_headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes, silence_s: float = 60
    ) -> tuple[int, dict[str, str], bytes]:
        """The status, the headers with their names in lower case, and the body. Any failure is an OSError."""
        if self._proxy and not self._tls:
            target, headers = f"http://{self.host}{target}", {**headers, **self._proxy_headers}
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        lines += [f"content-length: {len(body)}"] if method in ("PUT", "POST") else []
        head, answer = "\r\n".join([*lines, "user-agent: kfvision", "", ""]).encode(), _Answer(method != "HEAD")
        connection, is_reusable = self._take(min(silence_s, _CONNECTING_S)), False
        try:
            connection.settimeout(silence_s)
            with suppress(ConnectionError, ssl.SSLEOFError):  # a refusal can come before the body is through
                connection.sendall(head + body[:_READ_BYTES])
                for at in range(_READ_BYTES, len(body), _WRITE_BYTES):  # each call has the whole time limit
                    connection.sendall(memoryview(body)[at : at + _WRITE_BYTES])
                is_reusable = True
            answer.receive(connection)
        except (OSError, httptools.HttpParserError) as error:
            with suppress(IndexError):  # the others have most likely gone too
                while True:
                    self._idle.pop()[0].close()
            raise ConnectionLost(str(error)) from error
        finally:
            if is_reusable and answer.is_whole and answer.keeps_open:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()
        return answer.status, answer.headers, b"".join(answer.pieces)

    def _take(self, connecting_s: float) -> socket.socket:
        with suppress(IndexError):
            while True:
                connection, idle_since = self._idle.pop()
                if time.monotonic() - idle_since < _IDLE_S:
                    return connection
                connection.close()
        try:
            return self._connect(connecting_s)
        except (http.client.HTTPException, ValueError) as error:
            raise ConnectionError(str(error)) from error

    def _connect(self, connecting_s: float) -> socket.socket:
        host, port = self._server.hostname or "", self._server.port or (443 if self._tls else 80)
        first_hop = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else (host, port)
        if self._tls:
            maker: http.client.HTTPConnection = http.client.HTTPSConnection(
                *first_hop, timeout=connecting_s, context=self._tls
            )
            if self._proxy:
                maker.set_tunnel(host, port, self._proxy_headers)
        else:
            maker = http.client.HTTPConnection(*first_hop, timeout=connecting_s)
        maker.connect()
        connection: socket.socket = maker.sock
        return connection


def _tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    import certifi

    path = ca_bundle or certifi.where()
    try:
        return ssl.create_default_context(**{"capath" if Path(path).is_dir() else "cafile": path})  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"{path} holds no certificates ({error.strerror}). Check AWS_CA_BUNDLE.") from None

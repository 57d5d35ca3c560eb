"""What every request passes first and last: the token, the count, and an orderly end."""

import asyncio
import hmac
import json
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kfvision.server.metrics import Metrics

_DISCARDING_S = 10


def error_response(message: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"error": message}), status, headers, "application/json")


class Front:
    def __init__(self, app: ASGIApp, token: str | None, open_paths: Collection[str], metrics: Metrics) -> None:
        self._app, self._token, self._open_paths, self._metrics = app, token, open_paths, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, started_at = _Exchange(receive, send), time.perf_counter()
        app = self._app
        if not self._is_allowed(scope):
            message = "Send the server's token in the header Authorization: Bearer TOKEN."
            app = error_response(message, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
        try:
            await app(scope, exchange.receive, exchange.send)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, exchange.status).inc()
            if exchange.status == HTTPStatus.OK and scope["method"] == "POST":
                self._metrics.seconds.labels(route).observe(time.perf_counter() - started_at)
        await exchange.end()

    def _is_allowed(self, scope: Scope) -> bool:
        if not self._token or scope["path"] in self._open_paths:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token.encode())


class _Exchange:
    """A refusal goes out before its request has been read. If the connection were closed at that point, a client that
    is still sending would see a reset in place of the answer. So the response ends only when the request has.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.status = int(HTTPStatus.INTERNAL_SERVER_ERROR)
        self._is_read = self._is_held_open = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = int(message["status"])
        elif not self._is_read and self.status >= HTTPStatus.BAD_REQUEST:
            message, self._is_held_open = {**message, "more_body": True}, True
        await self._send(message)

    async def end(self) -> None:
        if self._is_held_open:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DISCARDING_S):
                    while not self._is_read:
                        await self.receive()
            await self._send({"type": "http.response.body"})

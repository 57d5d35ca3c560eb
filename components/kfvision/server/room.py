"""The one bound on what all requests together hold. Only the event loop's thread uses it."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from http import HTTPStatus
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import Request

MIB = 2**20

_LEAST_BYTES = MIB  # for a request or a file. It stands for the answer, and keeps small files from queueing without end
_FIRST_SECONDS, _SLOWEST_BYTES_PER_S = 30, 100_000


class Refusal(HTTPException):
    """A whole request is not answered. The message says what to change."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(status, message, {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None)


class Room:
    def __init__(self, request_mib: int, queue_mib: int) -> None:
        self.request_mib, self.queue_mib, self.held_bytes = request_mib, queue_mib, 0


class Place:
    """One request's part of the room, until the block ends."""

    def __init__(self, room: Room, request: Request) -> None:
        self._room, self._request, self._bytes = room, request, 0
        self._stated_bytes = int(request.headers.get("content-length", 0))  # uvicorn has checked its form

    def __enter__(self) -> Self:
        if self._request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal("Send the body without a Content-Encoding.", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        self._hold_body(self._stated_bytes)
        return self

    def __exit__(self, *_: object) -> None:
        self._hold(0)

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        """The body. A sender that stalls must not keep its place."""
        size, started_at, stream = 0, asyncio.get_running_loop().time(), self._request.stream()
        while True:
            try:
                async with asyncio.timeout_at(started_at + _FIRST_SECONDS + size / _SLOWEST_BYTES_PER_S):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise Refusal("The body came too slowly. Send it again.", HTTPStatus.REQUEST_TIMEOUT) from None
            if chunk is None:
                return
            size += len(chunk)
            self._hold_body(max(size, self._stated_bytes))
            yield chunk

    async def body(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    def hold_files(self, sizes: Iterable[int]) -> None:
        """In place of the body, which the caller has let go."""
        size = sum(max(one, _LEAST_BYTES) for one in sizes)
        if size > self._room.queue_mib * MIB:
            raise too_many_files(self._room.queue_mib)
        self._hold(size)

    def _hold_body(self, size: int) -> None:
        if size > self._room.request_mib * MIB:
            raise Refusal(
                f"The request is larger than {self._room.request_mib} MiB. "
                "Send fewer or smaller files, or raise the server's --request-mib.",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        self._hold(max(size, _LEAST_BYTES))

    def _hold(self, size: int) -> None:
        if self._room.held_bytes - self._bytes + size > self._room.queue_mib * MIB:
            raise Refusal("The server is full. Try again in a second.", HTTPStatus.SERVICE_UNAVAILABLE)
        self._room.held_bytes += size - self._bytes
        self._bytes = size


def too_many_files(queue_mib: int) -> Refusal:
    return Refusal(
        f"The request has too many files: the server holds {queue_mib} MiB, and each counts as at least 1 MiB. "
        "Send fewer, or raise the server's --queue-mib.",
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    )

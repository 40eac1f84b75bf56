"""Limits on each connection, so that a slow or stalled client holds nothing for long."""

import asyncio
from typing import Any, cast

from aiohttp import web

from coldaisle.web import replies

MAX_CONNECTIONS = 256
"""For each of `--listen` and the control socket, so that a crowd cannot keep the CLI out."""
IDLE_S = 75.0
"""To take a reply, and begin the next request."""


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, others: set["Connection"], *, is_local: bool) -> None:
        loop = asyncio.get_running_loop()
        unlogged: Any = None
        super().__init__(server, loop=loop, access_log=unlogged, auto_decompress=False)
        self.is_local = is_local
        """It came through the control socket."""
        self._others = others
        self._idle = False
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # aiohttp forgets its transport on closing, while a reply may still be stuck in it.
        self._wire = cast(asyncio.Transport, transport)
        self._others.add(self)
        if len(self._others) > MAX_CONNECTIONS:
            self._drop("429 Too Many Requests")
        else:
            self._allow(replies.REQUEST_S, "408 Request Timeout")

    def data_received(self, data: bytes) -> None:
        if self._idle:
            self._allow(replies.REQUEST_S, "408 Request Timeout")
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._others.discard(self)
        self.begin()
        super().connection_lost(exc)

    def begin(self) -> None:
        """A request's head is in, and its handler keeps its own time."""
        self._idle = False
        if self._deadline:
            self._deadline.cancel()

    def end(self) -> None:
        if self in self._others:
            self._allow(IDLE_S, None)
            self._idle = True

    def _allow(self, seconds: float, status: str | None) -> None:
        self.begin()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._drop, status)

    def _drop(self, status: str | None) -> None:
        if status:
            head = f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            self._wire.write(head.encode())
        self._wire.abort()

"""Pacing new connections to agents.

A TLS handshake costs as much as ten requests. A thousand at once would time each other out and
begin again for ever, and a hundred agents that hang would take a core between them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

HANDSHAKE_S = 0.005
"""The gateway's part, with OpenSSL 3.0."""
_AT_ONCE, _TURN_S = 8, 0.05
_RETRIES_AT_ONCE = 32


class Dialling:
    def __init__(self) -> None:
        self._first = asyncio.Semaphore(_AT_ONCE)
        self._retries = asyncio.Semaphore(_RETRIES_AT_ONCE)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """It is passed on after a moment, so that dead agents cannot hold up the rest."""
        await self._first.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._first.release)
            timer = asyncio.get_running_loop().call_later(_TURN_S, held.close)
            held.callback(timer.cancel)
            yield

    @contextlib.asynccontextmanager
    async def retry(self) -> AsyncIterator[None]:
        """For an agent that keeps failing. It is held to the end, so only time-outs use it up."""
        async with self._retries, self.turn():
            yield

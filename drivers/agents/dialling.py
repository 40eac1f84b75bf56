"""Pacing new connections to agents.

A TLS handshake costs as much as ten requests. A thousand at once would time each other out, and
begin again for ever.
"""

import asyncio
import contextlib
import statistics
from collections import deque
from collections.abc import AsyncIterator

HANDSHAKE_S = 0.005
"""The gateway's part, with OpenSSL 3.0."""
_AT_ONCE = 8
_SHORTEST_TURN_S = 0.05
_TURN_PER_USUAL = 3


class Dialling:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._took_s = deque([0.0], maxlen=2 * _AT_ONCE)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One that takes unusually long is passed on, so that dead agents hold up nobody."""
        await self._turns.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._turns.release)
            loop = asyncio.get_running_loop()
            turn_s = max(_TURN_PER_USUAL * statistics.median(self._took_s), _SHORTEST_TURN_S)
            held.callback(loop.call_later(turn_s, held.close).cancel)
            began_s = loop.time()
            yield
            self._took_s.append(loop.time() - began_s)

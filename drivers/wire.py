"""What the Modbus and BACnet drivers have in common: readings, failures and taking turns."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass

# Units that do not answer get at most one part in four of a shared line's time.
_REST_PER_WASTED_S = 3.0

Fence = Callable[[], bool]
"""Whether a write may still go out. It is asked after every wait, as the bytes are sent."""


class WireError(Exception):
    """A request that did not succeed. The message is the cause, for a person to read."""


class NoAnswerError(WireError):
    """Nothing usable came back. A write may or may not have been carried out."""


class RefusedError(WireError):
    """The device said no."""


@dataclass(frozen=True)
class Reading:
    raw: float = math.nan
    """The value in force, before scale and unit."""
    fault: str = ""
    """Why it cannot be used."""
    answered: bool = True
    """If not, the fault is the line's, and says nothing about the value."""
    overridden: str = ""
    """What outranks a write of ours, where the protocol shows that."""
    commandable: bool = False
    slot: float | None = None
    """For a commandable BACnet object: what is at our priority, or None."""

    @property
    def cell(self) -> float | None:
        """The content of the place that a write of ours goes to."""
        return self.slot if self.commandable else self.raw


class Turns:
    """Shares one line between units, so that dead ones cannot starve the rest."""

    def __init__(self, at_once: int) -> None:
        self._line = asyncio.Semaphore(at_once)
        self._doubtful = asyncio.Lock()
        self._rest_until_s = 0.0
        self._misses: dict[Hashable, int] = {}

    @contextlib.asynccontextmanager
    async def take(self, unit: Hashable) -> AsyncIterator[None]:
        now_s = asyncio.get_running_loop().time
        doubted = self._misses.get(unit, 0) >= 2 and 0 in self._misses.values()
        async with self._doubtful if doubted else contextlib.nullcontext():
            if doubted:
                await asyncio.sleep(self._rest_until_s - now_s())
            async with self._line:
                start_s = now_s()
                try:
                    yield
                except NoAnswerError:
                    self._misses[unit] = self._misses.get(unit, 0) + 1
                    self._rest_until_s = now_s() + _REST_PER_WASTED_S * (now_s() - start_s)
                    raise
                self._misses[unit] = 0

"""Child processes that call the GPU driver. A hung driver makes them unkillable."""

import asyncio
import contextlib
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process

from coldaisle.drivers.gpu.backend import Unresponsive

_MAX_STUCK = 3
_MAX_LINE_BYTES = 1 << 20


class Children:
    """Starts them, and stops starting them while too many will not die."""

    def __init__(self) -> None:
        self._abandoned: list[Process] = []

    async def start(self, *command: str, keep_stderr: bool = False) -> Process:
        self._abandoned = [child for child in self._abandoned if child.returncode is None]
        if len(self._abandoned) >= _MAX_STUCK:
            raise Unresponsive("the GPU driver is hung: earlier calls are still stuck in it")
        try:
            # In its own session, so that a Ctrl-C leaves it there for the hand-back.
            return await asyncio.create_subprocess_exec(
                *command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT if keep_stderr else DEVNULL,
                start_new_session=True,
                limit=_MAX_LINE_BYTES,
            )
        except OSError as error:
            raise Unresponsive(f"cannot run {command[0]}: {error.strerror}") from None

    def abandon(self, child: Process) -> None:
        """Kill it, without waiting."""
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        self._abandoned.append(child)

    async def reap(self) -> None:
        """Give the abandoned a moment to go."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.0):
                for child in self._abandoned:
                    await child.wait()

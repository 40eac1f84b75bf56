"""A node agent or a keeper as a process: from start-up to hand-back."""

import asyncio
import contextlib
import signal
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import structlog
from aiohttp import web

from coldaisle.config.errors import RunError
from coldaisle.safety.record import Record

_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

_log = structlog.get_logger()


class Tender(Protocol[_R_co]):
    """It keeps some equipment at what its leases allow, and is read-only until `activate`."""

    def activate(self, record: Record, /) -> None: ...

    async def step(self) -> None: ...

    async def run(self, on_step: Callable[[], None]) -> None: ...

    async def report(self) -> _R_co: ...

    async def hand_back(self, force: bool = False) -> _R_co: ...


@dataclass(frozen=True)
class Service(Generic[_R]):
    tender: Tender[_R]
    app: web.Application
    record_path: Path
    announce: Callable[[_R, int], None]
    """Logs the first report, and the port."""
    conclude: Callable[[_R], None]
    """Logs the last report, or raises RunError."""

    async def serve(
        self,
        active: bool,
        address: tuple[str, int],
        tls: ssl.SSLContext | None,
        notify: Callable[[str], None],
    ) -> None:
        """Until SIGTERM or SIGINT, and then hand back."""
        stop, tender = _stop_on_signals(), self.tender
        runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=1.0)
        async with contextlib.AsyncExitStack() as stack:
            if active:
                tender.activate(stack.enter_context(Record(self.record_path)))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await tender.step()
            await _listen(runner, address, tls)
            self.announce(await tender.report(), runner.addresses[0][1])
            notify("READY=1")
            async with asyncio.TaskGroup() as tasks:
                stepping = tasks.create_task(tender.run(lambda: notify("WATCHDOG=1")))
                await stop.wait()
                notify("STOPPING=1")
                # Before the cancel, which would cost an agent its worker and so the GPU driver.
                report = await tender.hand_back()
                stepping.cancel()
        self.conclude(report)

    async def release(self, force: bool) -> None:
        """Hand back what a stopped or crashed one left."""
        if not await asyncio.to_thread(self.record_path.exists):
            _log.info("nothing_on_record", state_dir=str(self.record_path.parent))
            return
        with Record(self.record_path) as record:
            self.tender.activate(record)
            self.conclude(await self.tender.hand_back(force))


def _stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _listen(
    runner: web.AppRunner, address: tuple[str, int], tls: ssl.SSLContext | None
) -> None:
    try:
        await web.TCPSite(runner, *address, ssl_context=tls).start()
    except OSError as error:
        raise RunError(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None

"""The keeper as a process: from start-up to hand-back."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path

import structlog
from aiohttp import web

from coldaisle.config.errors import RunError
from coldaisle.drivers.agents.protocol import COMMAND_PATH
from coldaisle.drivers.agents.routes import answer
from coldaisle.drivers.agents.service import listen, stop_on_signals
from coldaisle.drivers.routing.keeper import Keeper
from coldaisle.drivers.routing.protocol import MAX_MESSAGE_BYTES, REPORT_PATH, Command, Pin, Report
from coldaisle.safety.record import Record

_RECORD = "keeper.json"

_log = structlog.get_logger()


async def serve(
    socket: str,
    state_dir: Path | None,
    address: tuple[str, int],
    tls: ssl.SSLContext | None,
    notify: Callable[[str], None],
) -> None:
    """Until SIGTERM or SIGINT, and then hand back. Read-only without a state directory."""
    stop, keeper = stop_on_signals(), Keeper(socket)
    app, handle = (
        web.Application(client_max_size=MAX_MESSAGE_BYTES),
        partial(answer, keeper, Command),
    )
    app.add_routes([web.get(REPORT_PATH, handle), web.post(COMMAND_PATH, handle)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    async with contextlib.AsyncExitStack() as stack:
        if state_dir is not None:
            keeper.activate(stack.enter_context(Record(state_dir / _RECORD)))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await keeper.step()
        await listen(runner, address, tls)
        _log.info("keeper_started", port=runner.addresses[0][1], active=state_dir is not None)
        notify("READY=1")
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(keeper.run(lambda: notify("WATCHDOG=1")))
            await stop.wait()
            notify("STOPPING=1")
            report = await keeper.hand_back()
            stepping.cancel()
    _conclude(report)


async def release(socket: str, state_dir: Path, force: bool) -> None:
    """Hand back what a stopped or crashed keeper left."""
    if not await asyncio.to_thread((state_dir / _RECORD).exists):
        _log.info("nothing_on_record", state_dir=str(state_dir))
        return
    with Record(state_dir / _RECORD) as record:
        keeper = Keeper(socket)
        keeper.activate(record)
        _conclude(await keeper.hand_back(force))


def _conclude(report: Report) -> None:
    if left := report.leftovers():
        raise RunError("\n".join(left))
    if pinned := [name for name, status in report.servers.items() if status.pin != Pin()]:
        hint = "they are on a variant, or between two: `coldaisle release` switches them back"
        _log.warning("servers_pinned", servers=pinned, hint=hint)
    else:
        _log.info("nothing_held")

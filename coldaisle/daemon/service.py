"""The gateway as a process: its signals, its sockets, and a hand-back however it ends."""

import asyncio
import contextlib
import math
import signal
from pathlib import Path

from coldaisle.calibration.model import Model
from coldaisle.config.errors import RunError
from coldaisle.config.load import load_site
from coldaisle.daemon.clock import steady_clock
from coldaisle.daemon.extensions import EXTENSIONS
from coldaisle.daemon.gateway import Gateway
from coldaisle.daemon.hand_back import not_handed_back
from coldaisle.daemon.state import State
from coldaisle.logs import describe
from coldaisle.notify import notify
from coldaisle.web.app import Extension, Listen, serve
from coldaisle.web.board import Board


async def run_gateway(
    path: Path,
    active: bool,
    duration_s: float,
    listen: Listen | None,
    model: Model | None = None,
    step_test: bool = False,
    extensions: tuple[Extension, ...] = EXTENSIONS,
) -> None:
    site, clock = load_site(path), steady_clock()
    async with contextlib.AsyncExitStack() as opened:
        state = opened.enter_context(State(site.state_dir))
        board = Board(site, clock, active)
        gateway = Gateway(path, site, state, clock, active, board, model, step_test)
        # The handlers stay in place, so that a second signal cannot cut a hand-back short.
        stop, on = asyncio.Event(), asyncio.get_running_loop().add_signal_handler
        on(signal.SIGTERM, stop.set)
        on(signal.SIGINT, stop.set)
        on(signal.SIGHUP, gateway.request_reload)
        await opened.enter_async_context(serve(board, listen, extensions))

        running, stopping = asyncio.create_task(gateway.run()), asyncio.create_task(stop.wait())
        await asyncio.wait(
            (running, stopping),
            timeout=duration_s if math.isfinite(duration_s) else None,
            return_when=asyncio.FIRST_COMPLETED,
        )
        notify("STOPPING=1")
        running.cancel()
        stopping.cancel()
        (ending,) = await asyncio.gather(running, return_exceptions=True)
        left = await gateway.close()

    problems = [f"the gateway failed: {describe(ending)}"] if isinstance(ending, Exception) else []
    if left:
        problems.append(not_handed_back(left))
    if problems:
        raise RunError("\n".join(problems))

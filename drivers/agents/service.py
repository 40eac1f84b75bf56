"""The node agent as a process: from start-up to hand-back."""

import asyncio
import contextlib
import signal
import ssl
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import structlog
from aiohttp import web

from coldaisle.config.errors import RunError
from coldaisle.drivers.agents.core import Agent
from coldaisle.drivers.agents.protocol import Report
from coldaisle.drivers.agents.routes import agent_app
from coldaisle.drivers.gpu.nvml import NvmlBackend
from coldaisle.drivers.gpu.smi import SmiBackend
from coldaisle.safety.record import Record

_RECORD = "agent.json"

_log = structlog.get_logger()


@contextlib.asynccontextmanager
async def _agent(
    backend_name: str, state_dir: Path | None, guard_k: float | None
) -> AsyncIterator[Agent]:
    """Active if it has a state directory."""
    backend = SmiBackend() if backend_name == "smi" else NvmlBackend()
    # nvidia-smi is a new process at every reading.
    agent = Agent(backend, period_s=2.0 if backend_name == "smi" else 1.0, guard_k=guard_k)
    async with contextlib.AsyncExitStack() as stack:
        if state_dir is not None:
            agent.activate(stack.enter_context(Record(state_dir / _RECORD)))
        stack.push_async_callback(backend.close)
        yield agent


async def serve(
    backend_name: str,
    state_dir: Path | None,
    guard_k: float,
    address: tuple[str, int],
    tls: ssl.SSLContext | None,
    notify: Callable[[str], None],
) -> None:
    """Until SIGTERM or SIGINT, and then hand back. Read-only without a state directory."""
    stop = stop_on_signals()
    async with _agent(backend_name, state_dir, guard_k) as agent:
        runner = web.AppRunner(agent_app(agent), access_log=None, shutdown_timeout=1.0)
        await runner.setup()
        try:
            await agent.step()
            await listen(runner, address, tls)
            await _announce(agent, runner.addresses[0][1])
            notify("READY=1")
            async with asyncio.TaskGroup() as tasks:
                stepping = tasks.create_task(agent.run(lambda: notify("WATCHDOG=1")))
                await stop.wait()
                notify("STOPPING=1")
                # Before the cancel, which would cost the worker and the driver that it holds.
                report = await agent.hand_back()
                stepping.cancel()
        finally:
            await runner.cleanup()
    _conclude(report)


async def release(backend_name: str, state_dir: Path, force: bool) -> None:
    """Hand back what a stopped or crashed agent left."""
    if not await asyncio.to_thread((state_dir / _RECORD).exists):
        _log.info("nothing_on_record", state_dir=str(state_dir))
        return
    async with _agent(backend_name, state_dir, None) as agent:
        _conclude(await agent.hand_back(force))


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def listen(
    runner: web.AppRunner, address: tuple[str, int], tls: ssl.SSLContext | None
) -> None:
    try:
        await web.TCPSite(runner, *address, ssl_context=tls).start()
    except OSError as error:
        raise RunError(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None


async def _announce(agent: Agent, port: int) -> None:
    report = await agent.report()
    _log.info("agent_started", port=port, active=report.active, gpus=len(report.gpus))
    if report.active and not all(status.gpu.persistent for status in report.gpus):
        _log.warning("persistence_mode_off", hint="caps can vanish: run nvidia-smi -pm 1")


def _conclude(report: Report) -> None:
    if any(map(report.obstacle, report.outstanding)):
        raise RunError("\n".join(report.leftovers()))
    if report.outstanding:
        _log.warning(
            "held_within_power_budget",
            gpus=report.outstanding,
            hint="the gateway restores them, as does `coldaisle agent --release --force`",
        )
    else:
        _log.info("nothing_held")

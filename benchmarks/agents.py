"""What a node agent costs its server, and what a fleet of them (1,280) costs a gateway.

    python -m benchmarks.agents [AGENTS]

The agent runs on the tests' NVML stand-in, so a real driver's own memory and time are not counted.
"""

import asyncio
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import structlog
from aiohttp import web
from msgspec.structs import replace

from coldaisle.config.layout import Layout
from coldaisle.config.site import Site
from coldaisle.drivers.agents.core import Agent
from coldaisle.drivers.agents.gateway import AgentSource, AgentWriter
from coldaisle.drivers.agents.routes import agent_app
from coldaisle.drivers.gpu.backend import Gpu
from coldaisle.models.snapshot import Snapshot
from coldaisle.safety import approved
from coldaisle.safety.record import Record
from tests.support.agents import AgentProcess
from tests.support.nvml import StandIn

PERIOD_S, STEPS, WARM_UP = 2.0, 20, 5


async def drive(url, servers, folder, cpu_s):
    """Command every agent at every step. Returns the share of a core, and the last readings."""
    limits = {"min_power_w": 200, "max_power_w": 700, "min_clock_mhz": 345, "max_clock_mhz": 1980}
    group = {"names": f"s[1-{servers}]", "gpu_type": "h", "rest_power_w": 0, "rest_max_power_w": 0}
    site = Site(gpu_types={"h": limits | {"throttle_c": 87}}, servers=[group | {"agent": url}])
    layout, none = Layout(site), np.zeros(0)
    source, ones = AgentSource(layout, time.monotonic), np.ones(layout.gpu_count)
    with Record(folder / f"gateway-{servers}.json") as record:
        writer, polling = AgentWriter(source, record), asyncio.create_task(source.run())
        for step in range(STEPS):
            if step == WARM_UP:
                began = time.monotonic(), cpu_s()
            terms = (400 + step) * ones, 1200 * ones, 700 * ones, ones < 0, 30.0
            stamp = approved._SEAL, time.monotonic(), step
            writer.submit(approved.Approved(*stamp, none, none, none, *terms, none, none, ()))
            await asyncio.sleep(PERIOD_S)
            snapshot = Snapshot.blank(layout, time.monotonic())
            source.fill(snapshot)
        share = (cpu_s() - began[1]) / (time.monotonic() - began[0])
        await writer.pause()
        polling.cancel()
        await asyncio.wait([polling])
    return share, snapshot.gpus


async def one_agent(folder):
    with AgentProcess(StandIn(folder).env, folder, "--active") as agent:
        url, pid = f"http://127.0.0.1:{await agent.port()}", agent.process.pid
        stats = Path("/proc").glob("[0-9]*/stat")  # noqa: ASYNC240
        family = [Path(f"/proc/{pid}"), *(s.parent for s in stats if parent_of(s) == pid)]

        def cpu_s():
            tasks = (task for member in family for task in member.glob("task/*/schedstat"))
            return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

        share, _ = await drive(url, 1, folder, cpu_s)
        rss, pss = ([size_mb(member, kind) for member in family] for kind in ("Rss", "Pss"))
    print(
        f"One agent and its worker, 8 GPUs: {rss[0]:.0f} + {rss[1]:.0f} MB resident, "
        f"{sum(pss):.0f} MB with shared pages divided (PSS), {share:.2%} of a core"
    )


def size_mb(process, kind):
    return int((process / "smaps_rollup").read_text().split(f"{kind}:")[1].split()[0]) * 1024 / 1e6


def parent_of(stat):
    try:
        return int(stat.read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None


class PlainGpus:
    def __init__(self, name):
        self._gpus = {
            f"{name}-{i}": Gpu(f"{name}-{i}", i, "H100", "", *[60.0] * 6) for i in range(8)
        }
        for uuid, gpu in self._gpus.items():
            self._gpus[uuid] = replace(gpu, cap_w=700.0, min_cap_w=200.0, max_cap_w=700.0)

    async def read(self):
        return list(self._gpus.values())

    async def set_cap(self, allowed):
        self._gpus[allowed.uuid] = replace(self._gpus[allowed.uuid], cap_w=allowed.cap_w)

    async def set_ceiling(self, allowed):
        pass


def host_fleet(listener, size):
    """Every tenth agent takes requests and never answers."""

    @web.middleware
    async def stall(request, handler):
        if request.match_info["name"].endswith("0"):
            await asyncio.sleep(10)
        return await handler(request)

    async def build():
        agents = {f"s{n}": Agent(PlainGpus(n), period_s=5) for n in range(1, size + 1)}
        for agent in agents.values():
            agent.activate(SimpleNamespace(entries={}, put=lambda *_: None))
        app = agent_app(agents)
        app.middlewares.append(stall)
        tasks.extend(asyncio.create_task(agent.run()) for agent in agents.values())
        return app

    tasks = []
    web.run_app(build(), sock=listener, print=None, access_log=None, backlog=4096)


def fleet(folder, size):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    host = multiprocessing.get_context("fork").Process(target=host_fleet, args=[listener, size])
    host.start()
    try:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{{name}}"
        share, gpus = asyncio.run(drive(url, size, folder, time.process_time))
    finally:
        host.kill()
    current = np.mean(gpus.applied_sequence >= STEPS - 2)
    print(
        f"A gateway with {size:,} agents, a tenth of them silent: {share:.0%} of a core; "
        f"{current:.1%} of GPUs confirmed one of the last two commands"
    )


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(one_agent(Path(scratch)))
        fleet(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1280)

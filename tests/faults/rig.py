"""A small hall for real gateways and agents to run: its true state is at hand, and can be broken.

The devices are served by the test's own event loop, so nothing here may block it.
"""

import asyncio
import contextlib
import json
import signal
import time

import tomli_w

from tests.support.agents import AgentProcess
from tests.support.modbus_devices import ModbusBus, Unit
from tests.support.nvml import StandIn
from tests.support.processes import PATIENCE_S, Gateway, coldaisle
from tests.support.proxies import AgentProxy

SAFE_C, TAKEN_C, FOUND_C = 17.0, 19.0, 20.0
"""Units are found above `setpoint_max_c`, so they are taken whatever the planner's prices say."""
COOL_C = 35
LEASE_S = 4.0
REST_W, SHARE_W, FOUND_W = 1000, 500, 700
GPUS_W = 16 * SHARE_W
"""What the budget leaves for the GPUs of the two servers."""

_SETPOINT, _HEARTBEAT, _INLET, _RETURN, _LEAK, _ENABLE, _LIMIT = 10, 20, 0, 5, 9, 12, 15


def logged(process, event, *words):
    """The log's lines for this event that hold all the words."""
    lines = (line for line in process.log.split("\n")[:-1] if line.startswith("{"))
    entries = (json.loads(line) for line in lines if f'"event": "{event}"' in line)
    return [entry for entry in entries if all(word in str(entry) for word in words)]


class Cooler(Unit):
    def __init__(self):
        holding = {_SETPOINT: round(FOUND_C * 10), _HEARTBEAT: 0}
        super().__init__(holding, {_INLET: 220, _RETURN: 450, _LEAK: 0, _ENABLE: 1})

    @property
    def setpoint_c(self):
        return self.holding[_SETPOINT] / 10

    @setpoint_c.setter
    def setpoint_c(self, value):
        self.holding[_SETPOINT] = round(value * 10)

    @property
    def written_c(self):
        return [values[0] / 10 for _, address, values in self.writes if address == _SETPOINT]

    def leak(self):
        self.input[_LEAK] = 1

    def dry(self):
        self.input[_LEAK] = 0

    def signal_limit(self, device, watts):
        """Returns its point."""
        self.input[_LIMIT] = watts
        return _point(device, "input", _LIMIT)

    def lose_limit(self):
        del self.input[_LIMIT]

    def withdraw_permission(self):
        self.input[_ENABLE] = 0

    def show_inlet(self, raw):
        self.input[_INLET] = raw

    async def watchdog(self, timeout_s):
        """Back to its own setpoint whenever the heartbeat stops."""
        while True:
            count = self.holding[_HEARTBEAT]
            await asyncio.sleep(timeout_s)
            if count == self.holding[_HEARTBEAT]:
                self.setpoint_c = FOUND_C


def heartbeat_of(device):
    return {"point": _point(device, "holding", _HEARTBEAT), "period_s": 0.5}


def enable_of(device):
    return _point(device, "input", _ENABLE)


def _point(device, table, address, **keys):
    return {"device": device, "table": table, "address": address, **keys}


class Server:
    """Eight GPUs, and an agent that the gateway reaches through `link`."""

    def __init__(self, rig, name):
        self._rig, self._folder = rig, rig.folder / name
        self._folder.mkdir()
        self.gpus = StandIn(self._folder, 8)
        for gpu in self.gpus:  # So cool that only the budget sets their caps.
            gpu.temp_c, gpu.memory_c = COOL_C, COOL_C
        self.link = AgentProxy(0)

    def agent_process(self, *flags):
        process = AgentProcess(self.gpus.env | self._rig.env, self._folder, *flags)
        return self._rig.adopt(process)

    async def start(self):
        self.agent = self.agent_process("--active")
        self.link.target = "127.0.0.1", await self.agent.port()

    @property
    def is_as_found(self):
        return (self.gpus.caps_w, self.gpus.ceilings_mhz) == ([FOUND_W] * 8, [None] * 8)


class Rig(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.site_file, self.env = folder, folder / "site.toml", {}
        self.site = {
            "state_dir": "state",
            "control": {"period_s": 0.5, "plan_period_s": 3, "lease_s": LEASE_S},
            "limits": {"cap_rise_w_per_s": 500},
            "gpu_types": {
                "h100": {
                    "min_power_w": 200,
                    "max_power_w": FOUND_W,
                    "min_clock_mhz": 345,
                    "max_clock_mhz": 1980,
                    "throttle_c": 87,
                }
            },
            "screening": {"gpu_frozen_after_s": 3600},  # The stand-in's readings never move.
            **{table: {} for table in ("devices", "zones", "units", "budgets")},
            "servers": [],
        }
        self.coolers = {}
        self._processes, self._tasks = [], []

    def adopt(self, process):
        self._processes.append(process)
        return self.enter_context(process)

    def spawn(self, work):
        """Runs until the test ends. Its failure is the test's."""
        self._tasks.append(task := asyncio.create_task(work))
        self.callback(task.cancel)
        return task

    async def bus(self, protocol="modbus-tcp", **units):
        """Each unit becomes a device of that name."""
        bus = ModbusBus(dict(enumerate(units.values(), 1)), protocol)
        await self.enter_async_context(bus)
        self.coolers |= units
        for unit_id, name in enumerate(units, 1):
            self.site["devices"][name] = bus.device(unit_id, timeout_s=0.5, settle_s=1)
        return bus

    async def zone(self, name, inlets_on=None):
        """A zone with one Cooler, all of the same name."""
        cooler = Cooler()
        await self.bus(**{name: cooler})
        self.describe_zone(name, inlets_on)
        return cooler

    def describe_zone(self, name, inlets_on=None):
        air = inlets_on or name
        self.site["zones"][name] = {
            "setpoint_min_c": SAFE_C,
            "safe_setpoint_c": SAFE_C,
            "unattended_max_c": TAKEN_C,
            "setpoint_max_c": TAKEN_C,
            "ride_through_s": 0,
            "inlets": [_point(air, "input", _INLET, scale=0.1, sentinels=[32767])],
            "leak": _point(name, "input", _LEAK),
        }
        self.site["units"][name] = {
            "zone": name,
            "capacity_kw": 20,
            "setpoint": _point(name, "holding", _SETPOINT, scale=0.1),
            # Taken for the inlet, this would trip the zone.
            "return_air": _point(air, "input", _RETURN, scale=0.1),
        }

    def describe_server(self, name, **keys):
        rest = {"rest_power_w": REST_W, "rest_max_power_w": REST_W}
        self.site["servers"].append({"names": name, "gpu_type": "h100", **rest, **keys})

    async def two_servers(self):
        """On one budget. The first is served first, so it borrows from the second's share."""
        self.servers = Server(self, "first"), Server(self, "second")
        self.site["budgets"]["row"] = {"limit_kw": (GPUS_W + 2 * REST_W) / 1000}
        for name, priority, server in zip(("first", "second"), (1, 0), self.servers, strict=True):
            await self.enter_async_context(server.link)
            url = f"http://127.0.0.1:{server.link.port}"
            self.describe_server(
                name, agent=url, budget="row", priority=priority, max_slowdown=0.02
            )
        await asyncio.gather(*(server.start() for server in self.servers))
        return self.servers

    @property
    def caps_w(self):
        return [cap_w for server in self.servers for cap_w in server.gpus.caps_w]

    async def borrowing(self):
        """Waits for the two servers' steady state."""
        first = self.servers[0].gpus
        await self.until(
            lambda: (
                min(first.caps_w) > SHARE_W + 50
                and sum(self.caps_w) <= GPUS_W
                and all(first.ceilings_mhz)
            )
        )

    async def keep_budget(self):
        """Fails if the caps in force ever add up to more than the budget."""
        while True:
            caps_w = self.caps_w
            # Two looks that agree are of one instant.
            assert sum(caps_w) <= GPUS_W or caps_w != self.caps_w, f"{caps_w}\n{self._logs()}"
            await asyncio.sleep(0.01)

    def write_site(self):
        self.site_file.write_text(tomli_w.dumps(self.site))

    def start(self, **options):
        self.write_site()
        self.gateway = self.adopt(Gateway(self.site_file, "--active", env=self.env, **options))
        return self.gateway

    async def until(self, condition):
        deadline_s = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            for task in self._tasks:
                if task.done() and not task.cancelled():
                    task.result()
            assert time.monotonic() < deadline_s, self._logs()
            await asyncio.sleep(0.1)
        return value

    async def log(self, event, *words, of=None, count=1):
        """Waits for the `count`th such line in the log of the gateway, or `of` another process."""
        await self.until(lambda: len(logged(of or self.gateway, event, *words)) >= count)

    async def steps(self, count):
        await asyncio.to_thread(self.gateway.step, count)

    async def stop(self, process, number=signal.SIGTERM):
        return await asyncio.to_thread(process.stop, number)

    async def release(self, *flags):
        done = await asyncio.to_thread(coldaisle, "release", "--config", self.site_file, *flags)
        assert done.returncode == 0, done.stderr
        return done.stderr

    async def __aexit__(self, *failure):
        await super().__aexit__(*failure)
        for task in self._tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        for process in self._processes:
            assert "Traceback" not in process.log, process.log

    def _logs(self):
        return "\n".join(process.log[-6000:] for process in self._processes)

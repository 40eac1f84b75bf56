"""A large hall's equipment on loopback, for benchmarks/scale.py.

The agents are the real ones, each on its own address with its own certificate. The GPUs and the
cooling units beneath them only make plausible readings: the simulated hall would take the cores
that are being measured.
"""

import asyncio
import contextlib
import gc
import math
import random
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import structlog
from aiohttp import web
from bacpypes3.local.binary import BinaryInputObject

from coldaisle.drivers.agents.core import Agent
from coldaisle.drivers.agents.routes import agent_app
from coldaisle.drivers.agents.tls import tls_context
from coldaisle.drivers.gpu.backend import Gpu
from coldaisle.drivers.sim.tenants import GPU_TYPES
from tests.support.bacnet_devices import Controller, sensor, setpoint
from tests.support.modbus_devices import ModbusBus, Unit

ZONE_SERVERS = 32
REAL_AGENT = "127.1.1.1"
"""Left to a process of its own."""
AILMENTS = "refuses", "hangs", "too slow", "slow"
_DELAY_S = {"hangs": 60.0, "too slow": 3.0, "slow": 1.0}
_SENSORS = "supply", "return", "power", "inlet", "inlet 2", "dew point"
_IDLE_S = 2.5
"""An agent steps at every command. Only its own steps between them are left out."""
_SERVER_KW = 7.2
"""Under a server's 8 kW at its worst, so every GPU has a lease, renewed at every step."""


def names_in(zone):
    return [f"127.1.{zone + 1}.{n + 1}" for n in range(ZONE_SERVERS)]


def ailment_of(name):
    """Every tenth server has one."""
    zone, n = (int(part) - 1 for part in name.split(".")[2:])
    tens, rest = divmod(zone * ZONE_SERVERS + n, 10)
    return AILMENTS[tens % len(AILMENTS)] if rest == 5 else None


def site_table(zones, port, devices):
    """Each zone has a budget, 32 servers, a Modbus unit and a BACnet unit."""
    site = {
        "name": "scale",
        "state_dir": "state",
        "agents": {"ca_file": "ca.crt", "cert_file": "gateway.crt", "key_file": "gateway.key"},
        "gpu_types": {"h100": GPU_TYPES["h100"]},
        "devices": devices,
        **{"zones": {}, "units": {}, "budgets": {}, "servers": []},
    }
    for z in range(zones):
        zone, points = f"zone-{z}", [_modbus_points(f"modbus-{z}"), _bacnet_points(f"bacnet-{z}")]
        site["zones"][zone] = {
            "setpoint_max_c": 27,
            "safe_setpoint_c": 18,
            "unattended_max_c": 22,
            "inlets": [unit[key] for unit in points for key in ("inlet", "inlet 2")],
            "dew_point": points[z % 2]["dew point"],
        }
        for unit in points:
            site["units"][unit["setpoint"]["device"]] = {
                "zone": zone,
                "capacity_kw": 180,
                **{key: unit[key] for key in ("setpoint", "fan", "power")},
                **{"supply_air": unit["supply"], "return_air": unit["return"]},
                "heartbeat": {"point": unit["beat"], "armed": unit["armed"]},
            }
        site["budgets"][zone] = {"limit_kw": _SERVER_KW * ZONE_SERVERS}
        site["servers"].append(
            {
                "names": f"127.1.{z + 1}.[1-{ZONE_SERVERS}]",
                **{"gpu_type": "h100", "rest_power_w": 1800, "rest_max_power_w": 2400},
                **{"zone": zone, "budget": zone, "max_slowdown": 0.1},
                "agent": f"https://{{name}}:{port}",
            }
        )
    return site


def _modbus_points(device):
    def point(table, address, **keys):
        return {"device": device, "table": table, "address": address, "type": "int16", **keys}

    points = {key: point("input", i, scale=0.01) for i, key in enumerate(_SENSORS)}
    points |= {key: point("holding", i, scale=0.1) for i, key in enumerate(("setpoint", "fan"))}
    points["power"]["unit"] = "kW"
    return points | {"beat": point("holding", 2), "armed": point("discrete", 0)}


def _bacnet_points(device):
    objects = {key: f"AI{i}" for i, key in enumerate(_SENSORS)}
    objects |= {"setpoint": "AV0", "fan": "AV1", "beat": "AV2", "armed": "BI0"}
    points = {key: {"device": device, "object": name} for key, name in objects.items()}
    points["power"]["unit"] = "kW"
    return points


def _air(setpoint_c):
    """In the order of _SENSORS."""
    values = setpoint_c, setpoint_c + 12, 60 - setpoint_c, setpoint_c + 2, setpoint_c + 3, 8
    return [value + random.gauss(0, 0.05) for value in values]


class _Gpus:
    def __init__(self, name):
        self._uuids = [f"GPU-{name:0>34}-{i}" for i in range(8)]
        self._cap_w = dict.fromkeys(self._uuids, 700.0)
        self._ceiling_mhz = dict.fromkeys(self._uuids, 1980.0)
        self._phase = random.uniform(0, 2 * math.pi)

    async def read(self):
        wanted_w = 520 + 150 * math.sin(time.monotonic() / 40 + self._phase)
        return [self._read(i, uuid, wanted_w) for i, uuid in enumerate(self._uuids)]

    def _read(self, index, uuid, wanted_w):
        cap_w, clock_mhz = self._cap_w[uuid], self._ceiling_mhz[uuid]
        power_w = round(min(wanted_w * clock_mhz / 1980, cap_w) - 10 * random.random(), 3)
        temp_c = float(round(28 + 0.06 * power_w + random.random()))
        readings = temp_c, temp_c + 5, 87 - temp_c, power_w, clock_mhz, 0.95, False, cap_w, cap_w
        limits = 700.0, 200.0, 700.0, 345.0, 1980.0, 15.0, 87.0, 95.0
        return Gpu(uuid, index, "NVIDIA H100 80GB HBM3", "", *readings, *limits)

    async def set_cap(self, allowed):
        self._cap_w[allowed.uuid] = allowed.cap_w

    async def set_ceiling(self, allowed):
        self._ceiling_mhz[allowed.uuid] = allowed.ceiling_mhz or 1980.0


class _InLine(ThreadPoolExecutor):
    """These agents keep their records in memory, so they need no thread to wait on a disk."""

    def submit(self, work, *arguments):
        done = Future()
        done.set_result(work(*arguments))
        return done


async def _serve_agent(name, port, folder, counts):
    ailment = ailment_of(name)

    @web.middleware
    async def ail(request, handler):
        counts[request.method] += 1
        if ailment:
            await asyncio.sleep(_DELAY_S[ailment])
        return await handler(request)

    agent = Agent(_Gpus(name), name, period_s=_IDLE_S)
    agent.activate(SimpleNamespace(entries={}, put=lambda *_: None))
    app = agent_app(agent)
    app.middlewares.append(ail)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    files = (folder / "agents" / f"{name}.{kind}" for kind in ("crt", "key"))
    tls = tls_context(folder / "ca.crt", *files, server=True)
    await web.TCPSite(runner, name, port, ssl_context=tls).start()
    return asyncio.create_task(agent.run())


async def _serve(zones, port, folder, pipe):
    counts, devices, units, tasks = Counter(), {}, [], []
    (loop := asyncio.get_running_loop()).set_default_executor(_InLine())
    async with contextlib.AsyncExitStack() as stack:
        for z in zones:
            for name in names_in(z):
                if name != REAL_AGENT and ailment_of(name) != "refuses":
                    tasks.append(await _serve_agent(name, port, folder, counts))
            unit = Unit(holding={0: 180, 1: 1000, 2: 0}, discrete={0: 1})
            armed = BinaryInputObject(
                objectIdentifier="binary-input,0", objectName="armed", presentValue="active"
            )
            inputs = [sensor(i, 0.0) for i in range(len(_SENSORS))]
            commands = [setpoint(i, value) for i, value in enumerate((18.0, 100.0, 0.0))]
            for key, device in (
                ("modbus", ModbusBus({1: unit})),
                ("bacnet", Controller([*inputs, *commands, armed])),
            ):
                devices[f"{key}-{z}"] = (await stack.enter_async_context(device)).device()
            units.append((unit, inputs, commands[0]))
        breathing = asyncio.create_task(_breathe(units))
        await asyncio.sleep(0)
        gc.freeze()
        pipe.send(devices)
        loop.add_reader(pipe, lambda: pipe.recv() and pipe.send(counts))
        await breathing


async def _breathe(units):
    while True:
        for unit, inputs, command in units:
            unit.input = dict(enumerate(round(100 * v) for v in _air(unit.holding[0] / 10)))
            for item, value in zip(inputs, _air(float(command.presentValue)), strict=True):
                item.presentValue = value
            await asyncio.sleep(0)
        await asyncio.sleep(10)


def host(zones, port, folder, pipe):
    """Sends its devices' tables when ready, and then its count of requests whenever asked."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory(), processors=[lambda *_: ""])
    random.seed(zones[0])
    asyncio.run(_serve(zones, port, folder, pipe))

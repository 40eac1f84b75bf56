"""The hall's BACnet/IP device. Setpoints, fans and heartbeats have priority arrays."""

import asyncio
import math
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from bacpypes3.app import Application
from bacpypes3.basetypes import PriorityValue
from bacpypes3.errors import ExecutionError
from bacpypes3.local.analog import AnalogInputObject, AnalogValueObjectCmd
from bacpypes3.local.binary import BinaryInputObject
from bacpypes3.local.device import DeviceObject
from bacpypes3.local.networkport import NetworkPortObject

from coldaisle.config.bacnet import BacnetPoint
from coldaisle.drivers.sim.faces.live import LOOPBACK, LiveHall

_DEVICE_ID = 1001
_UNITS = {"kW": "kilowatts", "L/min": "liters-per-minute", "kPa": "kilopascals", "%": "percent"}
_PROGRAM_SLOTS = range(8, 16)
"""Priorities 9 to 16. A watchdog clears these, and leaves an operator's."""


@asynccontextmanager
async def serve_bacnet(live: LiveHall) -> AsyncIterator[int]:
    """Yields the port."""
    # bacpypes3 binds with SO_REUSEPORT, so left to itself it could pick a port that is in use.
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    # A /32 address has no broadcast socket.
    network = NetworkPortObject(
        f"{LOOPBACK}/32:{port}", objectIdentifier=("network-port", 1), objectName="loopback"
    )
    identity = DeviceObject(objectIdentifier=("device", _DEVICE_ID), objectName="simulated hall")
    device = _BacnetFace(live)
    app = _App.from_object_list([identity, network, *device.objects])
    app.hall_device = device
    try:
        (link,) = app.link_layers.values()
        while link.server.local_transport is None:  # noqa: ASYNC110 (its event is private)
            await asyncio.sleep(0.001)
        yield port
    finally:
        app.close()
        await asyncio.sleep(0)


class _BacnetFace:
    def __init__(self, live: LiveHall) -> None:
        self.live = live
        layout, actuators, found = live.layout, live.layout.actuators, live.hall.cooling.found
        self._points = live.sensors(BacnetPoint)
        self._inputs = {
            i: _input(point, layout.sensors[i].key) for i, point in self._points.items()
        }
        self._settings = {
            i: _command(point, actuators[i].key, found[i], actuators[i].kind.measure.bacnet_units)
            for i, point in live.actuators(BacnetPoint).items()
        }
        self._beats = {
            unit: _command(point, f"{list(layout.equipment)[unit]}.heartbeat", 0, "no-units")
            for unit, point in live.heartbeats(BacnetPoint).items()
        }
        self.objects = [*self._inputs.values(), *self._settings.values(), *self._beats.values()]
        self._shown_s = math.nan

    def catch_up(self) -> None:
        """Show the latest readings, and empty the slots that a watchdog has overruled."""
        shown = self.live.shown
        if shown.time_s == self._shown_s:
            return
        self._shown_s = shown.time_s
        for index, item in self._inputs.items():
            raw = self._points[index].to_raw(float(shown.sensors.value[index]))
            item.presentValue = int(raw) if isinstance(item, BinaryInputObject) else raw
        for index, item in self._settings.items():
            if _commanded(item) and not self.live.hall.cooling.held[index]:
                for slot in _PROGRAM_SLOTS:
                    item.priorityArray[slot] = PriorityValue(null=())
                self._obey(index)

    def written(self, target: Any) -> None:
        for unit, item in self._beats.items():
            if item is target:
                self.live.beat(unit, float(item.presentValue))
        for index, item in self._settings.items():
            if item is target:
                self._obey(index)

    def _obey(self, index: int) -> None:
        hall, item = self.live.hall, self._settings[index]
        if _commanded(item):
            hall.cooling.write(index, float(item.presentValue), hall.time_s)
        else:
            hall.cooling.release(index, hall.time_s)


class _App(Application):  # type: ignore[misc]
    hall_device: _BacnetFace

    async def indication(self, apdu: Any) -> None:
        self.hall_device.catch_up()
        await super().indication(apdu)

    async def do_WritePropertyRequest(self, apdu: Any) -> None:
        self.hall_device.live.count_write("bacnet")
        target = self.get_object_id(apdu.objectIdentifier)
        if target is not None and not (
            isinstance(target, _Commandable) and apdu.propertyIdentifier.attr == "presentValue"
        ):
            raise ExecutionError(errorClass="property", errorCode="writeAccessDenied")
        await super().do_WritePropertyRequest(apdu)
        self.hall_device.written(target)

    async def do_WritePropertyMultipleRequest(self, apdu: Any) -> None:
        self.hall_device.live.count_write("bacnet")
        raise ExecutionError(errorClass="services", errorCode="serviceRequestDenied")


class _Commandable(AnalogValueObjectCmd):  # type: ignore[misc]
    async def write_property(self, attr: Any, value: Any, *rest: Any, **named: Any) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            raise ExecutionError(errorClass="property", errorCode="valueOutOfRange")
        await super().write_property(attr, value, *rest, **named)


def _commanded(item: Any) -> bool:
    return bool(item.currentCommandPriority.null is None)


def _identity(point: BacnetPoint, name: str) -> dict[str, Any]:
    return {
        "objectIdentifier": point.object,
        "objectName": name,
        "statusFlags": [0, 0, 0, 0],
        "eventState": "normal",
        "outOfService": False,
    }


def _input(point: BacnetPoint, name: str) -> Any:
    if point.object_type == "binary-input":
        return BinaryInputObject(**_identity(point, name), presentValue="inactive")
    units = _UNITS.get(str(point.unit), "degrees-celsius")
    return AnalogInputObject(**_identity(point, name), presentValue=0.0, units=units)


def _command(point: BacnetPoint, name: str, found: float, units: str) -> Any:
    value = float(found)
    return _Commandable(
        **_identity(point, name), presentValue=value, relinquishDefault=value, units=units
    )

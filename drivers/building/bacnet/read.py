"""A device's present values, judged by their status flags and priority arrays."""

import contextlib
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from bacpypes3.basetypes import EngineeringUnits
from bacpypes3.primitivedata import BitString, Real

from coldaisle.config.bacnet import BacnetDevice, BacnetPoint
from coldaisle.config.point_base import Unit
from coldaisle.drivers.building.bacnet.network import Network
from coldaisle.drivers.building.bacnet.properties import (
    Answer,
    Property,
    PropertyReader,
    device_number,
    first,
)
from coldaisle.drivers.building.buses import Buses
from coldaisle.drivers.building.diagnose import Finding
from coldaisle.drivers.building.reader import DeviceReader
from coldaisle.drivers.building.wire import NoAnswerError, Reading, WireError

_FLAGS = ("in-alarm", "fault", "overridden", "out-of-service")
_PROPERTIES = ("present-value", "status-flags", "priority-array")
_DEFAULT = "relinquish-default"
_ABSENT = "unknown-property"
_LEAST_PART = 4
_ASK_AGAIN_S = 600.0
"""For a device that would not tell its number."""
_UNITS: dict[str, Unit] = {
    "degrees-celsius": "C",
    "degrees-fahrenheit": "F",
    "degrees-kelvin": "K",
    "watts": "W",
    "kilowatts": "kW",
    "kilopascals": "kPa",
    "bars": "bar",
    "pounds-force-per-square-inch": "psi",
    "amperes": "A",
    "megawatts": "MW",
    "percent": "%",
    "liters-per-minute": "L/min",
    "liters-per-second": "L/s",
    "cubic-meters-per-hour": "m3/h",
    "us-gallons-per-minute": "gpm",
}


class BacnetReader(DeviceReader):
    def __init__(self, device: BacnetDevice, buses: Buses) -> None:
        self.network = buses.shared(Network, buses.client)
        self.properties = PropertyReader(self.network, device)
        self.device_id = device.device_id
        """Once this is known, every read checks it."""
        self.device = device
        self._priority = device.priority
        self._ask_s = -math.inf

    async def read(
        self,
        points: Sequence[BacnetPoint],
        written: Collection[BacnetPoint] = (),
        with_default: bool = False,
    ) -> list[Reading]:
        """The priority array is fetched only for the points in `written`."""
        names = (*_PROPERTIES, _DEFAULT) if with_default else _PROPERTIES
        wanted = [
            [Property(point.object, name) for name in (names if point in written else names[:2])]
            for point in points
        ]
        expected = self.device_id
        identity = [] if expected is None else [_identity(expected)]
        answers = await self.properties.read([*identity, *(p for items in wanted for p in items)])
        if identity and (fault := self._stranger(answers[identity[0]], expected)):
            return [fault] * len(points)
        readings = [
            self._reading(point, [answers[item] for item in items])
            for point, items in zip(points, wanted, strict=True)
        ]
        if written and expected is None and any(reading.answered for reading in readings):
            expected = await self._learn_id()
        return [replace(r, device_id=expected) if written else r for r in readings]

    def parts(self, points: Sequence[BacnetPoint]) -> list[list[int]]:
        # A point takes two properties, and each part one more for the device's number.
        size = max((self.properties.batch - 1) // 2, _LEAST_PART)
        return [list(range(len(points))[i : i + size]) for i in range(0, len(points), size)]

    async def read_written(self, point: BacnetPoint) -> Reading:
        return (await self.read([point], [point], with_default=True))[0]

    @property
    def port_fault(self) -> str:
        return self.network.trouble

    @property
    def silence_hint(self) -> str:
        return "check the address, bacnet.address, and that UDP is let through"

    async def diagnose(self, finding: Finding) -> None:
        if finding.fault:
            return
        point, symbol = cast(BacnetPoint, finding.point), finding.expected.symbol
        if mismatch := await self._unit_mismatch(point, symbol):
            finding.sensible, finding.notes = False, [*finding.notes[:1], mismatch]
        if finding.written:
            finding.notes.append(_command_note(finding.reading, self._priority))

    async def _unit_mismatch(self, point: BacnetPoint, symbol: str) -> str:
        """A BACnet object states its own unit, which settles what a plausible number cannot."""
        if not symbol or (point.scale, point.offset) != (1, 0):
            return ""
        wanted = Property(point.object, "units")
        _, unit = units_of((await self.properties.read([wanted]))[wanted])
        if unit is None or unit == (point.unit or symbol.lstrip("°")):
            return ""
        return f'the device gives this value in {unit}: set unit = "{unit}", or check the object'

    async def _learn_id(self) -> int | None:
        if time.monotonic() < self._ask_s:
            return None
        for _ in range(2):
            with contextlib.suppress(NoAnswerError):
                if (number := await self.properties.device_id()) is None:
                    break
                # It is of use only if the device also answers to it.
                answer = (await self.properties.read([_identity(number)]))[_identity(number)]
                if device_number(answer) == number and self.device_id in (None, number):
                    self.device_id = number
                    return number
        self._ask_s = time.monotonic() + _ASK_AGAIN_S
        return None

    def _stranger(self, answer: Answer, expected: int | None) -> Reading | None:
        if isinstance(answer, NoAnswerError):
            return Reading(fault=str(answer), answered=False)
        if device_number(answer) == expected:
            return None
        if isinstance(answer, WireError) and str(answer) != "unknown-object":
            return Reading(fault=f"it does not confirm that it is device {expected}: {answer}")
        fault = (
            f"what answers at {self.device.address} is not device {expected}: correct the "
            "address, or give device_id if the device has been replaced"
        )
        return Reading(fault=fault, lasting=True)

    def _reading(self, point: BacnetPoint, answers: list[Answer]) -> Reading:
        for answer in answers:
            if isinstance(answer, NoAnswerError):
                return Reading(fault=str(answer), answered=False)
        for name, answer in zip(_PROPERTIES, answers, strict=False):
            if isinstance(answer, WireError) and (
                name == "present-value" or str(answer) != _ABSENT
            ):
                return Reading(fault=f"{name}: {answer}")
        padded = [*answers, [], []][:4]
        value, flags, array, default = (a if isinstance(a, list) else [] for a in padded)
        if len(value) != 1 or (raw := _number(value[0])) is None:
            return Reading(fault="its present value is not a number")
        if array and len(array) != 16:
            return Reading(raw, fault="its priority array is malformed")

        bits = flags[0] if flags and isinstance(flags[0], BitString) else ()
        raised = [name for name, bit in zip(_FLAGS, bits, strict=False) if bit]
        raised = [name for name in raised if name not in point.ignore_flags]
        # An alarm is no reason for doubt: that is when the reading matters most.
        faults = [name for name in raised if name in ("fault", "out-of-service")]
        above = [i + 1 for i, slot in enumerate(array[: self._priority - 1]) if slot is not None]
        below = [slot for slot in array[self._priority :] if slot is not None]
        overridden = "a local override" if "overridden" in raised else ""
        return Reading(
            raw,
            fault=f"flagged {' and '.join(faults)}" if faults else "",
            overridden=f"a command at priority {above[0]}" if above else overridden,
            commandable=bool(array),
            slot=_number(array[self._priority - 1]) if array else None,
            lower=_number(below[0]) if below else None,
            default=_number(default[0]) if array and default else None,
        )


def units_of(answer: Answer) -> tuple[str, Unit | None]:
    code = first(answer)
    name = str(EngineeringUnits(int(code))) if isinstance(code, int) and code < 2**16 else ""
    return name, _UNITS.get(name)


def _command_note(reading: Reading, priority: int) -> str:
    if reading.overridden:
        return f"held by {reading.overridden}, which would outrank us"
    if reading.slot is not None:
        return f"priority {priority} is taken: if not by a running gateway, choose another"
    return "" if reading.commandable else "not commandable: hand-back rewrites the value found"


def _identity(device_id: int) -> Property:
    return Property(f"device,{device_id}", "object-identifier")


def _number(item: object) -> float | None:
    if isinstance(item, Real):
        # The shortest decimal with the same bits: 21.3, not 21.299999.
        return float(str(np.float32(item)))
    if isinstance(item, float):
        return float(item)
    return int(item) if isinstance(item, int) else None

"""A device's present values, judged by their status flags and priority arrays."""

from collections.abc import Collection, Sequence

import numpy as np
from bacpypes3.primitivedata import BitString, Real

from coldaisle.config.points import BacnetDevice, BacnetPoint
from coldaisle.drivers.bacnet.network import Network
from coldaisle.drivers.bacnet.properties import Answer, Property, PropertyReader
from coldaisle.drivers.wire import NoAnswerError, Reading, WireError

_FLAGS = ("in-alarm", "fault", "overridden", "out-of-service")
_PROPERTIES = ("present-value", "status-flags", "priority-array")
_ABSENT = "unknown-property"


class BacnetReader:
    def __init__(self, network: Network, device: BacnetDevice) -> None:
        self.properties = PropertyReader(network, device)
        self._priority = device.priority

    async def read(
        self, points: Sequence[BacnetPoint], written: Collection[BacnetPoint] = ()
    ) -> list[Reading]:
        """The priority array is fetched only for the points in `written`."""
        wanted = [
            [Property(point.object, name) for name in _PROPERTIES[: 3 if point in written else 2]]
            for point in points
        ]
        answers = await self.properties.read([item for items in wanted for item in items])
        return [
            self._reading(point, [answers[item] for item in items])
            for point, items in zip(points, wanted, strict=True)
        ]

    def _reading(self, point: BacnetPoint, answers: list[Answer]) -> Reading:
        for name, answer in zip(_PROPERTIES, answers, strict=False):
            if isinstance(answer, NoAnswerError):
                return Reading(fault=str(answer), answered=False)
            if isinstance(answer, WireError) and (
                name == "present-value" or str(answer) != _ABSENT
            ):
                return Reading(fault=f"{name}: {answer}")
        value, flags, array = (a if isinstance(a, list) else [] for a in [*answers, []][:3])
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
        overridden = "a local override" if "overridden" in raised else ""
        return Reading(
            raw,
            fault=f"flagged {' and '.join(faults)}" if faults else "",
            overridden=f"a command at priority {above[0]}" if above else overridden,
            commandable=bool(array),
            slot=_number(array[self._priority - 1]) if array else None,
        )


def _number(item: object) -> float | None:
    if isinstance(item, Real):
        # The shortest decimal with the same bits: 21.3, not 21.299999.
        return float(str(np.float32(item)))
    if isinstance(item, float):
        return float(item)
    return int(item) if isinstance(item, int) else None

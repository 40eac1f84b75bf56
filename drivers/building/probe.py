"""Reads every building point once, for `check --probe`. It never writes."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from coldaisle.config.actuators import SETPOINT
from coldaisle.config.layout import Layout
from coldaisle.config.points import FieldDevice, FieldPoint, Point
from coldaisle.config.wiring import Role
from coldaisle.drivers.base import ProbeResult
from coldaisle.drivers.building.buses import Buses, field_device, is_polled, sensor_fault
from coldaisle.drivers.building.diagnose import FLAG, ExpectedRange, Finding, nonsense
from coldaisle.drivers.building.reader import DeviceReader
from coldaisle.drivers.building.wire import Reading

_ANYTHING = ExpectedRange(-math.inf, math.inf, "")
# What a working hall shows. These only guide commissioning: screening has the limits that count.
_USUAL = {
    Role.INLET: ExpectedRange(8, 45, "°C"),
    Role.SUPPLY: ExpectedRange(5, 40, "°C"),
    Role.RETURN: ExpectedRange(10, 55, "°C"),
    Role.DEW_POINT: ExpectedRange(-25, 28, "°C"),
    Role.OUTSIDE: ExpectedRange(-45, 50, "°C"),
    Role.SUPPLY_WATER: ExpectedRange(2, 32, "°C"),
    Role.RETURN_WATER: ExpectedRange(4, 42, "°C"),
    Role.CONDENSER_WATER: ExpectedRange(2, 42, "°C"),
    Role.WET_BULB: ExpectedRange(-45, 33, "°C"),
    Role.WATER_PRESSURE: ExpectedRange(15, 700, "kPa"),
    Role.VALVE: ExpectedRange(0, 100, "%"),
}
_COOLANT = ExpectedRange(10, 70, "°C")
_CAUSES_SHOWN = 3
_WARMER_THAN = (
    ("plant.return_water", "plant.supply_water", "the two may be swapped"),
    ("plant.condenser_water", "plant.wet_bulb", "that may be the dry bulb"),
    ("building.outside", "plant.wet_bulb", "the two may be swapped"),
)
_DISAGREE_K = 1.5


@dataclass(frozen=True)
class _Target:
    key: str
    point: FieldPoint
    expected: ExpectedRange
    written: bool


async def probe_field(layout: Layout) -> list[ProbeResult]:
    """Sensors, then actuators, then heartbeats, each in the site file's order."""
    targets = [
        _Target(key, point, expected, written)
        for key, point, expected, written in _points(layout)
        if is_polled(layout.site, point)
    ]
    by_device: dict[FieldDevice, list[_Target]] = {}
    for target in targets:
        by_device.setdefault(field_device(layout.site, target.point), []).append(target)
    with Buses(layout.site.bacnet) as buses:
        groups = await asyncio.gather(*(_probe_device(buses, *pair) for pair in by_device.items()))
        ports = {device.protocol: buses.reader(device).port_fault for device in by_device}
    by_key = {result.key: result for group in groups for result in group}
    by_key |= _contradictions(layout, by_key)
    results = [by_key[target.key] for target in targets]
    return results + [ProbeResult(key, "", None, False, why) for key, why in ports.items() if why]


def _contradictions(layout: Layout, read: dict[str, ProbeResult]) -> dict[str, ProbeResult]:
    """Plant points that each make sense, but not together."""
    value = {key: r.value for key, r in read.items() if r.ok and r.value is not None}
    found = {}
    for key, colder, cause in _WARMER_THAN:
        if value.get(key, math.inf) < value.get(colder, -math.inf) - _DISAGREE_K:
            found[key] = f"it is colder than {colder}: {cause}"
    valves = [layout.sensors[i].key for i in layout.sensors_with(Role.VALVE)[0]]
    if 0 < max((value.get(key, 0) for key in valves), default=0) <= 1:
        found[valves[0]] = "no valve reads over 1%: if they read from 0 to 1, give scale = 100"
    return {key: replace(read[key], ok=False, note=note) for key, note in found.items()}


def _points(layout: Layout) -> Iterator[tuple[str, Point, ExpectedRange, bool]]:
    for sensor in layout.sensors:
        yield sensor.key, sensor.point, _expected(layout, sensor.role, sensor.owner), False
    for actuator in layout.actuators:
        measure = actuator.kind.measure
        coolant = actuator.kind is SETPOINT and layout.zone_is_liquid[actuator.zones[0]]
        expected = _COOLANT if coolant else ExpectedRange(*measure.usual, measure.symbol)
        yield actuator.key, actuator.point, expected, True
    for key, unit in layout.equipment.items():
        if unit.heartbeat:
            yield f"{key}.heartbeat.point", unit.heartbeat.point, _ANYTHING, True


def _expected(layout: Layout, role: Role, owner: int) -> ExpectedRange:
    if role in (Role.BUDGET_POWER, Role.BUDGET_LIMIT):
        # Kilowatts taken for watts would make a full row look empty.
        limit_w = float(layout.budget_limit_w[owner])
        return ExpectedRange(limit_w / 200, limit_w * 5, "W")
    if role is Role.UNIT_POWER:
        capacity_w = layout.site.units[layout.units[owner]].capacity_kw * 1e3
        return ExpectedRange(capacity_w / 1000, capacity_w, "W")
    if (plant := layout.site.plant) and role is Role.COOLING_POWER and owner:
        return ExpectedRange(plant.capacity_kw / 10, plant.capacity_kw * 1e3, "W")
    if plant and role is Role.WATER_FLOW:
        return ExpectedRange(plant.capacity_kw / 10, plant.capacity_kw * 6, "L/min")
    if role is Role.FEED_CURRENT:
        return ExpectedRange(
            0, 2 * (layout.site.feeds[layout.feeds.names[owner]].limit_a or 0), "A"
        )
    if role is Role.COOLING_POWER:
        return ExpectedRange(0, 1e9, "W")
    if role in (Role.SUPPLY, Role.RETURN, Role.FLOW):
        unit = layout.site.units[layout.units[owner]]
        if unit.medium == "liquid":
            # Litres a second taken for litres a minute would look like a failed pump.
            flow = ExpectedRange(unit.rated_flow_l_min / 5, unit.rated_flow_l_min * 1.5, "L/min")
            return flow if role is Role.FLOW else _COOLANT
    return _USUAL.get(role, FLAG)


async def _probe_device(
    buses: Buses, device: FieldDevice, targets: list[_Target]
) -> list[ProbeResult]:
    # A new reader takes each Modbus point alone, so none can hide as a zero inside a block.
    readings = await buses.read(
        device, [t.point for t in targets], [t.point for t in targets if t.written]
    )
    results = []
    for target, reading in zip(targets, readings, strict=True):
        if not reading.answered and any(other.answered for other in readings):
            [reading] = await buses.read(device, [target.point], [target.point] * target.written)
        results.append(await _verdict(buses.reader(device), target, reading))
    return results


async def _verdict(reader: DeviceReader, target: _Target, reading: Reading) -> ProbeResult:
    point, expected, raw = target.point, target.expected, reading.raw
    if not reading.answered:
        cause = ": ".join(filter(None, (reading.fault, reader.silence_hint)))
        return ProbeResult(target.key, "", None, False, cause)
    fault = reading.fault if target.written else sensor_fault(reading)
    value = math.nan if fault else point.from_raw(raw)
    # A stopped unit may well draw and pump nothing.
    sensible = expected.fits(value) or (
        value == 0
        and target.key.startswith(("units.", "plant."))
        and expected.symbol in ("W", "L/min")
    )
    notes = [fault] if fault else [] if sensible else nonsense(value, raw, point, expected)
    finding = Finding(point, expected, target.written, reading, fault, sensible, notes)
    await reader.diagnose(finding)
    return ProbeResult(
        target.key,
        "" if math.isnan(raw) and "not a number" not in fault else f"{raw:.10g}",
        None if math.isnan(value) else value,
        finding.sensible,
        "; ".join(filter(None, finding.notes[: 1 + _CAUSES_SHOWN])),
    )

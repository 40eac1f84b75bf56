"""Each point against its device, and against what it is used for."""

from collections.abc import Hashable, Iterator, Mapping

from coldaisle.config.actuators import TEMPERATURE, kinds_of
from coldaisle.config.bacnet import BacnetClient
from coldaisle.config.checks.rules import Mistake, Mistakes, given, refers
from coldaisle.config.draft import is_valid
from coldaisle.config.point_base import FLOW_UNITS, PRESSURE_UNITS, PolledDevice
from coldaisle.config.points import PROTOCOLS, Device, Point, protocol_of
from coldaisle.config.site import Site
from coldaisle.config.wiring import THERMOMETERS, Role, equipment_of, sensors_of

_Meaning = tuple[str, tuple[str, ...]]
"""What a point stands for, in words, and the units that it may have."""
_FLAG: _Meaning = "a flag", ()
_COUNT: _Meaning = "a count", ()
_MEANINGS: dict[Role, _Meaning] = {
    Role.VALVE: ("a valve's opening", ("%",)),
    Role.WATER_PRESSURE: ("a pressure", PRESSURE_UNITS),
    Role.FEED_CURRENT: ("a current", ("A",)),
    **dict.fromkeys((Role.FLOW, Role.WATER_FLOW), ("a flow", FLOW_UNITS)),
    **dict.fromkeys(THERMOMETERS, (TEMPERATURE.words, TEMPERATURE.point_units)),
    **dict.fromkeys(
        (
            Role.UNIT_POWER,
            Role.COOLING_POWER,
            Role.COOLING_LIMIT,
            Role.BUDGET_POWER,
            Role.BUDGET_LIMIT,
        ),
        ("a power", ("W", "kW", "MW")),
    ),
}


def wiring_mistakes(site: Site) -> Mistakes:
    devices = {name: device for name, device in site.devices.items() if is_valid(device)}
    yield from device_mistakes(devices, site.bacnet)
    for sensor in sensors_of(site):
        yield from _meaning(site, sensor.key, sensor.point, _MEANINGS.get(sensor.role, _FLAG))
        if is_valid(sensor.point) and sensor.point.device in devices:
            wrong = point_mistakes(sensor.point, devices[sensor.point.device])
            yield from (Mistake(sensor.key, message) for message in wrong)

    writers: dict[str, str] = {}
    for key, point, meaning, step in _written_points(site):
        yield from _meaning(site, key, point, meaning)
        if is_valid(point) and point.device in devices:
            device = devices[point.device]
            wrong = point_mistakes(point, device, written=True, step=step)
            yield from (Mistake(key, message) for message in wrong)
            if not wrong and isinstance(device, PolledDevice):
                yield from _sole_writer(key, device.places_of(point), writers)


def device_mistakes(devices: Mapping[str, Device], client: BacnetClient) -> Mistakes:
    for name, why in client.out_of_reach(devices) if is_valid(client) else ():
        yield Mistake(f"devices.{name}.address", why)
    first_on: dict[Hashable, tuple[str, object]] = {}
    for name, device in devices.items():
        yield from (Mistake(f"devices.{name}.{key}", why) for key, why in device.mistakes())
        if sharing := device.sharing:
            bus = type(device), sharing.bus
            first, its_settings = first_on.setdefault(bus, (name, sharing.settings))
            if sharing.settings != its_settings:
                yield Mistake(f"devices.{name}", f"devices.{first} shares {sharing.complaint}")


def point_mistakes(
    point: Point, device: Device, written: bool = False, step: float | None = None
) -> list[str]:
    """`written` is for a setting or a heartbeat; `step` is a setting's step."""
    protocol = protocol_of(device)
    if not isinstance(point, protocol.point):
        speaks = f"device {point.device!r} speaks {device.protocol}"
        return [f"{speaks}, so the point needs {protocol.needs}"]
    if written and not protocol.write:
        others = ", ".join(other.name for other in PROTOCOLS if other.write)
        return [f"a {protocol.name} point cannot be written: use one of {others}"]
    return [*point.mistakes(), *(_write_mistakes(point, step) if written else ())]


def _write_mistakes(point: Point, step: float | None) -> Iterator[str]:
    yield from point.write_mistakes()
    if point.true_values is not None:
        yield "true_values is for a flag that is read, not for a point that is written"
    if step is not None and point.off_raw is not None:
        yield "a setpoint or speed is a number, but this point is a switch"
    elif step is not None and point.is_whole and point.per_count > step * 1.001:
        yield (
            f"the point moves in steps of {point.per_count:.3g}, coarser than the unit's step of "
            f"{step:g}: correct the point's scale, or raise the step"
        )


def _written_points(site: Site) -> Iterator[tuple[str, Point, _Meaning, float | None]]:
    for key, unit in equipment_of(site).items():
        for kind in kinds_of(unit):
            if (point := kind.point.of(unit)) is None:
                continue
            step = kind.step.of(unit)
            if kind.rescaled:  # A unit with a mistake of its own may not give the scale.
                point, step = (
                    (kind.rescaled(unit, point), step) if is_valid(unit) else (point, None)
                )
            meaning = kind.measure.words, kind.measure.point_units
            yield f"{key}.{kind.name}", point, meaning, step
        if unit.heartbeat is not None:
            yield f"{key}.heartbeat.point", unit.heartbeat.point, _COUNT, None


def _meaning(site: Site, key: str, point: Point, meaning: _Meaning) -> Mistakes:
    yield from refers(f"{key}.device", point.device, "devices", site.devices)
    measures, units = meaning
    if given(point.unit) and point.unit not in units:
        takes = " or ".join(units) or "no unit"
        yield Mistake(f"{key}.unit", f"{measures} takes {takes}, not {point.unit}")
    if given(point.true_values) and meaning != _FLAG:
        yield Mistake(f"{key}.true_values", f"is for flags, and this is {measures}")


def _sole_writer(key: str, places: list[str], writers: dict[str, str]) -> Mistakes:
    for place in places:
        if (other := writers.setdefault(place, key)) != key:
            hint = "units that share a setpoint take setpoint_from"
            yield Mistake(key, f"writes the same point as {other}; {hint}")

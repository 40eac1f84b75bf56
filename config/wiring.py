"""The site's building points as two flat lists: sensors and actuators."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from operator import attrgetter
from typing import Any, Literal

from coldaisle.config.actuators import KINDS, ActuatorKind, Slew, kinds_of
from coldaisle.config.liquid import AnyUnit, Cdu, CoolantLoop
from coldaisle.config.plant import Plant
from coldaisle.config.points import Point
from coldaisle.config.site import Site


class Role(StrEnum):
    """What a sensor measures, in °C, W, L/min, %, kPa or A. Flags are 0 or 1."""

    # Owned by a zone.
    INLET = "inlet"
    DEW_POINT = "dew_point"
    ENABLE = "enable"
    LEAK = "leak"
    FIRE = "fire"
    COOLING_LIMIT = "cooling_limit"
    # Owned by a cooling unit.
    SUPPLY = "supply"
    RETURN = "return"
    FLOW = "flow"
    UNIT_POWER = "unit_power"
    RUNNING = "running"
    ONLINE = "online"
    UNIT_ALARM = "unit_alarm"
    VALVE = "valve"
    # Owned by a unit, or by the plant, which is numbered after them.
    HEARTBEAT_ARMED = "heartbeat_armed"
    # Owned by a budget.
    BUDGET_POWER = "budget_power"
    BUDGET_LIMIT = "budget_limit"
    # Owned by the building, which is number 0.
    OUTSIDE = "outside"
    ON_BACKUP = "on_backup"
    # Owned by a `Metered`.
    COOLING_POWER = "cooling_power"
    # Owned by the plant, which is number 0.
    PLANT_ENABLE = "plant_enable"
    SUPPLY_WATER = "supply_water"
    RETURN_WATER = "return_water"
    WATER_FLOW = "water_flow"
    WATER_PRESSURE = "water_pressure"
    CONDENSER_WATER = "condenser_water"
    WET_BULB = "wet_bulb"
    CHILLER_RUNNING = "chiller_running"
    CHILLER_ALARM = "chiller_alarm"
    ECONOMISING = "economising"
    # Owned by a feed.
    FEED_LIVE = "feed_live"
    FEED_MODULE = "feed_module"
    FEED_CURRENT = "feed_current"


class Metered(IntEnum):
    """What a central cooling meter covers."""

    BUILDING = 0
    CHILLERS = 1
    TOWERS = 2
    PUMPS = 3


THERMOMETERS = (
    *(Role.INLET, Role.DEW_POINT, Role.SUPPLY, Role.RETURN, Role.OUTSIDE),
    *(Role.SUPPLY_WATER, Role.RETURN_WATER, Role.CONDENSER_WATER, Role.WET_BULB),
)
_Slot = tuple[str, Role, int, Point | None]
_PLANT_POINTS = {
    "enable": Role.PLANT_ENABLE,
    "supply_water": Role.SUPPLY_WATER,
    "return_water": Role.RETURN_WATER,
    "flow": Role.WATER_FLOW,
    "pressure": Role.WATER_PRESSURE,
    "condenser_water": Role.CONDENSER_WATER,
    "wet_bulb": Role.WET_BULB,
    "economising": Role.ECONOMISING,
}


@dataclass(frozen=True)
class Sensor:
    key: str
    """Its place in the site file, such as "zones.a.inlets[0]"."""
    role: Role
    owner: int
    point: Point


@dataclass(frozen=True)
class Actuator:
    """A writable building point. Its values are in the unit of its kind's measure."""

    key: str
    lever: str
    """The name of its kind."""
    unit: int
    """Its place in `equipment_of`."""
    zones: tuple[int, ...]
    """Every zone that it cools: its unit's, and those of units that follow it."""
    point: Point
    enabled: bool
    low: float
    high: float
    step: float
    slew: Slew
    safe: float
    safe_direction: Literal[-1, 1]
    unattended: float
    """The furthest from safe that it may be left without a proven heartbeat."""
    writes_per_day: int

    @property
    def kind(self) -> ActuatorKind:
        return KINDS[self.lever]

    @property
    def owner(self) -> str:
        """Such as "units.a", or "plant"."""
        return self.key.rpartition(".")[0]


def equipment_of(site: Site) -> dict[str, AnyUnit | Plant]:
    """All that may have setpoints and a watchdog, by its key: the units, and then the plant."""
    units: dict[str, AnyUnit | Plant] = {f"units.{n}": unit for n, unit in site.units.items()}
    return units | ({} if site.plant is None else {"plant": site.plant})


def zones_on_water(site: Site) -> set[str]:
    return {unit.zone for unit in site.units.values() if unit.valve and site.plant}


def sensors_of(site: Site) -> tuple[Sensor, ...]:
    return tuple(
        Sensor(key, role, owner, point)
        for key, role, owner, point in _sensor_slots(site)
        if point is not None
    )


def _sensor_slots(site: Site) -> Iterator[_Slot]:
    for z, (name, zone) in enumerate(site.zones.items()):
        for i, point in enumerate(() if isinstance(zone, CoolantLoop) else zone.inlets):
            yield f"zones.{name}.inlets[{i}]", Role.INLET, z, point
        yield f"zones.{name}.dew_point", Role.DEW_POINT, z, zone.dew_point
        yield f"zones.{name}.enable", Role.ENABLE, z, zone.enable
        if isinstance(zone, CoolantLoop):
            for i, point in enumerate(zone.leaks):
                yield f"zones.{name}.leaks[{i}]", Role.LEAK, z, point
        else:
            yield f"zones.{name}.leak", Role.LEAK, z, zone.leak
            yield f"zones.{name}.fire", Role.FIRE, z, zone.fire
        yield f"zones.{name}.cooling_limit", Role.COOLING_LIMIT, z, zone.cooling_limit
    for u, (name, unit) in enumerate(site.units.items()):
        if isinstance(unit, Cdu):
            yield f"units.{name}.supply_coolant", Role.SUPPLY, u, unit.supply_coolant
            yield f"units.{name}.return_coolant", Role.RETURN, u, unit.return_coolant
            yield f"units.{name}.flow", Role.FLOW, u, unit.flow
        else:
            yield f"units.{name}.supply_air", Role.SUPPLY, u, unit.supply_air
            yield f"units.{name}.return_air", Role.RETURN, u, unit.return_air
        yield f"units.{name}.power", Role.UNIT_POWER, u, unit.power
        yield f"units.{name}.running", Role.RUNNING, u, unit.running
        yield f"units.{name}.online", Role.ONLINE, u, unit.online
        yield f"units.{name}.alarm", Role.UNIT_ALARM, u, unit.alarm
        yield f"units.{name}.valve", Role.VALVE, u, unit.valve
        if unit.heartbeat:
            yield f"units.{name}.heartbeat.armed", Role.HEARTBEAT_ARMED, u, unit.heartbeat.armed
    for b, (name, budget) in enumerate(site.budgets.items()):
        yield f"budgets.{name}.power", Role.BUDGET_POWER, b, budget.power
        yield f"budgets.{name}.limit", Role.BUDGET_LIMIT, b, budget.limit
    yield "building.outside", Role.OUTSIDE, 0, site.building.outside
    yield from _listed("building", site.building, "cooling_power", Role.COOLING_POWER)
    yield from _listed("building", site.building, "on_backup", Role.ON_BACKUP)
    yield from _plant_and_feed_slots(site)


def _plant_and_feed_slots(site: Site) -> Iterator[_Slot]:
    for f, (name, feed) in enumerate(site.feeds.items()):
        yield f"feeds.{name}.live", Role.FEED_LIVE, f, feed.live
        yield from _listed(f"feeds.{name}", feed, "modules", Role.FEED_MODULE, f)
        yield from _listed(f"feeds.{name}", feed, "currents", Role.FEED_CURRENT, f)
    if (plant := site.plant) is not None:
        for name, role in _PLANT_POINTS.items():
            yield f"plant.{name}", role, 0, getattr(plant, name)
        yield from _listed("plant", plant, "chillers_running", Role.CHILLER_RUNNING)
        yield from _listed("plant", plant, "chiller_alarms", Role.CHILLER_ALARM)
        yield from _listed("plant", plant, "chiller_power", Role.COOLING_POWER, Metered.CHILLERS)
        yield from _listed("plant", plant, "tower_power", Role.COOLING_POWER, Metered.TOWERS)
        yield from _listed("plant", plant, "pump_power", Role.COOLING_POWER, Metered.PUMPS)
        if plant.heartbeat:
            owner = len(equipment_of(site)) - 1
            yield "plant.heartbeat.armed", Role.HEARTBEAT_ARMED, owner, plant.heartbeat.armed


def _listed(key: str, table: object, name: str, role: Role, owner: int = 0) -> Iterator[_Slot]:
    for i, point in enumerate(getattr(table, name)):
        yield f"{key}.{name}[{i}]", role, int(owner), point


def actuators_of(site: Site) -> tuple[Actuator, ...]:
    reach: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name, each in site.units.items():
        for kind in kinds_of(each):
            leader = kind.leader and kind.leader.of(each)
            reach[f"units.{leader or name}", kind.name].add(each.zone)

    zone_index, actuators = {name: z for z, name in enumerate(site.zones)}, []
    for u, (key, unit) in enumerate(equipment_of(site).items()):
        for kind in kinds_of(unit):
            if (point := kind.point.of(unit)) is None:
                continue
            names = zones_on_water(site) if unit is site.plant else reach[key, kind.name]
            # Where it cools several zones, the strictest of each limit binds.
            zones = [site.zones[zone] for zone in names]
            tables: list[Any] = [unit] if unit is site.plant else zones
            listed = all(kind.name in table.levers for table in (site.control, *tables))
            safest = max if kind.safe_direction > 0 else min
            actuators.append(
                Actuator(
                    key=f"{key}.{kind.name}",
                    lever=kind.name,
                    unit=u,
                    zones=tuple(sorted(zone_index[zone] for zone in names)),
                    point=kind.rescaled(unit, point) if kind.rescaled else point,
                    # A zone that is kept in shadow must get the water that it always got.
                    enabled=listed and all(zone.levers for zone in zones),
                    low=max(map(kind.low.of, tables)),
                    high=min(map(kind.high.of, tables)),
                    step=kind.step.of(unit),
                    slew=min((kind.slew(site, t) for t in tables), key=attrgetter("per_s")),
                    safe=safest(map(kind.safe.of, tables)),
                    safe_direction=kind.safe_direction,
                    unattended=safest(map(kind.unattended.of, tables)),
                    writes_per_day=unit.writes_per_day,
                )
            )
    return tuple(actuators)

"""The site's building points as two flat lists: sensors and actuators."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from coldaisle.config.envelope import envelope_of
from coldaisle.config.liquid import MOVER, Cdu, CoolantLoop
from coldaisle.config.points import Point
from coldaisle.config.site import Site


class Role(StrEnum):
    """What a sensor measures. Temperatures are °C, powers W, flows L/min, and flags 0 or 1."""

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
    HEARTBEAT_ARMED = "heartbeat_armed"
    # Owned by a budget.
    BUDGET_POWER = "budget_power"
    BUDGET_LIMIT = "budget_limit"
    # Owned by the building, which is number 0.
    OUTSIDE = "outside"
    COOLING_POWER = "cooling_power"


@dataclass(frozen=True)
class Sensor:
    key: str
    """Its place in the site file, such as "zones.a.inlets[0]"."""
    role: Role
    owner: int
    point: Point


@dataclass(frozen=True)
class Actuator:
    """A writable building point. Values are °C for a setpoint and % for a fan or pump."""

    key: str
    lever: Literal["setpoint", "fan"]
    """A CDU's pump is a "fan": it follows the same rules. Users see `name`."""
    unit: int
    zones: tuple[int, ...]
    """Every zone whose air it moves: its unit's, and those of units that follow it."""
    point: Point
    enabled: bool
    low: float
    high: float
    step: float
    slew_per_s: float
    safe: float
    safe_direction: Literal[-1, 1]
    unattended: float
    """The furthest from safe that it may be left without a proven heartbeat."""
    writes_per_day: int

    @property
    def name(self) -> str:
        """As the site file has it: setpoint, fan or pump."""
        return self.key.rpartition(".")[2]


def sensors_of(site: Site) -> tuple[Sensor, ...]:
    return tuple(
        Sensor(key, role, owner, point)
        for key, role, owner, point in _sensor_slots(site)
        if point is not None
    )


def _sensor_slots(site: Site) -> Iterator[tuple[str, Role, int, Point | None]]:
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
        if unit.heartbeat:
            yield f"units.{name}.heartbeat.armed", Role.HEARTBEAT_ARMED, u, unit.heartbeat.armed
    for b, (name, budget) in enumerate(site.budgets.items()):
        yield f"budgets.{name}.power", Role.BUDGET_POWER, b, budget.power
        yield f"budgets.{name}.limit", Role.BUDGET_LIMIT, b, budget.limit
    yield "building.outside", Role.OUTSIDE, 0, site.building.outside
    for i, point in enumerate(site.building.cooling_power):
        yield f"building.cooling_power[{i}]", Role.COOLING_POWER, 0, point


def actuators_of(site: Site) -> tuple[Actuator, ...]:
    zone_index = {name: z for z, name in enumerate(site.zones)}
    reach = {name: {unit.zone} for name, unit in site.units.items()}
    for unit in site.units.values():
        if unit.setpoint_from is not None:
            reach[unit.setpoint_from].add(unit.zone)

    actuators = []
    for u, (name, unit) in enumerate(site.units.items()):
        if unit.setpoint is not None:
            zones = [site.zones[zone] for zone in reach[name]]
            actuators.append(
                Actuator(
                    key=f"units.{name}.setpoint",
                    lever="setpoint",
                    unit=u,
                    zones=tuple(sorted(zone_index[zone] for zone in reach[name])),
                    point=unit.setpoint,
                    enabled="setpoint" in site.control.levers
                    and all("setpoint" in zone.levers for zone in zones),
                    low=max(zone.setpoint_min_c for zone in zones),
                    high=min(zone.setpoint_max_c for zone in zones),
                    step=unit.setpoint_step_k,
                    slew_per_s=min(envelope_of(zone).rate_k_per_h for zone in zones) / 3600,
                    safe=min(zone.safe_setpoint_c for zone in zones),
                    safe_direction=-1,
                    unattended=min(zone.unattended_max_c for zone in zones),
                    writes_per_day=unit.writes_per_day,
                )
            )
        if unit.fan is not None:
            zone, word = site.zones[unit.zone], MOVER[unit.medium]
            actuators.append(
                Actuator(
                    key=f"units.{name}.{word}",
                    lever="fan",
                    unit=u,
                    zones=(zone_index[unit.zone],),
                    point=unit.fan,
                    enabled=word in site.control.levers and word in zone.levers,
                    low=zone.fan_min_pct,
                    high=zone.safe_fan_pct,
                    step=unit.fan_step_pct,
                    slew_per_s=site.limits.fan_fall_pct_per_min / 60,
                    safe=zone.safe_fan_pct,
                    safe_direction=1,
                    unattended=zone.unattended_fan_min_pct,
                    writes_per_day=unit.writes_per_day,
                )
            )
    return tuple(actuators)

"""The kinds of actuator: each is one definition here, and one row of `KINDS`.

The site file's keys, its checks, the safety rules, the drivers and the page all come from that.
Only code about a kind's own physics names it. Until the controller is taught a kind, it is read,
bounded, sent to its safe value and handed back, but never moved to save energy.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_args

from pydantic import Field, create_model

from coldaisle.config.draft import BLANK
from coldaisle.config.point_base import FLOW_UNITS, PRESSURE_UNITS, Unit
from coldaisle.config.points import Point
from coldaisle.config.section import AirCelsius, Percent, Positive, Section

ASHRAE_K_PER_H, _ASHRAE_K_PER_QUARTER_HOUR = 20.0, 5.0
_Table = TypeVar("_Table", bound=Section)


@dataclass(frozen=True)
class Measure:
    """What a kind's values are. All its numbers are in the one unit."""

    symbol: str
    words: str
    point_units: tuple[Unit, ...]
    """The `unit` that its point may have."""
    plausible: tuple[float, float]
    """A read-back outside this is not believed."""
    usual: tuple[float, float]
    """One outside this makes `check --probe` ask whether the point is the right one."""
    grids: tuple[tuple[float, float], ...]
    """The step and origin of each scale that a device may round a value to."""
    metric: tuple[str, float]
    """The unit in its metric's name, and how many of ours make one of that."""
    bacnet_units: str


@dataclass(frozen=True)
class Slew:
    """How fast it may move away from its safe value."""

    per_s: float
    burst: float
    """The most at once."""
    windows: tuple[tuple[float, float], ...] = ()
    """The most in any so many seconds, a burst included."""


@dataclass(frozen=True)
class Key:
    """A key of the site file. With no `type`, it is one that its table declares."""

    name: str
    type: Any = None
    default: Any = None
    meaning: str | None = None

    def of(self, table: Section) -> Any:
        return getattr(table, self.name)


@dataclass(frozen=True, kw_only=True, eq=False)
class ActuatorKind:
    governs: Mapping[str, str]
    """For each medium whose units may have one, what it changes."""
    measure: Measure
    safe_direction: Literal[-1, 1]
    """1 if a higher value cools more."""
    slew: Callable[[Any, Any], Slew]
    """From the site and one of its zones."""
    zone_field: str | None = None
    """Under this name, the API shows a zone's mean."""

    # The plant room is its own unit and its own zone.
    # Keys of its unit's table. The point's key is also the name of the kind, and of its lever.
    point: Key
    step: Key
    leader: Key | None = None
    """Names the unit whose value this one takes by itself."""
    rescaled: Callable[[Any, Point], Point] | None = None
    """From a unit and its point, the point as it reads in the unit of `measure`."""

    # Keys of its zone's table.
    low: Key
    high: Key
    safe: Key
    unattended: Key

    dew_point_binds: bool = False
    """It is a temperature that must stay over the dew point."""
    must_be_followed: bool = False
    """Its unit trips unless the air or coolant follows it. A unit has one such kind at most."""
    moves_water: bool = False
    """It goes to its safe value when cooling is lost. A fan does not: more air through a coil that
    is at its limit only comes out warmer."""
    unloads_chillers: bool = False
    """A move away from safe could make a chiller that has just started stop again."""
    peer_spread: float = math.inf
    """How far it may leave one in its zone that is stuck, which would then take all the load."""

    @property
    def name(self) -> str:
        return self.point.name

    @property
    def limits(self) -> tuple[Key, ...]:
        """Those of its zone's keys, from the one that must be lowest to the highest."""
        between = (self.unattended, self.safe)[:: self.safe_direction]
        return tuple(dict.fromkeys((self.low, *between, self.high)))


TEMPERATURE = Measure(
    symbol="°C",
    words="a temperature",
    point_units=("C", "F", "K"),
    plausible=(1.0, 70.0),
    usual=(8, 45),
    grids=((0.5, 0.0), (1.0, 0.0), (5 / 9, -160 / 9)),  # Half and whole °C, and whole °F.
    metric=("celsius", 1),
    bacnet_units="degrees-celsius",
)
_SPEED = Measure(
    symbol="%",
    words="a fan speed",
    point_units=("%",),
    plausible=(0.0, 110.0),
    usual=(5, 100),
    grids=((1.0, 0.0), (5.0, 0.0)),
    metric=("ratio", 100),
    bacnet_units="percent",
)


def _as_temperature(site: Any, zone: Any) -> Slew:
    """A degree at a time, within the zone's hourly rate and ASHRAE's for any 15 minutes."""
    per_s = (zone.rate_k_per_h or ASHRAE_K_PER_H) / 3600
    return Slew(per_s, 1.0, ((per_s * 3600, 3600), (_ASHRAE_K_PER_QUARTER_HOUR, 900)))


def _as_speed(site: Any, zone: Any) -> Slew:
    """A minute's worth at a time."""
    per_s = site.limits.fan_fall_pct_per_min / 60
    return Slew(per_s, per_s * 60)


def _share_of_rated_flow(cdu: Any, point: Point) -> Point:
    if point.unit not in FLOW_UNITS:
        return point
    gain = 100 / cdu.rated_flow_l_min
    return point.model_copy(update={"scale": point.scale * gain, "offset": point.offset * gain})


SETPOINT = ActuatorKind(
    governs={"air": "air temperature", "liquid": "supply temperature"},
    measure=TEMPERATURE,
    safe_direction=-1,
    slew=_as_temperature,
    zone_field="setpoint_c",
    point=Key("setpoint"),
    step=Key("setpoint_step_k"),
    leader=Key("setpoint_from"),
    low=Key("setpoint_min_c"),
    high=Key("setpoint_max_c"),
    safe=Key("safe_setpoint_c"),
    unattended=Key("unattended_max_c"),
    dew_point_binds=True,
    must_be_followed=True,
    peer_spread=1.0,
)

_FULL_SPEED = "Where fail-safe puts the speed; also the most that is ever asked for."
_LEFT_AT = "The least speed that is safe at full load if the gateway dies and leaves it there."
_SAFE_FAN = Key("safe_fan_pct", Percent, 100.0, _FULL_SPEED)
FAN = ActuatorKind(
    governs={"air": "airflow"},
    measure=_SPEED,
    safe_direction=1,
    slew=_as_speed,
    zone_field="fan_pct",
    point=Key("fan", Point | None, None, "The fan speed."),
    step=Key("fan_step_pct", Positive, 5.0, "The smallest move."),
    low=Key("fan_min_pct", Percent, 50.0, "The least speed."),
    high=_SAFE_FAN,
    safe=_SAFE_FAN,
    unattended=Key("unattended_fan_min_pct", Percent, 100.0, _LEFT_AT),
)

_SAFE_PUMP = Key("safe_pump_pct", Percent, 100.0, _FULL_SPEED)
PUMP = ActuatorKind(
    governs={"liquid": "coolant flow"},
    measure=replace(_SPEED, words="a pump speed or flow", point_units=("%", *FLOW_UNITS)),
    safe_direction=1,
    slew=_as_speed,
    zone_field="fan_pct",
    point=Key("pump", Point | None, None, "Its speed or, with a flow's `unit`, its flow setpoint."),
    step=Key("pump_step_pct", Positive, 5.0, "The smallest move."),
    rescaled=_share_of_rated_flow,
    low=Key("pump_min_pct", Percent, 50.0, "The least speed."),
    high=_SAFE_PUMP,
    safe=_SAFE_PUMP,
    unattended=Key("unattended_pump_min_pct", Percent, 100.0, _LEFT_AT),
    moves_water=True,
)


def _plant_keys(stem: str, unit: str, meaning: str, step: float, unattended: str) -> dict[str, Any]:
    """No bound has a default: only the plant's engineer knows what its machines accept."""
    number = (AirCelsius if unit == "c" else Positive) | None
    safe = "Where fail-safe puts it."
    left = "The furthest from safe that carries the full load, if the gateway dies and leaves it."
    return {
        "point": Key(f"{stem}_setpoint", Point | None, None, meaning),
        "step": Key(f"{stem}_step_{unit.replace('c', 'k')}", Positive, step, "The smallest move."),
        "low": Key(f"{stem}_min_{unit}", number, None, "Hard bounds."),
        "high": Key(f"{stem}_max_{unit}", number, None, "Hard bounds."),
        "safe": Key(f"safe_{stem}_{unit}", number, None, safe),
        "unattended": Key(f"unattended_{stem}_{unattended}_{unit}", number, None, left),
    }


CHILLED = ActuatorKind(
    governs={"water": "chilled water"},
    measure=replace(TEMPERATURE, usual=(3, 30)),
    safe_direction=-1,
    # Under half as fast as a loop warms with no cooling, so that a rise never idles the chillers.
    slew=lambda site, plant: Slew(12 / 3600, 0.5),
    dew_point_binds=True,
    unloads_chillers=True,
    **_plant_keys("chilled", "c", "The chilled water's setpoint.", 0.5, "max"),
)
CONDENSER = ActuatorKind(
    governs={"water": "condenser water"},
    measure=replace(TEMPERATURE, usual=(3, 40)),
    safe_direction=-1,
    slew=lambda site, plant: Slew(30 / 3600, 2.0),
    **_plant_keys("condenser", "c", "The setpoint that the towers hold.", 0.5, "max"),
)
PRESSURE = ActuatorKind(
    governs={"water": "loop's pressure"},
    measure=Measure(
        symbol="kPa",
        words="a pressure",
        point_units=PRESSURE_UNITS,
        plausible=(1.0, 2000.0),
        usual=(15, 700),
        grids=((1.0, 0.0), (6.894757, 0.0)),  # Whole kPa, and whole psi.
        metric=("pascals", 1e-3),
        bacnet_units="kilopascals",
    ),
    safe_direction=1,
    slew=lambda site, plant: Slew(10 / 60, 20.0),
    moves_water=True,
    **_plant_keys("pressure", "kpa", "The loop's differential pressure setpoint.", 5.0, "min"),
)

PLANT_KINDS = CHILLED, CONDENSER, PRESSURE
KINDS = {kind.name: kind for kind in (SETPOINT, FAN, PUMP, *PLANT_KINDS)}

MOVERS = {"air": FAN, "liquid": PUMP}
"""What moves each medium. The room model takes either for its zone's flow."""


def kinds_of(table: Section | type[Section]) -> list[ActuatorKind]:
    """Those that a unit or a zone may have. It goes by the class, so a mistyped table will do."""
    if table is BLANK:
        return []
    model = table if isinstance(table, type) else type(table)
    (medium,) = get_args(model.model_fields["medium"].annotation)
    return [kind for kind in KINDS.values() if medium in kind.governs]


def with_unit_keys(table: type[_Table]) -> type[_Table]:
    """Adds to a unit's table the keys that the kinds for its medium declare."""
    return _with_keys(table, lambda kind: (kind.point, kind.step, kind.leader))


def with_zone_keys(table: type[_Table]) -> type[_Table]:
    return _with_keys(table, lambda kind: kind.limits)


def _with_keys(
    table: type[_Table], keys_of: Callable[[ActuatorKind], tuple[Key | None, ...]]
) -> type[_Table]:
    fields: dict[str, Any] = {
        key.name: (key.type, Field(key.default, description=key.meaning))
        for kind in kinds_of(table)
        for key in keys_of(kind)
        if key and key.type
    }
    return create_model(
        table.__name__, __base__=table, __module__=table.__module__, __doc__=table.__doc__, **fields
    )

"""The plant room: chillers, towers, pumps and an economiser. `actuators` has its setpoints."""

from typing import Annotated, Literal

from pydantic import Field

from coldaisle.config.actuators import with_unit_keys, with_zone_keys
from coldaisle.config.facility import ALL_LEVERS, Heartbeat, Lever
from coldaisle.config.points import Point
from coldaisle.config.priors import PlantModel
from coldaisle.config.section import NonNegative, Positive, Section

STILL_VALVE_PCT = 5.0
"""With no valve open further, the water stands still, and its temperatures mean nothing."""


@with_zone_keys
@with_unit_keys
class Plant(Section):
    """The chilled-water plant. It serves each zone in which a unit has a `valve`.

    Its own controller stages and protects the machines: coldaisle only moves its setpoints.
    """

    medium: Literal["water"] = "water"
    capacity_kw: Positive
    """The heat that its duty chillers can remove."""
    stored_water_m3: NonNegative = 0.0
    """The water that still cools the coils with the chillers off. Give it only if the pumps and
    fans are on a UPS."""
    restart_s: Positive = 600.0
    """From a break in power until the chillers carry the load again."""
    least_run_s: NonNegative = 900.0
    """For this long after a chiller starts, the chilled water is made no warmer."""
    valve_max_pct: Annotated[float, Field(ge=50, le=100)] = 90.0
    """Control aims to keep the most open valve under this."""
    writes_per_day: Annotated[int, Field(ge=1)] = 288
    """For each setpoint. Safety moves ignore it."""
    levers: tuple[Lever, ...] = ALL_LEVERS
    """Narrows `control.levers`. Empty keeps the plant in shadow."""
    heartbeat: Heartbeat | None = None

    enable: Point | None = None
    """The BMS's permission. Unless it reads yes, the plant is handed back."""
    supply_water: Point
    """The chilled water that goes to the coils."""
    return_water: Point | None = None
    """The chilled water that comes back."""
    flow: Point | None = None
    """Of the chilled water. With `return_water` it gives the load, if outside air takes some."""
    pressure: Point | None = None
    """The loop's differential pressure."""
    condenser_water: Point | None = None
    """As it leaves the towers."""
    wet_bulb: Point | None = None
    """Of the outside air."""
    chillers_running: tuple[Point, ...] = ()
    """A flag for each chiller."""
    chiller_alarms: tuple[Point, ...] = ()
    """A yes while no chiller runs is a loss of cooling."""
    economising: Point | None = None
    """Yes while its water-side economiser runs. Without this, it is taken to have none."""
    chiller_power: tuple[Point, ...] = ()
    """Meters that `building.cooling_power` does not include."""
    tower_power: tuple[Point, ...] = ()
    """Meters that `building.cooling_power` does not include."""
    pump_power: tuple[Point, ...] = ()
    """Meters that `building.cooling_power` does not include."""
    model: PlantModel = PlantModel()

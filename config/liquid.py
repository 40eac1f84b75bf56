"""Coolant loops and their CDUs: the zones and units whose `medium` is "liquid".

The keys for pumps are in `actuators`.
"""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from coldaisle.config.actuators import with_unit_keys, with_zone_keys
from coldaisle.config.facility import ALL_LEVERS, BaseUnit, CoolingUnit, Lever, Zone
from coldaisle.config.points import Point
from coldaisle.config.priors import LoopModel
from coldaisle.config.section import AirCelsius, NonNegative, Positive, Section


@with_zone_keys
class CoolantLoop(Section):
    """Servers whose cold plates share one supply, and the limits on that coolant."""

    medium: Literal["liquid"]
    supply_max_c: AirCelsius
    """The warmest supply that control aims to stay under."""
    supply_trip_c: AirCelsius
    """A supply above this latches a trip."""
    flow_trip_l_min: Positive
    """Less from its CDUs together latches a trip. At most 80% of the flow at `pump_min_pct`."""
    rate_k_per_h: Positive = 20.0
    """The fastest rise of a setpoint."""
    dew_point_margin_k: NonNegative = 2.0
    """The supply stays this far above the dew point."""
    dew_point_max_c: AirCelsius
    """The highest dew point that the room can have. It stands in for a reading that is missing."""
    dew_point_rise_k_per_h: Positive = 30.0
    """The fastest that the dew point can rise."""
    supply_lag_s: NonNegative = 120.0
    """How far the supply can trail the dew point: sensor, poll, write and the loop's own lag."""
    ride_through_s: NonNegative = 100.0
    """It keeps enough stored cold to outlast a total loss of cooling or flow for this long."""

    setpoint_min_c: AirCelsius
    """Hard bounds."""
    setpoint_max_c: AirCelsius
    """Hard bounds."""
    safe_setpoint_c: AirCelsius
    """Where fail-safe puts the setpoint."""
    unattended_max_c: AirCelsius
    """The warmest setpoint that is safe at full load if the gateway dies and leaves it there."""
    levers: tuple[Lever, ...] = ALL_LEVERS
    """Narrows `control.levers`. Empty keeps the zone in shadow."""

    dew_point: Point | None = None
    """Of the air around its pipes."""
    enable: Point | None = None
    """The BMS's permission. Unless it reads yes, the zone is handed back."""
    leaks: tuple[Point, ...] = ()
    """If any reads yes, a trip latches and GPU power is cut."""
    cooling_limit: Point | None = None
    """The heat that the cooling can remove now, where the BMS signals it."""
    model: LoopModel = LoopModel()

    @property
    def dew_point_lead_k(self) -> float:
        """How far the setpoint stays above the dew point, so that the supply keeps its margin."""
        return self.dew_point_margin_k + self.dew_point_rise_k_per_h * self.supply_lag_s / 3600


@with_unit_keys
class Cdu(BaseUnit):
    """A coolant distribution unit. Every point is on its secondary side, which feeds the racks."""

    medium: Literal["liquid"]
    rated_flow_l_min: Positive
    """What it delivers to its loop at full pump speed."""
    supply_coolant: Point
    """The supply's temperature."""
    return_coolant: Point | None = None
    """The return's temperature."""
    flow: Point
    """The coolant's flow."""

    @property
    def controls(self) -> Literal["supply"]:
        return "supply"


def _medium(table: Any) -> str:
    """A loop or CDU that leaves out its `medium` is told so, not that its keys are unknown."""
    keys = table if isinstance(table, dict) else getattr(table, "__dict__", {})
    implied = "liquid" if keys.keys() & {"flow_trip_l_min", "rated_flow_l_min"} else "air"
    return "<air>" if keys.get("medium", implied) == "air" else "<liquid>"


AnyZone = Annotated[
    Annotated[Zone, Tag("<air>")] | Annotated[CoolantLoop, Tag("<liquid>")], Discriminator(_medium)
]
AnyUnit = Annotated[
    Annotated[CoolingUnit, Tag("<air>")] | Annotated[Cdu, Tag("<liquid>")], Discriminator(_medium)
]

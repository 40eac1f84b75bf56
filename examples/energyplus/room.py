"""EnergyPlus's one-zone data centre as a plant, stepped a minute at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from engine import read_model, set_by_schedule, set_period, step_through

STEP_S = 60

_SETPOINT = "Supply Setpoint Schedule"
_LOAD = "Data Center CPU Loading Schedule"
_SUPPLY_NODE = "Supply Outlet Node"
_VARIABLES = {
    "inlet_c": ("ITE Air Inlet Dry-Bulb Temperature", "Data Center Servers"),
    "supply_c": ("System Node Temperature", _SUPPLY_NODE),
    "return_c": ("System Node Temperature", "Supply Inlet Node"),
    "outside_c": ("Site Outdoor Air Drybulb Temperature", "Environment"),
    "cooling_w": ("Facility Total HVAC Electricity Demand Rate", "Whole Building"),
    "total_w": ("Facility Total Electricity Demand Rate", "Whole Building"),
}


@dataclass(frozen=True)
class Reading:
    time_s: float
    setpoint_c: float
    inlet_c: float
    supply_c: float
    return_c: float
    outside_c: float
    cooling_w: float
    total_w: float


@dataclass(frozen=True)
class Case:
    model: Path
    weather: Path
    start: date
    days: int
    load_at: Callable[[float], float]
    """The servers' CPU load, 0-1, by seconds since the start."""


def run(case: Case, setpoint_c: float, control: Callable[[Reading], float]) -> list[Reading]:
    """After each step `control` is given the readings, and returns the next setpoint."""
    replaced = {"SetpointManager:Warmest": None, "Schedule:Compact": _LOAD}
    model = read_model(case.model, "1ZoneDataCenterCRAC_wApproachTemp", replaced)
    set_by_schedule(model, _SUPPLY_NODE, _SETPOINT)
    set_period(model, case.start, case.days, STEP_S)
    readings: list[Reading] = []

    def schedules() -> dict[str, float]:
        return {_SETPOINT: setpoint_c, _LOAD: case.load_at(len(readings) * STEP_S)}

    def step(values: dict[str, float]) -> dict[str, float]:
        nonlocal setpoint_c
        readings.append(Reading((len(readings) + 1) * STEP_S, setpoint_c, **values))
        setpoint_c = control(readings[-1])
        return schedules()

    step_through(model, case.weather, _VARIABLES, schedules(), step)
    return readings

"""EnergyPlus's one-zone data centre as a plant, stepped a minute at a time."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from pyenergyplus.api import EnergyPlusAPI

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


class PlantError(Exception):
    pass


def run(case: Case, setpoint_c: float, control: Callable[[Reading], float]) -> list[Reading]:
    """After each step `control` is given the readings, and returns the next setpoint."""
    api = EnergyPlusAPI()
    state, exchange = api.state_manager.new_state(), api.exchange
    readings: list[Reading] = []
    failures: list[BaseException] = []

    def actuate(_: Any) -> None:
        load = case.load_at(len(readings) * STEP_S)
        for schedule, value in ((_SETPOINT, setpoint_c), (_LOAD, load)):
            handle = exchange.get_actuator_handle(
                state, "Schedule:Constant", "Schedule Value", schedule
            )
            exchange.set_actuator_value(state, handle, value)

    def report(_: Any) -> None:
        nonlocal setpoint_c
        if exchange.warmup_flag(state) or exchange.kind_of_sim(state) != 3:  # The weather file.
            return
        values = {name: _read(api, state, *variable) for name, variable in _VARIABLES.items()}
        readings.append(Reading((len(readings) + 1) * STEP_S, setpoint_c, **values))
        setpoint_c = control(readings[-1])

    def guarded(callback: Callable[[Any], None]) -> Callable[[Any], None]:
        """An exception cannot pass through the engine, which would print it and carry on."""

        def call(argument: Any) -> None:
            try:
                if not failures and exchange.api_data_fully_ready(state):
                    callback(argument)
            except BaseException as error:
                failures.append(error)
                api.runtime.stop_simulation(state)

        return call

    for variable in _VARIABLES.values():
        exchange.request_variable(state, *variable)
    api.runtime.set_console_output_status(state, False)
    api.runtime.callback_begin_zone_timestep_before_init_heat_balance(state, guarded(actuate))
    api.runtime.callback_end_zone_timestep_after_zone_reporting(state, guarded(report))
    try:
        _simulate(api, state, _adapted(case, setpoint_c), case.weather)
    finally:
        api.state_manager.delete_state(state)
        if failures:
            raise failures[0]
    return readings


def _read(api: EnergyPlusAPI, state: Any, variable: str, owner: str) -> float:
    handle = api.exchange.get_variable_handle(state, variable, owner)
    if handle < 0:
        raise PlantError(f"the model has no {owner!r}")
    return api.exchange.get_variable_value(state, handle)


def _simulate(api: EnergyPlusAPI, state: Any, model: dict[str, Any], weather: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "model.epJSON"), Path(folder, "eplusout.err")
        path.write_text(json.dumps(model))
        if api.runtime.run_energyplus(state, ["-d", folder, "-w", str(weather), str(path)]):
            lines = log.read_text(errors="replace").splitlines() if log.exists() else []
            severe = [line.strip() for line in lines if "Severe" in line or "Fatal" in line]
            raise PlantError("\n".join(["EnergyPlus failed", *severe[:5]]))


def _adapted(case: Case, setpoint_c: float) -> dict[str, Any]:
    """The stock model, with its setpoint and its load opened to the outside."""
    try:
        model: dict[str, Any] = json.loads(case.model.read_bytes())
        del model["SetpointManager:Warmest"], model["Schedule:Compact"][_LOAD]
    except OSError as error:
        raise PlantError(f"{case.model}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise PlantError(
            f"{case.model} is not 1ZoneDataCenterCRAC_wApproachTemp as epJSON"
        ) from None
    model = {kind: objects for kind, objects in model.items() if not kind.startswith("Output")}
    for name, value in ((_SETPOINT, setpoint_c), (_LOAD, case.load_at(0))):
        model.setdefault("Schedule:Constant", {})[name] = {"hourly_value": value}
    model["SetpointManager:Scheduled"] = {
        "Supply air control": {
            "control_variable": "Temperature",
            "schedule_name": _SETPOINT,
            "setpoint_node_or_nodelist_name": _SUPPLY_NODE,
        }
    }
    model["Timestep"] = {"Timestep": {"number_of_timesteps_per_hour": 3600 // STEP_S}}
    end = case.start + timedelta(days=case.days - 1)
    model["RunPeriod"] = {
        "Run": {
            f"{edge}_{part}": value
            for edge, day in (("begin", case.start), ("end", end))
            for part, value in (("month", day.month), ("day_of_month", day.day))
        }
    }
    return model

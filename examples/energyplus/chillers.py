"""Lets coldaisle run the water of EnergyPlus's chiller plant, and compares it with fixed setpoints.

python examples/energyplus/chillers.py 2ZoneDataCenterHVAC_wEconomizer_CW.epJSON --month 7

Here warmer chilled water saves nothing, and the stock condenser setpoint cannot be reached. The
rivals hold the chilled water fixed, and the condenser water either fixed or over the wet bulb.
"""

import argparse
import json
from collections.abc import Callable
from datetime import date
from pathlib import Path

from engine import (
    PlantError,
    coldaisle,
    read_model,
    set_by_schedule,
    set_period,
    step_through,
    weather_file,
)

Reading = dict[str, float]
Control = Callable[[float, Reading], tuple[float, float]]
"""From the time and the readings, to the chilled and condenser setpoints."""

_STEP_S, _PERIOD_S = 300, 60
_CHILLED, _CONDENSER = "CW Loop Temp Schedule", "Condenser Setpoint Schedule"
_SETPOINTS = "plant.chilled_setpoint", "plant.condenser_setpoint"
_AS_FOUND = 7.0, 18.0
_LEAST_CONDENSER_C = 10.0
_NODE_C, _NODE_KG_S = "System Node Temperature", "System Node Mass Flow Rate"
_VARIABLES = {
    "plant.supply_water": (_NODE_C, "CW Supply Outlet Node"),
    "plant.return_water": (_NODE_C, "CW Demand Outlet Node"),
    "plant.condenser_water": (_NODE_C, "Condenser Supply Outlet Node"),
    "plant.wet_bulb": ("Site Outdoor Air Wetbulb Temperature", "Environment"),
    "plant.chiller_power[0]": ("Chiller Electricity Rate", "Chiller"),
    "plant.tower_power[0]": ("Cooling Tower Fan Electricity Rate", "Cooling Tower"),
    "building.outside": ("Site Outdoor Air Drybulb Temperature", "Environment"),
    "water_kg_s": (_NODE_KG_S, "CW Demand Outlet Node"),
    "loop_pump_w": ("Pump Electricity Rate", "CW Circ Pump"),
    "condenser_pump_w": ("Pump Electricity Rate", "Cond Circ Pump"),
    "cooling_w": ("Facility Total HVAC Electricity Demand Rate", "Whole Building"),
    "total_w": ("Facility Total Electricity Demand Rate", "Whole Building"),
}
for _zone in ("east", "west"):
    _water = f"{_zone} CWCoil Water Inlet Node"
    _VARIABLES |= {
        f"zones.{_zone}.inlets[0]": (
            "ITE Air Inlet Dry-Bulb Temperature",
            f"{_zone}DataCenter_Equip",
        ),
        f"units.{_zone}.supply_air": (_NODE_C, f"{_zone} Air Loop Outlet Node"),
        f"units.{_zone}.return_air": ("Zone Air Temperature", f"{_zone} Zone"),
        f"budgets.{_zone}.power": ("Zone Total Internal Total Heating Rate", f"{_zone} Zone"),
        f"{_zone}_kg_s": (_NODE_KG_S, _water),
        f"{_zone}_most_kg_s": ("System Node Maximum Limit Mass Flow Rate", _water),
    }


def run(given: argparse.Namespace, control: Control) -> dict[str, float]:
    replaced = {"SetpointManager:FollowOutdoorAirTemperature": None, "Schedule:Compact": _CHILLED}
    model = read_model(given.model, "2ZoneDataCenterHVAC_wEconomizer_CW", replaced)
    model["Output:Diagnostics"] = {
        "All": {"diagnostics": [{"key": "DisplayAdvancedReportVariables"}]}
    }
    set_by_schedule(model, "Condenser Supply Outlet Node", _CONDENSER)
    set_period(model, date(2001, given.month, 10), given.days, _STEP_S)
    readings: list[Reading] = []

    def step(now: Reading) -> dict[str, float]:
        readings.append(now)
        return dict(zip((_CHILLED, _CONDENSER), control(len(readings) * _STEP_S, now), strict=True))

    found = dict(zip((_CHILLED, _CONDENSER), _AS_FOUND, strict=True))
    step_through(model, given.weather, _VARIABLES, found, step)
    end = readings[len(readings) // 2 :]
    chilling = [r["plant.supply_water"] for r in end if r["plant.chiller_power[0]"] > 0]
    return {
        "whole_run_kw": sum(r["cooling_w"] for r in readings) / len(readings) / 1e3,
        "end_kw": sum(r["cooling_w"] for r in end) / len(end) / 1e3,
        "max_inlet_c": max(v for r in readings for key, v in r.items() if "inlets" in key),
        "end_chilled_c": sum(chilling) / max(len(chilling), 1),
    }


def with_coldaisle(given: argparse.Namespace) -> dict[str, float]:
    with coldaisle(Path(__file__).with_suffix(".toml")) as exchange:
        setpoints = dict(zip(_SETPOINTS, _AS_FOUND, strict=True))

        def control(time_s: float, now: Reading) -> tuple[float, float]:
            sensors = {key: value for key, value in now.items() if "." in key} | {
                "plant.flow": 60 * now["water_kg_s"],
                "plant.chillers_running[0]": float(now["plant.chiller_power[0]"] > 0),
                "plant.pump_power[0]": now["loop_pump_w"] + now["condenser_pump_w"],
                "units.east.valve": 100 * now["east_kg_s"] / now["east_most_kg_s"],
                "units.west.valve": 100 * now["west_kg_s"] / now["west_most_kg_s"],
            }
            for after_s in range(0, _STEP_S, _PERIOD_S):
                line = {"time_s": time_s + after_s, "sensors": sensors, "actuators": setpoints}
                answer = exchange(line)
                for key, found_c in zip(_SETPOINTS, _AS_FOUND, strict=True):
                    setpoints[key] = answer[key] or found_c
            return setpoints[_SETPOINTS[0]], setpoints[_SETPOINTS[1]]

        return run(given, control)


def fixed(chilled_c: float, condenser_c: float, over_wet_bulb: bool) -> Control:
    def control(_: float, now: Reading) -> tuple[float, float]:
        wanted_c = condenser_c + over_wet_bulb * now["plant.wet_bulb"]
        return chilled_c, max(wanted_c, _LEAST_CONDENSER_C)

    return control


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("model", type=Path, help="2ZoneDataCenterHVAC_wEconomizer_CW, as epJSON")
    option("--weather", type=weather_file, default="Chicago", help="an EPW file, or a city")
    option("--month", type=int, choices=range(1, 13), default=7, help="the run starts on its 10th")
    option("--days", type=int, choices=range(1, 15), default=7, help="how long to run")
    option("--chilled", type=float, nargs="+", default=[6, 7, 9, 11], help="the rivals', °C")
    option("--condenser", type=float, nargs="*", default=[16, 20, 24, 28], help="the rivals', °C")
    option("--approach", type=float, nargs="*", default=[3, 5, 7], help="or over the wet bulb, K")
    option("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    rivals = {
        f"{chilled_c:g} °C, {'wet bulb + ' * follows}{value:g}": fixed(chilled_c, value, follows)
        for chilled_c in given.chilled
        for follows, values in ((False, given.condenser), (True, given.approach))
        for value in values
    }
    try:
        results = {"coldaisle": with_coldaisle(given)}
        results |= {name: run(given, control) for name, control in rivals.items()}
    except PlantError as error:
        parser.exit(1, f"{error}\n")
    best = min(rivals, key=lambda name: results[name]["end_kw"])
    excess = results["coldaisle"]["end_kw"] / results[best]["end_kw"] - 1
    if given.json:
        print(json.dumps({"runs": results, "best_fixed": best, "end_excess": excess}))
        return
    print(f"{'':24}{'cooling, kW':>15}{'second half':>15}{'top inlet, °C':>15}{'chilled, °C':>15}")
    for name, figures in results.items():
        print(f"{name:24}" + "".join(f"{value:15.2f}" for value in figures.values()))
    print(f"In the second half coldaisle's cooling drew {excess:+.1%} against the best, {best}.")


if __name__ == "__main__":
    main()

"""Lets coldaisle run EnergyPlus's data centre, and compares it with fixed setpoints.

python examples/energyplus/compare.py 1ZoneDataCenterCRAC_wApproachTemp.epJSON

In this model colder is cheaper, since its servers draw 4 to 10% more for each kelvin, far more than
real ones. Jobs that start during a move hide its effect. These are the manual's five cases, each
with --days 1 --spacing 5. The best fixed setpoint is always 15 °C, the coldest that is allowed.

    --weather Chicago
    --weather Denver --month 1 --load .3 --swing .15 --start 18
    --weather Francisco --month 4 --load .5 --swing .3 --jobs .1 --start 15 --seed 2
    --weather Miami --month 10 --load .6 --swing .2 --jobs .15 --start 23 --seed 1
    --weather Phoenix --month 8 --load .9 --swing .1 --jobs .05 --start 24
"""

import argparse
import json
import math
import random
import tomllib
from collections.abc import Callable
from datetime import date
from pathlib import Path

from engine import PlantError, coldaisle, weather_file
from room import STEP_S, Case, Reading, run

_SETPOINT = "units.crac.setpoint"
_END_STEPS = 12 * 3600 // STEP_S
_INLET_MAX_C = 27.0


def with_coldaisle(case: Case, site: Path, start_c: float) -> list[Reading]:
    with coldaisle(site) as exchange:

        def control(now: Reading) -> float:
            sensors = {
                "zones.main.inlets[0]": now.inlet_c,
                "units.crac.supply_air": now.supply_c,
                "units.crac.return_air": now.return_c,
                "units.crac.power": now.cooling_w,
                "budgets.servers.power": now.total_w - now.cooling_w,
                "building.outside": now.outside_c,
            }
            line = {
                "time_s": now.time_s,
                "sensors": sensors,
                "actuators": {_SETPOINT: now.setpoint_c},
            }
            return exchange(line)[_SETPOINT] or start_c

        return run(case, start_c, control)


def load_curve(mean: float, swing: float, jobs: float, seed: int) -> Callable[[float], float]:
    """A daily wave that peaks at 15:00, plus jobs that come and go every 20 minutes."""

    def load_at(time_s: float) -> float:
        job = random.Random(f"{seed} {time_s // 1200}").uniform(-jobs, jobs)
        return min(max(mean + swing * math.cos(math.tau * (time_s / 86_400 - 15 / 24)) + job, 0), 1)

    return load_at


def summary(readings: list[Reading]) -> dict[str, float]:
    return {
        "whole_run_kw": sum(r.total_w for r in readings) / len(readings) / 1e3,
        "end_kw": sum(r.total_w for r in readings[-_END_STEPS:]) / _END_STEPS / 1e3,
        "max_inlet_c": max(r.inlet_c for r in readings),
        "final_setpoint_c": readings[-1].setpoint_c,
    }


def compare(case: Case, start_c: float, spacing_k: float) -> dict[str, dict[str, float]]:
    site = Path(__file__).with_name("site.toml")
    zone = tomllib.loads(site.read_text())["zones"]["main"]
    low_c, high_c = zone["setpoint_min_c"], zone["setpoint_max_c"]
    results = {"coldaisle": summary(with_coldaisle(case, site, start_c))}
    for i in range(int((high_c - low_c) / spacing_k) + 1):
        fixed_c = low_c + i * spacing_k
        results[f"fixed {fixed_c:g} °C"] = summary(run(case, fixed_c, lambda now: now.setpoint_c))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("model", type=Path, help="1ZoneDataCenterCRAC_wApproachTemp, as epJSON")
    option(
        "--weather",
        type=weather_file,
        default="Chicago",
        help="an EPW file, or a city that pyenergyplus ships",
    )
    option("--month", type=int, choices=range(1, 13), default=7, help="the run starts on its 10th")
    option("--days", type=int, choices=range(1, 15), default=2, help="how long to run")
    option("--load", type=float, default=0.6, help="mean CPU load, 0-1")
    option("--swing", type=float, default=0.0, help="its daily swing either way")
    option("--jobs", type=float, default=0.0, help="its random steps either way")
    option("--seed", type=int, default=0, help="for those steps")
    option("--start", type=float, default=20.0, help="the setpoint as found, °C")
    option(
        "--spacing",
        type=float,
        choices=(0.5, 1, 2, 2.5, 5, 10),
        default=2.5,
        help="of the fixed setpoints, K",
    )
    option("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    load_at = load_curve(given.load, given.swing, given.jobs, given.seed)
    case = Case(given.model, given.weather, date(2001, given.month, 10), given.days, load_at)
    try:
        results = compare(case, given.start, given.spacing)
    except PlantError as error:
        parser.exit(1, f"{error}\n")

    fixed = [name for name in results if name != "coldaisle"]
    allowed = [name for name in fixed if results[name]["max_inlet_c"] <= _INLET_MAX_C] or fixed
    best = min(allowed, key=lambda name: results[name]["end_kw"])
    excess = results["coldaisle"]["end_kw"] / results[best]["end_kw"] - 1
    if given.json:
        print(json.dumps({"runs": results, "best_fixed": best, "end_excess": excess}))
        return
    print(
        f"{'':16}{'whole run, kW':>15}{'last 12 h, kW':>15}{'top inlet, °C':>15}{'ends at, °C':>15}"
    )
    for name, figures in results.items():
        print(f"{name:16}" + "".join(f"{value:15.1f}" for value in figures.values()))
    print(f"In the last 12 h coldaisle drew {excess:+.1%} against the best allowed, {best}.")


if __name__ == "__main__":
    main()

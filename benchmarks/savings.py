"""coldaisle against `static` on the simulated hall, over several seeds.

python -m benchmarks.savings [--seeds 5] [--trace F] [SCENARIO ...]
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from coldaisle.drivers.sim.reference import reference_site
from coldaisle.drivers.sim.scenarios import SCENARIOS
from coldaisle.simulation.run import simulate
from coldaisle.simulation.setup import Setup

FORMS = {
    "Job energy saved, %": ".1f",
    "Total saved, %": ".1f",
    "Objective missed, %": ".2f",
    "by static": ".2f",
    "Throttled, GPU-s": ",.0f",
    "under static": ",.0f",
    "Over budget, s": ".0f",
    "Quality": ".3f",
    "Hottest inlet, °C": ".1f",
    "Over its aim, s": ",.0f",
    "CPU, s": ".0f",
}


def compare(scenario, gpus, trace, seed):
    setup = Setup(reference_site(gpus, scenario), scenario, seed, trace=trace)
    started_s = time.process_time()
    ours, static = (simulate(setup, name).totals for name in ("coldaisle", "static"))
    if ours.tokens < 0.9999 * static.tokens:
        print(f"{scenario}, seed {seed}: fewer tokens were served", file=sys.stderr)
    return (
        100 * (1 - ours.job_energy_kwh / static.job_energy_kwh),
        100 * (1 - ours.total_energy_kwh / static.total_energy_kwh),
        100 * ours.slo_violation_rate,
        100 * static.slo_violation_rate,
        ours.throttle_gpu_s,
        static.throttle_gpu_s,
        ours.over_budget_s,
        ours.quality,
        ours.max_inlet_c,
        ours.over_inlet_s,
        time.process_time() - started_s,
    )


def span(values, form):
    low, high = format(values.min(), form), format(values.max(), form)
    return low if low == high else f"{low}–{high}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--gpus", type=int, default=256)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--jobs", type=int)
    flags = parser.parse_args()
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    print("| Scenario |", " | ".join(FORMS), "|\n|---" + "|---" * len(FORMS) + "|")
    with ProcessPoolExecutor(flags.jobs) as pool:
        runs = {
            s: pool.map(partial(compare, s, flags.gpus, flags.trace), seeds)
            for s in flags.scenarios
        }
        for scenario, rows in runs.items():
            cells = map(span, np.array(list(rows)).T, FORMS.values())
            print(f"| `{scenario}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

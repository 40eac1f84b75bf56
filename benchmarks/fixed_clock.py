"""With clocks as the only lever: coldaisle against the best fixed clock, chosen in hindsight.

python -m benchmarks.fixed_clock [--halls 100 101 102 103 104] [--hours 1.5]
"""

import argparse
import multiprocessing

import numpy as np

from benchmarks.scoreboard_runs import CALM
from benchmarks.verdict import end
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.drivers.sim.variation import drawn_hall
from coldaisle.studies.simulation.contender import Contender, clock_at_least, excess_misses
from coldaisle.studies.simulation.run import hall_of, play, simulate
from coldaisle.studies.simulation.setup import Setup

MOST_OVER = 0.02
CLOCKS = np.linspace(0.44, 1, 15)


def over_the_best(scenario, number, hours):
    """coldaisle's energy over the best fixed clock's, and its share of late requests."""
    site = reference_site(16 if scenario == "small-model" else 64, scenario)
    setup, kept_kwh = Setup(site, scenario, number, hours, variation=drawn_hall(number)), []
    for clock in CLOCKS:
        hall = hall_of(setup)
        hall.force(clock_mhz=clock_at_least(hall.layout, clock))
        totals = play(Contender(hall)).totals
        if not excess_misses(hall, totals) or clock == 1:
            kept_kwh.append(totals.total_energy_kwh)
        if len(kept_kwh) > 1 and kept_kwh[-1] > kept_kwh[-2]:
            break
    ours = simulate(setup, "clocks-only").totals
    return ours.total_energy_kwh / min(kept_kwh) - 1, ours.slo_violation_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--halls", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--hours", type=float, default=1.5)
    flags, met = parser.parse_args(), {}
    print("| Scenario | Energy over the best fixed clock's | Late |", "|---|---|---|", sep="\n")
    with multiprocessing.get_context("spawn").Pool() as pool:
        for scenario in CALM:
            runs = [(scenario, number, flags.hours) for number in flags.halls]
            over, late = np.array(pool.starmap(over_the_best, runs, 1)).T
            print(
                f"| `{scenario}` | {over.min():+.1%} to {over.max():+.1%} "
                f"| {late.min():.2%} to {late.max():.2%} |",
                flush=True,
            )
            met[scenario] = over.max() <= MOST_OVER
    end(met)


if __name__ == "__main__":
    main()

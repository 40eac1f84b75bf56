"""What every controller on the simulated hall has in common."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from coldaisle.base.arrays import Floats, Ints
from coldaisle.config.actuators import PLANT_KINDS
from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.fleet import PoolTotals
from coldaisle.drivers.sim.hall import Hall, Totals
from coldaisle.loop import Decision

Point = tuple[int, ...]
Score = tuple[float, ...]
"""Compared in order, so that any broken limit outweighs any energy."""


@dataclass
class Timings:
    step_ms: list[float] = field(default_factory=list)
    plan_ms: list[float] = field(default_factory=list)


class Contender:
    """By itself it is `static`: cold air, full airflow, default clocks and caps, as found."""

    def __init__(self, hall: Hall) -> None:
        self.hall = hall
        self.timings = Timings()
        self.chosen: dict[str, float] = {}
        """The constants that it picked for this run, if any."""

    def act(self) -> Decision | None:
        """Read the hall and command it, once."""
        return None


def excess_misses(hall: Hall, totals: Totals, requests: Totals | None = None) -> float:
    """Over each pool's budget, and over the largest for requests that pass through two pools.

    The budgets are shares of the `requests` of a whole run, if these totals are not that.
    """
    budgets = {name: pool.violation_budget for name, pool in hall.layout.site.pools.items()}
    whole = requests or totals
    parts = [
        (totals.pools[name], whole.pools[name].requests * share) for name, share in budgets.items()
    ]
    overall = PoolTotals(totals.requests, totals.slo_violation_rate)
    parts.append((overall, whole.requests * max(budgets.values(), default=0.0)))
    return sum(
        max(round(part.requests * part.slo_violation_rate) - allowed, 0) for part, allowed in parts
    )


def waking_order(layout: Layout) -> Ints:
    """Each instance's place in its pool, taking from each row in turn."""
    row = layout.server_budget[layout.gpu_server[layout.instance_first_gpu]]
    order = np.zeros(len(row), np.int64)
    for pool in np.unique(layout.instance_pool):
        members = np.flatnonzero(layout.instance_pool == pool)
        place_in_row = [np.count_nonzero(row[members[:i]] == row[m]) for i, m in enumerate(members)]
        order[members[np.argsort(place_in_row, kind="stable")]] = np.arange(len(members))
    return order


def slowest_opaque_mhz(layout: Layout) -> Floats:
    """For each GPU, the lowest clock that `max_slowdown` allows; the top for one that serves."""
    slowdown = np.array([server.group.max_slowdown for server in layout.servers], float)
    slowest = clock_at_least(layout, 1 / (1 + slowdown[layout.gpu_server]))
    return np.where(layout.gpu_instance < 0, slowest, layout.gpu_max_mhz)


def clock_at_least(layout: Layout, share: Floats | float) -> Floats:
    """For each GPU, in MHz, its first clock step at or over this share of the top."""
    low, top, step = layout.gpu_min_mhz, layout.gpu_max_mhz, layout.gpu_step_mhz
    return np.asarray(np.clip(low + np.ceil((share * top - low) / step - 1e-6) * step, low, top))


@dataclass(frozen=True)
class Dial:
    """Levers that are turned together, such as all the air setpoints, and their positions."""

    name: str
    members: Ints
    values: Floats

    def nearest(self, value: float) -> int:
        return int(np.abs(self.values - value).argmin())


def cooling_dials(layout: Layout) -> list[Dial]:
    """One for each set of enabled actuators that do the same job over the same range.

    A plant room has none: it stays as found, or follows `resets`.
    """
    kinds: dict[tuple[str, float, float, float], list[int]] = {}
    for index, actuator in enumerate(layout.actuators):
        if actuator.enabled and actuator.kind not in PLANT_KINDS:
            kind = actuator.lever, actuator.low, actuator.high, actuator.step
            kinds.setdefault(kind, []).append(index)
    dials = []
    for (_, low, high, step), members in kinds.items():
        steps = np.arange(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
        values = np.array(steps * step if len(steps) else [low], float)
        dials.append(Dial(layout.actuators[members[0]].key, np.array(members), values))
    return dials


def turned(found: Floats, dials: Sequence[Dial], positions: Sequence[int]) -> Floats:
    values = found.copy()
    for dial, position in zip(dials, positions, strict=True):
        values[dial.members] = dial.values[position]
    return values


def descend(
    score: Callable[[Point, Score | None], Score], start: Point, tops: Sequence[int]
) -> Point:
    """A point from 0 to `tops` that no single step improves. Strides double while they gain.

    `score` is also given the best so far, and may stop early with any score that is no better.
    """
    best, least, tried = start, score(start, None), {start}
    improved = True
    while improved:
        improved = False
        for axis, top in enumerate(tops):
            for stride in (1, -1):
                while True:
                    point = (*best[:axis], min(max(best[axis] + stride, 0), top), *best[axis + 1 :])
                    if point in tried:
                        break
                    tried.add(point)
                    if (found := score(point, least)) >= least:
                        break
                    best, least, improved, stride = point, found, True, 2 * stride
    return best

"""The slowest clock and the largest batch that keep an objective, for every instance at once."""

import math
from typing import Any

import numpy as np

from coldaisle.base.arrays import Floats
from coldaisle.base.compiled import Matrices, Rows, inlined, kernel
from coldaisle.models.serving.latency import Objective, Pacing, Reserve, strains

_LEAST_BATCH, _MOST_BATCH = 0.05, 4096.0
_HALVINGS = 11


def slowest_clock(
    grid: Pacing,
    objective: Objective,
    reserve: Reserve,
    requests_per_s: Floats,
    batch: Floats | None = None,
    queued: Floats | float = 0.0,
) -> Floats:
    """The knee if the objective always holds, and the top if never. No `batch` is a steady one."""
    if batch is None:
        batch = grid.steady_batch(requests_per_s * grid.output_tokens)
    load = _table(grid.clock.shape, batch, requests_per_s, queued)
    return _slowest_clock(*_tables(grid, objective, reserve), load)


def largest_batch(grid: Pacing, objective: Objective, reserve: Reserve) -> Floats:
    """The steady batch, at each clock, at which the strain rises to 1."""
    return _largest_batch(*_tables(grid, objective, reserve))


def _table(shape: tuple[int, ...], *columns: Any) -> Floats:
    table = np.empty((len(columns), *shape))
    for row, column in zip(table, columns, strict=True):
        row[...] = column
    return table


def _tables(grid: Pacing, objective: Objective, reserve: Reserve) -> tuple[Floats, Floats]:
    aims, shape = (*vars(objective).values(), *vars(reserve).values()), grid.clock.shape
    return _table(shape, *vars(grid).values()), _table(shape[1:], *aims)


@inlined
def _strain(t: Floats, a: Floats, batch: float, rate: float, queued: float) -> Any:
    pacing = t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]
    aims = a[0], a[1], a[2], a[3], a[4], a[5], a[6]
    tpot, ttft, places = strains(pacing, aims, batch, rate, queued)
    return max(tpot, ttft, places)


@kernel
def _slowest_clock(pacing: Matrices, aims: Rows, load: Matrices) -> Floats:
    _, rows, count = pacing.shape
    clock = np.empty(count)
    for i in range(count):
        clock[i], kept = 1.0, 1.0
        for row in range(rows - 1, -1, -1):
            batch, rate, queued = load[0, row, i], load[1, row, i], load[2, row, i]
            strain = _strain(pacing[:, row, i], aims[:, i], batch, rate, queued)
            if not strain <= 1:
                clock[i] -= (clock[i] - pacing[0, row, i]) * (1 - kept) / (strain - kept)
                break
            clock[i], kept = pacing[0, row, i], strain
    return clock


@kernel
def _largest_batch(pacing: Matrices, aims: Rows) -> Floats:
    _, rows, count = pacing.shape
    largest = np.empty((rows, count))
    for row in range(rows):
        for i in range(count):
            t = pacing[:, row, i]
            batch = math.sqrt(_LEAST_BATCH * _MOST_BATCH)
            factor = math.sqrt(_MOST_BATCH / _LEAST_BATCH)
            for _ in range(_HALVINGS):
                factor = math.sqrt(factor)
                rate = batch / (t[4] * (t[1] + batch * t[2]) + batch * t[3])
                batch *= 1 / factor if _strain(t, aims[:, i], batch, rate, 0.0) > 1 else factor
            largest[row, i] = min(batch, t[7])
    return largest

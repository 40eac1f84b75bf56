"""How many requests each instance can take within its objective, at each clock."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.models.latency import Mix, Objective, Pacing

_LEAST_BATCH, _MOST_BATCH = 0.05, 2048.0
_HALVINGS = 9


@dataclass(frozen=True)
class Capacity:
    """A row for each clock of the grid, and a column for each instance."""

    clock: Floats
    batch: Floats
    requests_per_s: Floats

    @classmethod
    def of(cls, grid: Pacing, mix: Mix, objective: Objective, caution: Floats) -> Self:
        batch = np.full_like(grid.clock, np.sqrt(_LEAST_BATCH * _MOST_BATCH))
        factor = np.sqrt(_MOST_BATCH / _LEAST_BATCH)
        for _ in range(_HALVINGS):
            factor = np.sqrt(factor)
            batch = batch * np.where(grid.strain(objective, caution, batch) > 1, 1 / factor, factor)
        return cls(grid.clock, batch, batch / (grid.tpot_s(batch) * mix.output_tokens))

    def at(self, clock: Floats) -> tuple[Floats, Floats]:
        """Batch and requests a second. Under the knee, a clock stands for a duty cycle."""
        place = np.maximum(clock - self.clock[0], 0) / (self.clock[1] - self.clock[0])
        row = np.minimum(place.astype(int), len(self.clock) - 2)
        column, blend = np.arange(len(clock)), place - row
        duty = np.minimum(clock / self.clock[0], 1) ** 2
        batch, rate = (
            duty * ((1 - blend) * table[row, column] + blend * table[row + 1, column])
            for table in (self.batch, self.requests_per_s)
        )
        return batch, rate


@dataclass(frozen=True)
class Prospect:
    capacity: tuple[Capacity, ...]
    """For each variant number. Outside an emergency, the usual model alone."""
    thriftiest_clock: Floats
    """For each instance: the clock to plan for, so that a request costs the least energy."""
    load: Floats
    """For each pool: requests a second to be ready for. NaN where that is unknown."""
    known: Bools
    """For each instance: its latency is measured and follows the model."""

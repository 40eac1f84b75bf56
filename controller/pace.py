"""The slowest clock that keeps each serving instance's latency objective."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats, group_mean, missing
from coldaisle.config.layout import Layout
from coldaisle.models import latency
from coldaisle.models.demand import Demand
from coldaisle.models.latency import Engine, Objective

_START_CAUTION, _MIN_CAUTION, _MAX_CAUTION = 6.0, 2.0, 60.0
# Coarse histograms and chance both blur the count, so part of the budget is left unspent.
_BUDGET_USED = 0.8
# Missing twice the target for this long, or for this many misses, moves caution by `_GAIN`.
_FEEDBACK_S, _FEEDBACK_MISSES, _GAIN = 600.0, 20.0, 0.15
_BATCH_TAU_S = 10.0
_FALL_TAU_S = 10.0


@dataclass(frozen=True)
class PaceState:
    time_s: float
    caution: Floats
    """For each pool: how many spreads above the mean must still keep the objective."""
    batch: Floats
    clock: Floats


class Pace:
    def __init__(self, layout: Layout) -> None:
        self._pool = layout.instance_pool
        self._objective = Objective.of(layout)
        pools = layout.site.pools.values()
        self._target = _BUDGET_USED * np.array([pool.violation_budget for pool in pools])
        self._pool_size = np.bincount(self._pool, minlength=len(pools))
        count = len(self._pool)
        self.state = PaceState(
            np.nan, np.full(len(pools), _START_CAUTION), missing(count), missing(count)
        )

    def update(self, time_s: float, demand: Demand, engine: Engine, in_force: Floats) -> Floats:
        """Each instance's clock, as a share of the top; NaN where its latency is unknown.

        `in_force` is the clock ceiling that each instance really has.
        """
        state = self.state
        step_s = np.inf if np.isnan(state.time_s) else time_s - state.time_s
        caution = self._adapt(demand, engine, in_force)
        batch = demand.batch + (state.batch - demand.batch) * np.exp(-step_s / _BATCH_TAU_S)
        batch = np.where(np.isnan(batch), demand.batch, batch)

        # The batch shows how this instance fares, but trails a burst; arrivals show the burst.
        grid = latency.clock_grid(engine)
        arriving = latency.steady_batch(engine, demand.mix, grid, demand.requests_per_s[self._pool])
        expected = (np.maximum(batch, demand.batch) + arriving) / 2
        clock = self._slowest(engine, demand, caution, grid, expected)
        eased = clock + (state.clock - clock) * np.exp(-step_s / _FALL_TAU_S)
        clock = np.where(demand.known, np.fmax(clock, eased), np.nan)
        self.state = PaceState(time_s, caution, batch, clock)
        return clock

    def ahead(self, demand: Demand, engine: Engine, requests_per_s: Floats) -> Floats:
        """Each instance's clock at a steady arrival rate for each pool."""
        grid = latency.clock_grid(engine)
        batch = latency.steady_batch(engine, demand.mix, grid, requests_per_s[self._pool])
        return self._slowest(engine, demand, self.state.caution, grid, batch)

    def _slowest(
        self, engine: Engine, demand: Demand, caution: Floats, grid: Floats, batch: Floats
    ) -> Floats:
        strain = latency.strain(
            engine, demand.mix, self._objective, caution[self._pool], grid, np.maximum(batch, 1)
        )
        return latency.slowest_clock(grid, strain)

    def _adapt(self, demand: Demand, engine: Engine, in_force: Floats) -> Floats:
        """Integral feedback from missed objectives, which covers whatever the model gets wrong."""
        state = self.state
        allowed = self._target * demand.requests
        rate = np.nan_to_num(demand.requests_per_s) * self._pool_size
        scale = np.maximum(self._target * rate * _FEEDBACK_S, _FEEDBACK_MISSES)
        surprise = np.minimum((demand.misses - allowed) / scale, 1)
        # Kept objectives prove less caution safe only where caution is what sets the clock: not at
        # the knee, and not in shadow mode. Misses at top clock are not for lack of it either.
        tested = (state.clock > engine.knee_clock + 0.005) & (in_force < state.clock + 0.03)
        weight = np.where(surprise > 0, self._share(state.clock < 0.995), self._share(tested))
        caution: Floats = state.caution * np.exp(_GAIN * surprise * weight)
        return np.clip(caution, _MIN_CAUTION, _MAX_CAUTION)

    def _share(self, flags: Bools) -> Floats:
        return np.nan_to_num(group_mean(flags.astype(float), self._pool, len(self._target)))

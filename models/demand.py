"""Turns serving engines' counters into load, request sizes and missed objectives."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats, group_mean, group_sum, missing
from coldaisle.config.layout import Layout
from coldaisle.models.latency import Mix, Objective
from coldaisle.models.snapshot import LatencyCounters, ServingReadings

_RATE_TAU_S = 10.0
_MIX_TAU_S = 120.0
_TAIL_TAU_S = 900.0
# Until it has seen some, a pool's requests are taken to be this many of a typical chat request.
_PRIOR_REQUESTS, _PRIOR_PROMPT_TOKENS, _PRIOR_OUTPUT_TOKENS = 5.0, 1000.0, 200.0

# Rows of the stacked counters.
_TIME, _PROMPT, _OUTPUT, _STARTED, _TTFT_LOW, _TTFT_UP = range(6)
_TPOT_COUNT, _TPOT_LOW, _TPOT_UP, _TPOT_SUM = range(6, 10)
_ROWS = 10


@dataclass(frozen=True)
class Served:
    """For each instance, since its previous reading. All 0 where there is no new one."""

    span_s: Floats
    requests: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    tpot_count: Floats
    tpot_sum_s: Floats


@dataclass(frozen=True)
class Demand:
    known: Bools
    """For each instance, as are `batch`, `mix` and `served`."""
    batch: Floats
    """Running and waiting."""
    mix: Mix
    served: Served
    requests_per_s: Floats
    """For each pool, as are the rest: arrivals at the mean instance."""
    requests: Floats
    """Since the previous step."""
    misses: Floats


@dataclass(frozen=True)
class DemandState:
    time_s: float
    counters: Floats
    requests_per_s: Floats
    mix_totals: Floats
    tail_totals: Floats


class DemandTracker:
    def __init__(self, layout: Layout) -> None:
        self._pool = layout.instance_pool
        self._pools = len(layout.pools)
        self._objective = Objective.of(layout)
        self._members = (self._pool[:, None] == np.arange(self._pools)).astype(float)
        self.state = DemandState(
            np.nan,
            np.full((_ROWS, len(self._pool)), np.nan),
            missing(len(self._pool)),
            np.zeros((_ROWS, self._pools)),
            np.zeros((_ROWS, self._pools)),
        )

    def update(self, time_s: float, serving: ServingReadings) -> Demand:
        state, ttft, tpot = self.state, serving.ttft, serving.tpot
        counters = np.array(
            (
                time_s - serving.age_s,
                serving.prompt_tokens,
                serving.output_tokens,
                *(ttft.count, ttft.over_lower, ttft.over_upper),
                *(tpot.count, tpot.over_lower, tpot.over_upper, tpot.sum_s),
            )
        )
        batch = serving.running + serving.waiting
        known = np.isfinite(counters.sum(axis=0) + batch)
        change = counters - state.counters
        # A counter that fell belongs to a restarted engine: start again from its new value.
        fresh = known & (change[_TIME] > 1e-3) & (change >= 0).all(axis=0)
        change = np.where(fresh, change, 0.0)

        span_s = change[_TIME]
        rate = change[_STARTED] / np.where(fresh, span_s, np.nan)
        smoothed = rate + (state.requests_per_s - rate) * np.exp(-span_s / _RATE_TAU_S)
        rate = np.where(fresh, np.where(np.isnan(smoothed), rate, smoothed), state.requests_per_s)

        step_s = 0.0 if np.isnan(state.time_s) else time_s - state.time_s
        by_pool = change @ self._members
        mix_totals = state.mix_totals * np.exp(-step_s / _MIX_TAU_S) + by_pool
        tail_totals = state.tail_totals * np.exp(-step_s / _TAIL_TAU_S) + by_pool
        self.state = DemandState(
            time_s, np.where(known, counters, state.counters), rate, mix_totals, tail_totals
        )

        requests = mix_totals[_STARTED] + _PRIOR_REQUESTS
        prompt = (mix_totals[_PROMPT] + _PRIOR_REQUESTS * _PRIOR_PROMPT_TOKENS) / requests
        output = (mix_totals[_OUTPUT] + _PRIOR_REQUESTS * _PRIOR_OUTPUT_TOKENS) / requests
        late_first = self._late(ttft, self._objective.ttft_s, change, tail_totals, _TTFT_LOW)
        late_rest = self._late(tpot, self._objective.tpot_s, change, tail_totals, _TPOT_LOW)
        # An engine that times each token, not each request, gives a share of tokens instead.
        per_request = (tail_totals[_STARTED] + 1) / (tail_totals[_TPOT_COUNT] + 1)
        return Demand(
            known=known,
            batch=np.where(known, batch, np.nan),
            mix=Mix(np.maximum(prompt, 1)[self._pool], np.maximum(output, 1)[self._pool]),
            served=Served(
                *change[[_TIME, _STARTED, _PROMPT, _OUTPUT, _TPOT_COUNT, _TPOT_SUM]],
            ),
            requests_per_s=group_mean(np.where(known, rate, np.nan), self._pool, self._pools),
            requests=by_pool[_STARTED],
            misses=late_first + late_rest * np.minimum(per_request, 1),
        )

    def _late(
        self, edges: LatencyCounters, objective_s: Floats, change: Floats, totals: Floats, row: int
    ) -> Floats:
        """Each pool's count over the objective, taking the tail between two edges as exponential.

        `row` holds the count over the lower edge, and the next row that over the upper.
        """
        width_s = edges.upper_s - edges.lower_s
        place = (objective_s - edges.lower_s) / np.where(width_s > 0, width_s, np.inf)
        thinning = np.minimum((totals[row + 1] + 0.5) / (totals[row] + 1), 0.999)[self._pool]
        late_share = (thinning ** np.fmax(place, 0) - thinning) / (1 - thinning)
        late = change[row + 1] + (change[row] - change[row + 1]) * late_share
        return group_sum(late, self._pool, self._pools)

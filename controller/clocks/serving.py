"""What the work needs: each GPU's clock now, what each instance could carry, and the load ahead."""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.base.arrays import Bools, Codes, Floats, fill, group_mean, group_sum, missing, spread
from coldaisle.config.layout import Layout
from coldaisle.controller.clocks.capacity import RISE_S, Capacity, Intake, Lineup, Prospect
from coldaisle.controller.clocks.pace import CLEAR_BACKLOG_S, Course, InHand, paced_clock
from coldaisle.controller.mpc.plan import STARTS_S, STEPS_S
from coldaisle.controller.mpc.serving_request import ServingDemand
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.commands import Why
from coldaisle.models.serving.batch_limit import BatchLimit, BatchLimitState
from coldaisle.models.serving.demand import Arrivals, ArrivalsState, Served, Tally, TallyState
from coldaisle.models.serving.forecast import Announced, ForecastState, LoadForecast
from coldaisle.models.serving.latency import Engine, Objective, Pacing, Reserve, Variants
from coldaisle.models.serving.search import largest_batch
from coldaisle.models.serving.trend import Trend, TrendState
from coldaisle.models.snapshot import Snapshot

# For a stopped replica to serve again. Reports run from 4 to 23 minutes.
_COLD_START_S = 600.0
# The share of the time to first token that a flood of prompts may take. Chosen on halls 0-3.
_FLOOD = 0.7


@dataclass(frozen=True)
class ServingState:
    arrivals: ArrivalsState
    tally: TallyState
    forecast: ForecastState
    drift: TrendState
    """Of the rate from one review to the next."""
    batch_limit: BatchLimitState
    served: Served
    """Since the last review."""
    clock: Floats
    """What each instance asks for. NaN where its load is unknown."""


class Serving:
    def __init__(self, layout: Layout, announced: Announced | None = None) -> None:
        self._layout, self._pool, self._pools = layout, layout.instance_pool, len(layout.pools)
        self._pool_size = np.bincount(self._pool, minlength=self._pools)
        self._arrivals, self._tally = Arrivals(layout), Tally(layout)
        self._forecast, self._drift = LoadForecast(self._pools, announced), Trend(self._pools)
        self._batch_limit, self._served = BatchLimit(layout), Served.nothing(layout)
        self.clock, self._objective = missing(len(self._pool)), Objective.of(layout)
        self.variants = Variants.of(layout)
        phases = [pool.phase == "prefill" for pool in layout.site.pools.values()]
        self._only_prefills = np.array(phases, bool)[self._pool]
        serving, self._enabled = layout.gpu_instance >= 0, layout.gpu_clock_enabled
        slowdown = np.array([server.group.max_slowdown for server in layout.servers], float)
        slowdown = np.where(serving, 0, slowdown[layout.gpu_server]) * self._enabled
        knee_clock = layout.per_gpu(lambda gpu: gpu.model.knee_clock)
        self.opaque_clock = np.maximum(1 / (1 + slowdown), knee_clock)
        """Work that shows no latency may be wholly compute-bound, and so slow as 1/clock."""
        self._opaque_why = np.select(
            [~self._enabled, serving, slowdown > 0],
            [Why.NO_LEVER, Why.LATENCY_UNKNOWN, Why.SLOWDOWN],
            Why.UNTOUCHED,
        ).astype(np.uint8)

    @property
    def state(self) -> ServingState:
        return ServingState(
            self._arrivals.state,
            self._tally.state,
            self._forecast.state,
            self._drift.state,
            self._batch_limit.state,
            self._served,
            self.clock,
        )

    @state.setter
    def state(self, state: ServingState) -> None:
        self._arrivals.state, self._tally.state = state.arrivals, state.tally
        self._forecast.state, self._drift.state = state.forecast, state.drift
        self._batch_limit.state, self._served = state.batch_limit, state.served
        self.clock = state.clock

    def observe(self, snapshot: Snapshot, beliefs: Beliefs) -> Served:
        """What was served since the last step."""
        grown, served = self._tally.update(snapshot, beliefs.engine)
        self._served += served
        self._batch_limit.update(grown, snapshot.serving)
        traffic = self._traffic(fill(snapshot.steering.weight, 1.0))
        self._arrivals.update(grown, snapshot.serving, _waiting(snapshot), traffic)
        return served

    def review(self, span_s: float, time_s: float) -> Served:
        """What was served since the last review, which the forecast learns from."""
        served, self._served = self._served, Served.nothing(self._layout)
        watched_s = self._total(served.span_s)
        rate = served.pool_requests / np.where(watched_s, watched_s, np.nan)
        self._drift.update(np.full(self._pools, span_s), rate, watched_s / span_s)
        self._forecast.update(time_s, self._drift.rate + 0 * rate)
        return served

    def clocks(
        self,
        snapshot: Snapshot,
        beliefs: Beliefs,
        distrusted: Bools,
        course: Course,
        weight: Floats,
    ) -> tuple[Floats, Codes]:
        """For each GPU, as a share of its top clock, and why, if the router has these weights."""
        if not self._layout.instances:
            return self.opaque_clock, self._opaque_why
        trend, traffic = self._arrivals.trend, self._traffic(weight)
        work = InHand(
            self._pool,
            weight,
            trend.rate[self._pool] * traffic,
            snapshot.serving.running,
            self._arrivals.state.prefilling,
            _waiting(snapshot),
            self._arrivals.state.token_s,
            self._only_prefills,
        )
        # A pool that has been idle since the start has yet to show what it may bring.
        unseen = np.exp(-trend.state.seen_s / _COLD_START_S) * (self._mean(work.running) < 0.3)
        course = replace(
            course, least_clock=np.maximum(course.least_clock, 0.8 * unseen[self._pool])
        )
        surge = trend.surge_from(trend.rate, self._mean(course.caution), trend.begun)
        reserve = self._reserve(course.caution, weight > 0, surge[self._pool] * traffic)
        engine, mix = self._engine(snapshot, beliefs), self._tally.state.mix
        clock, for_latency = paced_clock(
            work, engine, mix, beliefs, self._objective, reserve, course
        )
        self.clock = np.where(distrusted, np.nan, clock)

        why = np.where(for_latency, Why.LATENCY.value, Why.EFFICIENT.value)
        why = np.where(course.given_up > 0, Why.MISS_BUDGET.value, why)
        paced = spread(self.clock, self._layout.gpu_instance)
        unknown = np.isnan(paced) | ~self._enabled
        why = np.where(unknown, self._opaque_why, why[self._layout.gpu_instance]).astype(np.uint8)
        return np.where(unknown, self.opaque_clock, paced), why

    def prospect(
        self, snapshot: Snapshot, beliefs: Beliefs, caution: Floats, variants: int
    ) -> Prospect:
        """With the capacity of the first `variants` variant numbers."""
        engine, mix = self._usual_engine(beliefs), self._tally.state.mix
        grids = [Pacing.on_grid(self.variants.engine(engine, n), mix) for n in range(variants)]
        weight = fill(snapshot.steering.weight, 1.0)
        reserve = self._reserve(caution, weight, 0.0)
        capacity = tuple(Capacity.of(grid, self._objective, reserve) for grid in grids)
        # One waiting at each instance is a request between two iterations, not a backlog.
        backlog = self._total(np.fmax(_waiting(snapshot) - 1, 0))
        clear_s = CLEAR_BACKLOG_S + self._mean(grids[0].life_s(capacity[0].batch)[-1])
        load = self._arrivals.trend.rate * self._pool_size + backlog / clear_s
        seen = (snapshot.serving.running >= 0) & (weight > 0)
        return Prospect(
            capacity=capacity,
            in_flight=fill(snapshot.serving.running + _waiting(snapshot), 0.0),
            saturating_batch=grids[0].saturating_batch()[-1],
            full_batch=engine.most_batch
            + self._objective.ttft_s * capacity[0].requests_per_s[-1] / 2,
            cached=mix.cached,
            load=np.where(self._total(seen) > 0, load, np.nan),
            known=~np.isnan(self.clock),
        )

    def intake(self, snapshot: Snapshot, beliefs: Beliefs) -> Intake:
        mix, period_s = self._tally.state.mix, self._layout.site.control.period_s
        cold_s = beliefs.engine.prefill_s_per_token * mix.with_hits_lost(1).prompt_tokens
        flood = (
            _FLOOD * np.minimum(self._objective.ttft_s, period_s) * fill(self.clock, 1.0) / cold_s
        )
        # Requests that would be late where they are lose nothing by a larger one.
        full = ~(snapshot.steering.weight < 1)
        waiting = self._total(np.fmax(_waiting(snapshot), 0) * full) / np.maximum(
            self._total(full), 1
        )
        # A conversation that is sent elsewhere loses its cached prompt. That is worth it only where
        # a queue stands behind a full cache, and others have room.
        full_cache = self._batch_limit.state.kv_batch > 0
        room = self._total(~full_cache & (snapshot.steering.weight > 0))[self._pool] > 0
        limited = full_cache & (~mix.cached | room & (snapshot.serving.waiting > 0))
        places = np.where(limited, np.ceil(self._batch_limit.most() * 1.02), np.inf)
        return Intake(np.maximum(flood, waiting[self._pool] - flood), places)

    def demand(
        self,
        snapshot: Snapshot,
        beliefs: Beliefs,
        caution: Floats,
        lineup: Lineup,
        reserve_cost: Floats,
    ) -> ServingDemand:
        """For the planner. `caution` and `reserve_cost` are for each pool."""
        trend, size, weight = (
            self._arrivals.trend,
            self._pool_size,
            fill(snapshot.steering.weight, 1.0),
        )
        surge = trend.surge_from(self._drift.rate / trend.duty, caution, 1.0) * size
        surge /= np.maximum(self._total(weight), 1)
        reserve = self._reserve(caution[self._pool], weight, surge[self._pool])
        engine, mix = self._engine(snapshot, beliefs), self._tally.state.mix

        # To be ready is to manage while the conversations of one instance find no cache.
        top_clock = np.maximum(lineup.top_clock, engine.knee_clock)[None]
        top = Pacing.at(engine, mix.with_hits_lost(1 / reserve.peers), top_clock)
        most = top.requests_per_s(
            largest_batch(top, self._objective, replace(reserve, surge_per_s=0.0))
        )
        most = most[0] * lineup.relief
        ahead_s = STARTS_S + np.array([[0], [RISE_S], [_COLD_START_S]])
        rate, soon, later = (self._forecast.predict(times_s) * size for times_s in ahead_s)
        rise = caution * np.maximum(trend.surge, self._drift.surge) * size
        # Bursts come quicker than any waking, and the next may be far larger than the last.
        ready = np.maximum(np.maximum(rate, soon) + rise, 2 * (1 - trend.duty) * self._total(most))
        wander = caution * self._drift.surge * size * np.sqrt(_COLD_START_S / STEPS_S[0])
        return ServingDemand(
            engine=engine,
            mix=mix,
            objective=self._objective,
            reserve=reserve,
            power=beliefs.power,
            known=~np.isnan(self.clock),
            clock=np.where(self._enabled[self._layout.instance_first_gpu], self.clock, 1),
            batch=snapshot.serving.running,
            cache_batch=self._batch_limit.cache_batch(),
            serving=lineup.serving,
            movable=lineup.movable,
            top_requests_per_s=most,
            least_serving=lineup.least_serving,
            duty=trend.duty,
            reserve_cost=reserve_cost,
            requests_per_s=rate.T,
            ready_per_s=ready.T,
            started_per_s=np.maximum(ready, np.maximum(rate, later) + wander).T,
        )

    def _total(self, values: Floats | Bools) -> Floats:
        return group_sum(values, self._pool, self._pools)

    def _mean(self, values: Floats) -> Floats:
        return group_mean(values, self._pool, self._pools)

    def _traffic(self, weight: Floats) -> Floats:
        """Each instance's arrivals over its pool's mean."""
        return weight / (self._mean(weight)[self._pool] + 1e-9)

    def _reserve(self, caution: Floats, weight: Floats | Bools, surge: Floats | float) -> Reserve:
        peers = np.maximum(self._total(weight), 1)[self._pool]
        return Reserve(caution, surge, peers, self._layout.site.control.period_s)

    def _usual_engine(self, beliefs: Beliefs) -> Engine:
        return replace(beliefs.engine, most_batch=self._batch_limit.most())

    def _engine(self, snapshot: Snapshot, beliefs: Beliefs) -> Engine:
        engine = self._usual_engine(beliefs)
        if not (snapshot.steering.variant > 0).any():
            return engine
        return self.variants.engine(engine, fill(snapshot.steering.variant, 0.0).astype(np.int64))


def _waiting(snapshot: Snapshot) -> Floats:
    """In the engine, and in the router."""
    return snapshot.serving.waiting + fill(snapshot.steering.queued, 0.0)

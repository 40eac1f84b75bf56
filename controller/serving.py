"""The clock that each GPU's work needs, now and over the plan's horizon."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Codes, Floats, fill, group_min, spread
from coldaisle.config.layout import Layout
from coldaisle.controller.pace import Pace, PaceState
from coldaisle.controller.plan import STARTS_S
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.commands import Why
from coldaisle.models.demand import Arrivals, ArrivalsState, Served, Tally, TallyState
from coldaisle.models.forecast import ForecastState, LoadForecast
from coldaisle.models.latency import Pacing
from coldaisle.models.power import work_share
from coldaisle.models.snapshot import Snapshot


@dataclass(frozen=True)
class ServingState:
    arrivals: ArrivalsState
    tally: TallyState
    forecast: ForecastState
    pace: PaceState


class Serving:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._arrivals, self._tally = Arrivals(layout), Tally(layout)
        self._forecast, self._pace = LoadForecast(len(layout.pools)), Pace(layout)
        serving = layout.gpu_instance >= 0
        slowdown = np.array([server.group.max_slowdown for server in layout.servers], float)
        slowdown = np.where(serving, 0, slowdown[layout.gpu_server])
        self._knee_clock = layout.per_gpu(lambda gpu: gpu.model.knee_clock)
        # Opaque work may be wholly compute-bound, and so slow as 1/clock.
        self._opaque_clock = np.maximum(1 / (1 + slowdown), self._knee_clock)
        self._opaque_why = np.select(
            [serving, slowdown > 0], [Why.LATENCY_UNKNOWN, Why.SLOWDOWN], Why.UNTOUCHED
        ).astype(np.uint8)

    @property
    def state(self) -> ServingState:
        return ServingState(
            self._arrivals.state, self._tally.state, self._forecast.state, self._pace.state
        )

    @state.setter
    def state(self, state: ServingState) -> None:
        self._arrivals.state, self._tally.state = state.arrivals, state.tally
        self._forecast.state, self._pace.state = state.forecast, state.pace

    def clocks(
        self, snapshot: Snapshot, beliefs: Beliefs, distrusted: Bools
    ) -> tuple[Floats, Codes]:
        """For each GPU, as a share of its top clock, and why."""
        if not self._layout.instances:
            return self._opaque_clock, self._opaque_why
        time_s, serving = snapshot.time_s, snapshot.serving
        rate = self._arrivals.update(time_s, serving)
        batch = np.where(distrusted, np.nan, serving.running + serving.waiting)
        paced = self._pace.update(time_s, beliefs.engine, self._tally.state.mix, batch, rate)
        paced = spread(paced, self._layout.gpu_instance)
        why = np.where(paced > self._knee_clock + 1e-3, Why.LATENCY.value, Why.EFFICIENT.value)
        unknown = np.isnan(paced)
        why = np.where(unknown, self._opaque_why, why).astype(np.uint8)
        return np.where(unknown, self._opaque_clock, paced), why

    def review(self, span_s: float, snapshot: Snapshot, beliefs: Beliefs) -> Served:
        """The slow bookkeeping: request sizes, missed objectives and the forecast."""
        layout, time_s = self._layout, snapshot.time_s
        served = self._tally.update(time_s, snapshot.serving)
        watched_s = np.bincount(layout.instance_pool, served.span_s, len(layout.pools))
        self._forecast.update(time_s, served.pool_requests / np.where(watched_s, watched_s, np.nan))
        ceiling = np.fmin(snapshot.gpus.ceiling_mhz / layout.gpu_max_mhz, 1)
        in_force = group_min(ceiling, layout.gpu_instance, len(layout.instances))
        self._pace.adapt(span_s, served, beliefs.engine, in_force)
        return served

    def ahead(self, beliefs: Beliefs) -> tuple[Floats, Floats]:
        """For each step and GPU: the clock that it will need, and its draw over the present."""
        layout, engine, mix = self._layout, beliefs.engine, self._tally.state.mix
        clocks = np.full((len(STARTS_S), len(layout.instances) + 1), np.nan)
        works = clocks.copy()
        if layout.instances:
            tokens_per_s = self._forecast.predict(STARTS_S)[:, layout.instance_pool]
            tokens_per_s *= np.where(np.isnan(self._pace.state.clock), np.nan, mix.output_tokens)
            grid = Pacing.on_grid(engine, mix)
            clocks[:, :-1] = [self._pace.steady_clock(grid, row) for row in tokens_per_s]
            pacing = Pacing.at(engine, mix, clocks[:, :-1])
            batch = pacing.steady_batch(tokens_per_s)
            works[:, :-1] = work_share(beliefs.decode_power, batch, pacing.prefill_share(batch))
        needed = fill(clocks[:, layout.gpu_instance], self._opaque_clock)
        return needed, fill(works / works[0], 1.0)[:, layout.gpu_instance]

"""Learns each serving instance's latency and power, by clock and load."""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.config.arrays import Bools, Floats, fill, group_mean, group_min, spread
from coldaisle.config.layout import Layout
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.demand import Served
from coldaisle.models.latency import Engine, knee_nearness
from coldaisle.models.learning.parameters import Parameter, Parameters, ParameterState
from coldaisle.models.power import PowerCurve, work_share
from coldaisle.models.snapshot import Snapshot

_MIN_REQUESTS = 5
# The model's own error, and one request's scatter, as shares of the mean time per token.
_LATENCY_ERROR, _REQUEST_SCATTER = 0.015, 0.12
_POWER_ERROR = 0.02
# Doubt is judged a little under the present clock, since that is where the next move may go.
_LOOK_BELOW = 0.1
_WRONG_MISFIT, _RIGHT_MISFIT = 4.0, 2.0

# Rows of the window's sums.
_STEPS, _PERIOD, _NEARNESS, _CLOCK, _POWER, _BATCH, _BUSY = range(7)


@dataclass(frozen=True)
class ServingLearnerState:
    latency: ParameterState
    power: ParameterState
    window: Floats
    doubt: Floats
    wrong: Bools


class ServingLearner:
    """Each step adds to a window, and each review learns from that window's means.

    An untrusted reading is NaN, which spoils its instance's window: it trains nothing.
    """

    def __init__(self, layout: Layout, prior: Beliefs) -> None:
        self._layout, self._prior = layout, prior
        names = [instance.name for instance in layout.instances]
        first_gpu = np.array([instance.slots.start for instance in layout.instances], np.int64)
        engine, self._curve = prior.engine, prior.curve.take(first_gpu)

        def logged(name: str, value: Floats, sd: float) -> Parameter:
            return Parameter(f"log_{name}", np.log(np.maximum(value, 1e-6)), sd, 0.2, np.log(20))

        self.latency = Parameters(
            names,
            [
                logged("prefill_s_per_token", engine.prefill_s_per_token, 0.3),
                logged("decode_s", engine.decode_s, 0.3),
                logged("decode_s_per_request", engine.decode_s_per_request, 0.4),
                logged("slowdown_at_knee", engine.slowdown_at_knee, 0.5),
            ],
        )
        self.power = Parameters(
            names,
            [
                Parameter("full_power", np.ones(len(names)), 0.15, 0.05, 0.8),
                Parameter("knee_power", self._curve.knee_power, 0.1, 0.02, 0.4),
                Parameter("decode_power", prior.decode_power, 0.1, 0.05, 0.4),
            ],
        )
        self._window = np.zeros((7, len(names)))
        self._doubt, self.wrong = np.zeros(len(names)), np.zeros(len(names), bool)

    @property
    def state(self) -> ServingLearnerState:
        return ServingLearnerState(
            self.latency.state, self.power.state, self._window, self._doubt, self.wrong
        )

    @state.setter
    def state(self, state: ServingLearnerState) -> None:
        self.latency.state, self.power.state = state.latency, state.power
        self._window, self._doubt, self.wrong = state.window, state.doubt, state.wrong

    def watch(self, snapshot: Snapshot) -> None:
        layout, gpus, batch = self._layout, snapshot.gpus, snapshot.serving.running
        instance, count = layout.gpu_instance, len(batch)
        # An idle GPU parks its clock; work would run at its ceiling.
        idle = spread(batch, instance) == 0
        clock = np.where(idle, gpus.ceiling_mhz, gpus.clock_mhz)
        clock = np.minimum(fill(clock, layout.gpu_max_mhz) / layout.gpu_max_mhz, 1)
        power = group_mean(gpus.power_w / layout.gpu_max_w, instance, count)
        clock = np.maximum(group_min(clock, instance, count), self._curve.knee_clock) + 0 * power
        nearness = knee_nearness(clock, self._curve.knee_clock)
        sample = (np.ones(count), 1 / clock, nearness, clock, power, batch, batch > 0)
        self._window = self._window + np.array(sample)

    def review(self, span_s: float, served: Served, usable: Bools) -> None:
        """`usable` is false for an instance that is not running the model that it usually does."""
        window, self._window = self._window, np.zeros_like(self._window)
        mean = window / np.where(usable & (window[_STEPS] > 0), window[_STEPS], np.nan)
        watched_s = np.where(served.tpot_count >= _MIN_REQUESTS, served.span_s, np.nan)
        prompt_rate, output_rate = (
            served.prompt_tokens / watched_s,
            served.output_tokens / watched_s,
        )
        tpot_s = served.tpot_sum_s / np.maximum(served.tpot_count, 1) + 0 * watched_s
        batch = output_rate * tpot_s

        predicted_s, gradient = self._tpot_s(
            tpot_s, batch, prompt_rate, mean[_PERIOD], mean[_NEARNESS]
        )
        scatter = _REQUEST_SCATTER / np.sqrt(np.maximum(served.requests, 1))
        error = np.log(np.maximum(tpot_s, 1e-6) / predicted_s)
        self.latency.observe(span_s, error, gradient, np.hypot(_LATENCY_ERROR, scatter))
        misfit = self.latency.state.misfit
        self.wrong = misfit > np.where(self.wrong, _RIGHT_MISFIT, _WRONG_MISFIT)

        knee = self._curve.knee_clock
        lower = np.maximum(mean[_CLOCK] - _LOOK_BELOW, knee)
        _, gradient = self._tpot_s(
            tpot_s, batch, prompt_rate, 1 / lower, knee_nearness(lower, knee)
        )
        self._doubt = fill(self.latency.sd_along(gradient) * np.maximum(misfit, 1), self._doubt)

        prefill = np.exp(self.latency.state.mean[:, 0]) * prompt_rate * mean[_PERIOD]
        self._learn_power(span_s, mean, np.minimum(prefill, 1))

    def apply(self, beliefs: Beliefs) -> Beliefs:
        """Latency is taken one deviation on the slow side, so an untried clock is approached."""
        prefill, decode, per_request, slowdown = np.exp(self.latency.state.mean.T)
        _, knee_power, decode_power = np.clip(self.power.state.mean.T, 0.1, 0.95)
        slow, curve = np.exp(self._doubt), self._prior.curve
        knee_power = fill(spread(knee_power, self._layout.gpu_instance), curve.knee_power)
        return replace(
            beliefs,
            engine=Engine(
                prefill * slow, decode * slow, per_request * slow, slowdown, self._curve.knee_clock
            ),
            curve=replace(curve, knee_power=knee_power),
            decode_power=decode_power,
        )

    def _tpot_s(
        self, tpot_s: Floats, batch: Floats, prompt_rate: Floats, period: Floats, nearness: Floats
    ) -> tuple[Floats, Floats]:
        """One token's time, from what was done in it, and the gradient of its logarithm.

        TPOT = (a + b B)(1 + k nearness) + p × prompt tokens that arrived meanwhile / f
        """
        prefill, decode, per_request, slowdown = np.exp(self.latency.state.mean.T)
        stretch = 1 + slowdown * nearness
        parts = np.array(
            (
                prefill * prompt_rate * tpot_s * period,
                decode * stretch,
                per_request * batch * stretch,
                (decode + per_request * batch) * (stretch - 1),
            )
        )
        predicted_s = parts[:3].sum(axis=0)
        return predicted_s, (parts / predicted_s).T

    def _learn_power(self, span_s: float, mean: Floats, prefill_share: Floats) -> None:
        full, knee_power, decode_power = self.power.state.mean.T
        nothing = np.zeros_like(full)
        rise = PowerCurve(self._curve.knee_clock, nothing, self._curve.boost_share).share(
            mean[_CLOCK]
        )
        gap = 1 - work_share(nothing, mean[_BATCH], prefill_share)
        by_clock, by_work = knee_power + (1 - knee_power) * rise, 1 - (1 - decode_power) * gap
        gradient = (by_clock * by_work, full * (1 - rise) * by_work, full * by_clock * gap)
        error = np.where(mean[_BUSY] == 1, mean[_POWER] - full * by_clock * by_work, np.nan)
        self.power.observe(span_s, error, np.array(gradient).T, nothing + _POWER_ERROR)

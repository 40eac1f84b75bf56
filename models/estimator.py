"""Each GPU's hidden thermal state, its own cooling path and its time to throttle."""

from dataclasses import astuple, dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np

from coldaisle.config.arrays import Bools, Floats, Texts, missing
from coldaisle.config.layout import Layout
from coldaisle.models import thermal
from coldaisle.models.commands import Event
from coldaisle.models.course import Course
from coldaisle.models.degradation import DegradationWatch, Wear
from coldaisle.models.heat_filter import (
    AIR,
    LOG_TAU,
    PARAMETERS,
    SINK,
    SINK_B,
    SINK_R,
    Belief,
    HeatFilter,
)
from coldaisle.models.learned import LearnedPaths
from coldaisle.models.limits import Gaps, Limits
from coldaisle.models.line_fit import Lines
from coldaisle.models.recent import InletTrend, RecentPower
from coldaisle.models.snapshot import GpuReadings
from coldaisle.models.throttle import ThermalEstimate
from coldaisle.models.throttle_watch import ThrottleWatch, Warnings

_SAME_INSTANT_S = 0.05
_SAME_VALUE_S = 0.5
"""A reading's age is not exact, so the same power again within this time is the same reading."""
_POOR_BIAS, _POOR_NOISE_K2 = 2.0, 9.0
_Arrays = TypeVar("_Arrays")


@dataclass(frozen=True)
class Tracks:
    """All that is forgotten when the GPU in a slot changes. The GPU is each array's last axis."""

    belief: Belief
    whole_s: Floats
    """When the last reading with both a temperature and a power was taken."""
    recent: RecentPower
    gaps: Gaps
    wear: Wear


@dataclass(frozen=True)
class EstimatorState:
    uuid: Texts
    tracks: Tracks
    inlet: InletTrend
    warnings: Warnings
    seeds: LearnedPaths
    """Waiting for their GPUs to appear."""


class Estimator:
    def __init__(self, layout: Layout) -> None:
        self._max_w = layout.gpu_max_w
        self._filter = HeatFilter(layout)
        self._limits = Limits(layout)
        self._watch = DegradationWatch(layout)
        self._throttle_watch = ThrottleWatch(layout)
        nobody, unknown = np.full(layout.gpu_count, "", "U48"), missing(layout.gpu_count)
        line = np.array(astuple(self._watch.prior))
        self._prior = LearnedPaths(nobody, self._filter.prior, self._filter.prior_covariance, line)
        self._blank = self._tracks(unknown, unknown, unknown, self._prior)
        no_seeds = self._prior.take(nobody != "")
        inlet, quiet = InletTrend.blank(len(nobody)), Warnings(None, np.zeros(len(nobody)))
        self.state = EstimatorState(nobody, self._blank, inlet, quiet, no_seeds)

    def update(self, time_s: float, gpus: GpuReadings, inlet_c: Floats) -> ThermalEstimate:
        """`gpus` is screened. `inlet_c` is each GPU's zone's hottest inlet, or NaN."""
        read_s = time_s - gpus.age_s
        inlet, air_k = self.state.inlet.after(time_s, inlet_c)
        new = self._admit(read_s, gpus, inlet_c)
        old = self.state.tracks

        dt = read_s - old.belief.time_s
        fresh = dt > np.where(gpus.power_w == old.belief.power_w, _SAME_VALUE_S, _SAME_INSTANT_S)
        has_temp, has_power = ~np.isnan(gpus.temp_c), ~np.isnan(gpus.power_w)
        fresh = (fresh | new) & (has_temp | has_power)
        whole = fresh & has_temp & has_power
        dt = np.where(fresh, dt, 0.0)

        belief = self._filter.step(old.belief, fresh, dt, gpus.temp_c, gpus.power_w, air_k)
        power_w = belief.power_w
        wear = self._watch.follow(old.wear, dt, power_w, whole)
        events: tuple[Event, ...] = ()
        if self._watch.due(wear, belief.error_k):
            wear, events = self._watch.judge(wear, gpus.temp_c, power_w, whole, self.state.uuid)
        tracks = Tracks(
            belief,
            np.where(whole, read_s, old.whole_s),
            old.recent.after(dt * has_power, power_w, self._max_w),
            self._limits.step(old.gaps, fresh, dt, gpus, power_w),
            wear,
        )
        state = self.state
        self.state = EstimatorState(state.uuid, tracks, inlet, state.warnings, state.seeds)
        estimate = self._estimate(time_s, gpus, events)
        warnings, news = self._throttle_watch.step(state.warnings, time_s, estimate)
        if warnings is state.warnings:
            return estimate
        self.state = EstimatorState(state.uuid, tracks, inlet, warnings, state.seeds)
        return replace(estimate, warning=warnings.standing, events=events + news)

    def learned(self) -> LearnedPaths:
        """What is worth keeping across a restart: of every GPU read so far, and unused seeds."""
        state, belief = self.state, self.state.tracks.belief
        paths = LearnedPaths(
            state.uuid,
            belief.mean[PARAMETERS],
            belief.covariance[PARAMETERS[:, None], PARAMETERS],
            np.array(astuple(state.tracks.wear.line)),
        )
        return paths.take((state.uuid != "") & ~np.isnan(belief.time_s)).joined(state.seeds)

    def seed(self, paths: LearnedPaths) -> None:
        """Start each of these GPUs from what is known of it, when it is first read."""
        self.state = replace(self.state, seeds=paths.joined(self.state.seeds))

    def _admit(self, read_s: Floats, gpus: GpuReadings, inlet_c: Floats) -> Bools:
        """Forget GPUs that were swapped out, and start those read for the first time."""
        state = self.state
        if gpus.uuid is not state.uuid and (changed := gpus.uuid != state.uuid).any():
            swapped = changed & (gpus.uuid != "")
            if swapped.any():
                uuid = np.where(swapped, gpus.uuid, state.uuid)
                state = replace(state, uuid=uuid, tracks=_where(swapped, self._blank, state.tracks))
        elif gpus.uuid is not state.uuid:
            # Drivers reuse the array while nothing changes, which then saves comparing it.
            state = replace(state, uuid=gpus.uuid)
        new: Bools = np.isnan(state.tracks.belief.time_s) & np.isfinite(gpus.temp_c + read_s)
        if new.any():
            paths, seeds = self._prior, state.seeds
            if len(seeds.uuid):
                found, seeded = seeds.lookup(state.uuid)
                # It may have been serviced, or moved, since.
                loose = replace(seeded, covariance=seeded.covariance + paths.covariance / 25)
                paths = _where(found, loose, paths)
                seeds = seeds.take(~np.isin(seeds.uuid, state.uuid[new]))
            power_w = np.where(np.isnan(gpus.power_w), self._max_w / 2, gpus.power_w)
            first = self._tracks(np.where(new, read_s, np.nan), power_w, inlet_c, paths)
            state = replace(state, tracks=_where(new, first, state.tracks), seeds=seeds)
        self.state = state
        return new

    def _tracks(self, time_s: Floats, power_w: Floats, inlet_c: Floats, of: LearnedPaths) -> Tracks:
        return Tracks(
            self._filter.start(time_s, power_w, inlet_c, of.parameters, of.covariance),
            time_s,
            RecentPower.start(power_w, self._max_w),
            self._limits.prior,
            self._watch.start(power_w, Lines(*of.healthy_line)),
        )

    def _course(self, time_s: float) -> Course:
        tracks, max_w = self.state.tracks, self._max_w
        belief, base_w = tracks.belief, tracks.recent.mean_w
        x, soak_w, last_w = belief.mean, belief.soak_w, belief.power_w
        taus_s = np.exp(x[LOG_TAU]), self._filter.soak_tau_s
        age_s = np.maximum(time_s - belief.time_s, 0)
        if (age_s > 0).any():
            # Since its last reading, a GPU has most likely drawn its recent mean.
            x = x.copy()
            target_c = x[AIR] + thermal.rise_k(base_w, max_w, x[SINK_R], x[SINK_B])
            x[SINK] = thermal.lagged(x[SINK], target_c, age_s, taus_s[0])
            soak_w = thermal.lagged(soak_w, base_w, age_s, taus_s[1])
            last_w = thermal.lagged(last_w, base_w, age_s, 10.0)
        powers_w = soak_w, last_w, base_w, max_w
        return Course.of(x, belief.covariance, taus_s, powers_w, self.state.inlet.k_per_s)

    def _estimate(
        self, time_s: float, gpus: GpuReadings, events: tuple[Event, ...]
    ) -> ThermalEstimate:
        course, tracks = self._course(time_s), self.state.tracks
        belief, base_w, fast = tracks.belief, course.base_w, course.fast_k_per_w
        limit = self._limits.of(tracks.gaps)
        limit_c = limit.at_c(base_w)
        doubt_k2 = belief.bias**2 * belief.noise_k2
        if (blind_s := np.maximum(time_s - tracks.whole_s, 0.0)).any():
            doubt_k2 += ((fast + course.slow_k_per_w) * self._filter.unseen_w(blind_s)) ** 2
        return ThermalEstimate(
            throttling=gpus.throttling > 0,
            warning=self.state.warnings.standing,
            model_poor=(np.abs(belief.bias) > _POOR_BIAS) | (belief.noise_k2 > _POOR_NOISE_K2),
            degrading=tracks.wear.named_at_w > 0,
            events=events,
            course=course,
            limit=limit,
            base_headroom_k=limit_c - course.sink_c - fast * base_w,
            limit_k_per_w=np.maximum(limit.k_per_w(base_w, limit_c), -0.5 * fast),
            doubt_k2=doubt_k2,
            noise_k2=belief.noise_k2,
            burst_w=tracks.recent.burst_w,
            ceiling_w=np.fmin(gpus.enforced_cap_w, self._max_w),
        )


def _where(chosen: Bools, new: _Arrays, old: _Arrays) -> _Arrays:
    """`np.where` through nested dataclasses of arrays."""
    result: Any
    if is_dataclass(new):
        names = [field.name for field in fields(new)]
        result = type(old)(*(_where(chosen, getattr(new, n), getattr(old, n)) for n in names))
    else:
        result = np.where(chosen, np.asarray(new), np.asarray(old))
    merged: _Arrays = result
    return merged

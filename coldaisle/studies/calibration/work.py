"""Latency and power by clock, by the equations of `models.latency` and `models.power`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from coldaisle.base.arrays import Floats, group_mean, group_min
from coldaisle.config.layout import Layout
from coldaisle.config.priors import GpuModel, PoolModel
from coldaisle.models.gpu.power import PowerCurve
from coldaisle.models.serving.demand import Tally
from coldaisle.models.serving.latency import Engine, Mix, Pacing
from coldaisle.models.serving.power import BATCH_POWER, ServingPower
from coldaisle.models.snapshot import Snapshot
from coldaisle.studies.calibration.fit import (
    Fit,
    FitProblem,
    Gap,
    Rows,
    Unknown,
    percent_off,
    solve,
    swing,
)
from coldaisle.studies.calibration.heat import gpu_types_of

_WINDOW_S = 60.0
_LEAST_REQUESTS = 5
_MOST_SAMPLES = 100_000
_BUSY = 0.9
_LEAST_CLOCK_SWING = 0.15
_NEAR_KNEE = 0.15
_CLOCK_REMEDY = (
    "one steady load at several clocks or power caps, or `coldaisle run --active --step-test`"
)


def engine_of(figures: Mapping[str, Any], knee_clock: float) -> Engine:
    """From the keys of a pool's `model` table."""
    values: list[Any] = [
        *(
            figures[key] / 1e3
            for key in ("prefill_ms_per_token", "decode_ms", "decode_ms_per_request")
        ),
        *(figures["decode_slowdown_at_knee"], knee_clock),
    ]
    return Engine(*values)


def latency_unknowns(model: PoolModel, remedy: str, knee_obstacle: str) -> list[Unknown]:
    return [
        Unknown("prefill_ms_per_token", model.prefill_ms_per_token, 0.6, remedy),
        Unknown("decode_ms", model.decode_ms, 0.6, remedy),
        Unknown("decode_ms_per_request", max(model.decode_ms_per_request, 0.01), 0.6, remedy),
        Unknown(
            "decode_slowdown_at_knee",
            max(model.decode_slowdown_at_knee, 0.01),
            0.5,
            "a journal of active control at light load, when clocks fall to the knee",
            knee_obstacle,
        ),
    ]


def _curve_unknowns(model: GpuModel, clock: Floats) -> list[Unknown]:
    obstacle = ""
    if np.isnan(clock).all():
        obstacle = "the logs show no SM clock of a busy GPU"
    elif swing(clock) < _LEAST_CLOCK_SWING:
        obstacle = f"under load, the clock never moved by {_LEAST_CLOCK_SWING:.0%} of its top"
    top = obstacle or ("" if (clock > 0.95).any() else "the clock never came near its top")
    return [
        Unknown("knee_power", model.knee_power, 0.1, _CLOCK_REMEDY, obstacle, False, (0.1, 1)),
        Unknown("boost_share", model.boost_share, 0.2, _CLOCK_REMEDY, top, False, (0, 1)),
        Unknown("full_power", 1.0, 0.3),
    ]


def _curve(model: GpuModel, at: Mapping[str, float]) -> PowerCurve:
    return PowerCurve(model.knee_clock, at["knee_power"], at["boost_share"])


class BusyPower:
    """GPUs with no serving counters. Their work is taken to be alike whenever they are busy."""

    def __init__(self, layout: Layout, steps: int) -> None:
        self._layout, self._seen = layout, 0
        self._stride = steps * layout.gpu_count // _MOST_SAMPLES + 1
        self.rows = Rows(2, layout.gpu_count)

    def add(self, snapshot: Snapshot) -> None:
        layout, gpus = self._layout, snapshot.gpus
        if self._seen % self._stride == 0:
            busy = (gpus.power_w > 1.5 * layout.gpu_idle_w) & ~(gpus.utilization < _BUSY)
            clock = np.minimum(gpus.clock_mhz / layout.gpu_max_mhz, 1)
            self.rows.add((np.where(busy, clock, np.nan), gpus.power_w))
        self._seen += 1

    def fits(self, skipped: set[str]) -> Iterator[Fit]:
        table = self.rows.table()
        for name, members in gpu_types_of(self._layout).items():
            if name not in skipped:
                clock, power_w = table[:, :, members]
                yield self._fit(name, clock, power_w)

    def _fit(self, name: str, clock: Floats, power_w: Floats) -> Fit:
        gpu = self._layout.site.gpu_types[name]

        def residuals(at: Mapping[str, float]) -> Floats:
            return power_w - at["full_power"] * gpu.max_power_w * _curve(gpu.model, at).share(clock)

        unknowns = _curve_unknowns(gpu.model, clock)
        of = "a busy GPU's power"
        return solve(FitProblem("power by clock", "gpu_types", name, unknowns, residuals, of, "W"))


@dataclass(frozen=True)
class _Windows:
    """A minute's means: windows × instances. NaN unless it decoded its usual model throughout."""

    clock: Floats
    period: Floats
    """Of 1 / clock, which prefill follows: a clock that swings is slower than its mean."""
    power_w: Floats
    batch: Floats
    prompt_per_s: Floats
    output_per_s: Floats

    def pacing(self, figures: Mapping[str, Any], knee_clock: float) -> Pacing:
        mix = Mix(self.prompt_per_s, self.output_per_s)
        clock = np.maximum(1 / self.period, knee_clock)
        return Pacing.at(engine_of(figures, knee_clock), mix, clock)


class ServingFit:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._tally = layout, Tally(layout)
        self.rows = Rows(len(fields(_Windows)), len(layout.instances))
        self._sums, self._opened_s = np.zeros((5, len(layout.instances))), -np.inf

    def add(self, snapshot: Snapshot) -> None:
        layout, gpus, running = self._layout, snapshot.gpus, snapshot.serving.running
        instance, count = layout.gpu_instance, len(running)
        clock = group_min(np.minimum(gpus.clock_mhz / layout.gpu_max_mhz, 1), instance, count)
        usual = np.where((running > 0) & ~(snapshot.steering.variant > 0), 1.0, np.nan)
        power_w = group_mean(gpus.power_w, instance, count)
        self._sums += (usual, clock, 1 / np.maximum(clock, 0.01), power_w, running)
        open_s = snapshot.time_s - self._opened_s
        if open_s >= _WINDOW_S:
            _, served = self._tally.update(snapshot)
            whole = (served.requests >= _LEAST_REQUESTS) & (served.span_s < 3 * _WINDOW_S)
            whole &= served.output_tokens > 0
            span_s = np.where(whole, served.span_s, np.nan) + 0 * self._sums[0]
            means = self._sums[1:] / self._sums[0] + 0 * span_s
            self.rows.add((*means, served.computed_tokens / span_s, served.output_tokens / span_s))
            self._sums, self._opened_s = np.zeros_like(self._sums), snapshot.time_s

    def fits(self) -> Iterator[Fit]:
        layout, table = self._layout, self.rows.table()
        types = np.array([layout.servers[i.server].group.gpu_type for i in layout.instances])
        for p, (name, pool) in enumerate(layout.site.pools.items()):
            members = layout.instance_pool == p
            if not members.any():
                continue
            gpu_type = str(types[members][0])
            windows = _Windows(*table[:, :, members & (types == gpu_type)])
            latency = self._latency(name, gpu_type, windows)
            yield latency
            if pool.phase != "prefill":
                found = {k: e.value for k, e in latency.figures.items() if latency.kept}
                yield from self._power(name, gpu_type, windows, dict(pool.model) | found)

    def _latency(self, name: str, gpu_type: str, windows: _Windows) -> Fit:
        site = self._layout.site
        pool, knee_clock = site.pools[name], site.gpu_types[gpu_type].model.knee_clock
        # By Little's law, each request in the batch gets a token this often.
        tpot_s = windows.batch / windows.output_per_s

        def residuals(at: Mapping[str, float]) -> Floats:
            return percent_off(tpot_s, windows.pacing(at, knee_clock).tpot_s(windows.batch))

        slow = (windows.clock < knee_clock + _NEAR_KNEE).any()
        unknowns = latency_unknowns(
            pool.model,
            "a journal of hours under light and heavy load, or a benchmark table",
            "" if slow else "the clock never came near the knee",
        )
        problem = FitProblem("latency", "pools", name, unknowns, residuals, "time per token", "%")
        if pool.phase != "both":
            return problem.refused("this pool does only half of each request")
        return solve(problem)

    def _power(
        self, name: str, gpu_type: str, windows: _Windows, timing: Mapping[str, Any]
    ) -> Iterator[Fit]:
        site = self._layout.site
        gpu, decode_power = site.gpu_types[gpu_type], site.pools[name].model.decode_power
        if site.pools[name].phase == "decode":
            windows = replace(windows, prompt_per_s=0 * windows.prompt_per_s)
        pacing = windows.pacing(timing, gpu.model.knee_clock)
        pacing = replace(pacing, clock=np.maximum(windows.clock, gpu.model.knee_clock))

        def residuals(at: Mapping[str, Any]) -> Floats:
            curve = gpu.model.knee_clock, at["knee_power"], at["boost_share"]
            draws = at["full_power"], at["decode_power"], at["batch_power"], at["knee_power"]
            share = ServingPower(*curve, *draws, 0, 0).busy(pacing, windows.batch)
            error_w: Floats = windows.power_w - gpu.max_power_w * share
            return error_w

        remedy = "a journal of hours under light and heavy load"
        unknowns = _curve_unknowns(gpu.model, windows.clock)
        unknowns.append(Unknown("decode_power", decode_power, 0.1, remedy, "", False, (0.1, 1)))
        unknowns.append(Unknown("batch_power", BATCH_POWER, 0.15))
        of = "a serving GPU's power"
        fit = solve(
            FitProblem("power by clock", "gpu_types", gpu_type, unknowns, residuals, of, "W")
        )
        # One fit, whose figures belong to two tables.
        yield _only(fit, {"knee_power", "boost_share"})
        yield replace(
            _only(fit, {"decode_power"}), part="power by load", table="pools", subject=name
        )


def _only(fit: Fit, keys: set[str]) -> Fit:
    figures = {key: estimate for key, estimate in fit.figures.items() if key in keys}
    gaps: dict[str, Gap] = {key: gap for key, gap in fit.unidentified.items() if key in keys}
    return replace(
        fit, figures=figures, unidentified=gaps, held_out=fit.held_out if figures else None
    )

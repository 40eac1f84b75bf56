"""The `bad-sensors` scenario: healthy readings made late, noisy, missing, frozen and spiked."""

import dataclasses
from collections import deque
from typing import Any, TypeVar

import numpy as np

from coldaisle.base.arrays import Bools, Floats
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import THERMOMETERS
from coldaisle.drivers.sim.sensors import METERS, in_roles
from coldaisle.models.snapshot import GpuReadings, SensorReadings, Snapshot

_LAG_S = 40.0
_HOUR_S = 3600.0
_GPU_NOISE_K, _AIR_NOISE_K, _POWER_NOISE = 1.0, 0.3, 0.03
_SPIKE_EVERY_S = 2 * _HOUR_S
_SPIKES_K = (-30.0, -10.0, 10.0, 30.0, 300.0)
_SPIKE_FACTORS = (0.0, 0.5, 2.0, 10.0)
_GPU_MEASUREMENTS = (
    "temp_c",
    "memory_c",
    "margin_k",
    "power_w",
    "clock_mhz",
    "utilization",
    "throttling",
)
_Readings = TypeVar("_Readings")


class _Spells:
    """Stretches of time that strike each channel at random."""

    def __init__(
        self, rng: np.random.Generator, count: int, every_s: float, lasting_s: tuple[float, float]
    ) -> None:
        self._rng, self._every_s, self._lasting_s = rng, every_s, lasting_s
        self._start_s = rng.exponential(every_s, count)
        self._end_s = self._start_s + rng.uniform(*lasting_s, count)

    def at(self, time_s: float) -> Bools:
        over = self._end_s <= time_s
        if count := int(over.sum()):
            self._start_s[over] = time_s + self._rng.exponential(self._every_s, count)
            self._end_s[over] = self._start_s[over] + self._rng.uniform(*self._lasting_s, count)
        return self._start_s <= time_s


class SensorFaults:
    def __init__(self, layout: Layout, seed: int) -> None:
        self._rng = rng = np.random.default_rng([seed, 5])
        self._thermometer, self._meter = in_roles(layout, THERMOMETERS), in_roles(layout, METERS)
        gpus, points = layout.gpu_count, len(layout.sensors)
        self._gpu_lost = _Spells(rng, gpus, 3 * _HOUR_S, (10, 120))
        self._gpu_frozen = _Spells(rng, gpus, 12 * _HOUR_S, (60, 600))
        self._point_lost = _Spells(rng, points, 3 * _HOUR_S, (10, 120))
        self._point_frozen = _Spells(rng, points, 12 * _HOUR_S, (300, 3600))
        self._page_lost = _Spells(rng, len(layout.instances), _HOUR_S, (10, 60))
        self._history: deque[Snapshot] = deque()
        self._shown: Snapshot | None = None

    def corrupt(self, healthy: Snapshot) -> Snapshot:
        now_s = healthy.time_s
        self._history.append(healthy)
        while len(self._history) > 1 and self._history[1].time_s <= now_s - _LAG_S:
            self._history.popleft()
        late, before = self._history[0], self._shown or healthy
        age_s, step_s = now_s - late.time_s, now_s - before.time_s

        gpus = self._noisy_gpus(late.gpus, age_s, step_s)
        gpus = _repeat(gpus, before.gpus, self._gpu_frozen.at(now_s), None)
        gpus = _repeat(gpus, before.gpus, self._gpu_lost.at(now_s), step_s)
        measured = {name: getattr(gpus, name) for name in ("age_s", *_GPU_MEASUREMENTS)}
        points = self._noisy_points(late.sensors, age_s, step_s)
        points = _repeat(points, before.sensors, self._point_frozen.at(now_s), None)
        self._shown = dataclasses.replace(
            healthy,
            gpus=dataclasses.replace(healthy.gpus, **measured),
            sensors=_repeat(points, before.sensors, self._point_lost.at(now_s), step_s),
            serving=_repeat(healthy.serving, before.serving, self._page_lost.at(now_s), step_s),
        )
        return self._shown

    def _noisy_gpus(self, gpus: GpuReadings, age_s: float, step_s: float) -> GpuReadings:
        count = len(gpus.age_s)
        noise = self._rng.standard_normal((3, count))
        core_k = np.rint(_GPU_NOISE_K * noise[0]) + self._spikes(count, step_s, _SPIKES_K, 0)
        gain = (1 + _POWER_NOISE * noise[2]) * self._spikes(count, step_s, _SPIKE_FACTORS, 1)
        return dataclasses.replace(
            gpus,
            age_s=gpus.age_s + age_s,
            temp_c=gpus.temp_c + core_k,
            margin_k=gpus.margin_k - core_k,
            memory_c=gpus.memory_c + np.rint(_GPU_NOISE_K * noise[1]),
            power_w=gpus.power_w * gain,
        )

    def _noisy_points(self, points: SensorReadings, age_s: float, step_s: float) -> SensorReadings:
        count = len(points.value)
        noise = self._rng.standard_normal(count)
        offset_k = np.round(_AIR_NOISE_K * noise, 1) + self._spikes(count, step_s, _SPIKES_K, 0)
        gain = (1 + _POWER_NOISE * noise) * self._spikes(count, step_s, _SPIKE_FACTORS, 1)
        value = points.value * np.where(self._meter, gain, 1) + self._thermometer * offset_k
        return SensorReadings(value, points.age_s + age_s, points.quality)

    def _spikes(self, count: int, step_s: float, sizes: tuple[float, ...], usual: float) -> Floats:
        values = np.full(count, float(usual))
        struck = np.flatnonzero(self._rng.random(count) < step_s / _SPIKE_EVERY_S)
        if len(struck):
            values[struck] = self._rng.choice(sizes, len(struck))
        return values


def _repeat(new: _Readings, old: _Readings, where: Bools, aged_s: float | None) -> _Readings:
    """Show the old readings again: `aged_s` older, or, if None, passed off as fresh."""
    if not where.any():
        return new
    values: dict[str, Any] = {}
    for name, value in vars(new).items():
        before = getattr(old, name)
        if name == "age_s":
            values[name] = value if aged_s is None else np.where(where, before + aged_s, value)
        elif isinstance(value, np.ndarray):
            values[name] = value if value is before else np.where(where, before, value)
        else:
            values[name] = _repeat(value, before, where, aged_s)
    return type(new)(**values)

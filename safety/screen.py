"""Screening: marks readings that are stale, frozen or implausible, and blanks them to NaN.

A GPU's caps, holder and sequence are kept whatever its quality: the budget ledger judges them
by their age.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from coldaisle.config.arrays import Bools, Codes, Floats, Texts, missing
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.snapshot import (
    ActuatorReadings,
    GpuReadings,
    LatencyCounters,
    Quality,
    SensorReadings,
    ServingReadings,
    Snapshot,
    SteeringReadings,
)
from coldaisle.safety.plausibility import History, Rules, judge

_Points = TypeVar("_Points", SensorReadings, ActuatorReadings)

_INF = math.inf
_GPU_FIELDS = "temp_c", "power_w", "memory_c", "margin_k", "clock_mhz", "utilization", "throttling"
_TEMP, _POWER, _MEMORY = range(3)
_GPU_JUMP_K, _GPU_RATE_K_PER_S = 25.0, 2.0
"""An H100's core moves up to 20 K in the second after a power step, then under 2 K/s."""
_POWER_SWING = 0.25
"""A change of this share of top power moves every GPU by several whole degrees."""

_AIR_RATE_K_PER_S = 0.05
_AIR = 1.0, 80.0, 5.0
_POWER_W = 0.0, 2e9, _INF
_METER_JUMP = 0.25
"""Of its budget, on top of all that its GPUs can draw: they do start and stop together."""
_METER_FLOOR = 0.01
"""Of its GPUs' top power. Idle ones draw a tenth, so less is a dead meter, or kW taken for W."""
_FLAG = -1e10, 1e10, _INF
# Lowest, highest and largest jump. Air at exactly 0 °C is how a dead point usually reads.
_PLAUSIBLE = {
    Role.INLET: _AIR,
    Role.SUPPLY: _AIR,
    Role.RETURN: _AIR,
    Role.DEW_POINT: (-40.0, 40.0, 5.0),
    Role.OUTSIDE: (-60.0, 60.0, 10.0),
    Role.FLOW: (-100.0, 1e6, _INF),  # A meter in a still pipe can read under 0.
    Role.UNIT_POWER: _POWER_W,
    Role.COOLING_POWER: _POWER_W,
    Role.BUDGET_POWER: _POWER_W,
    Role.BUDGET_LIMIT: (1.0, 2e9, _INF),
    Role.COOLING_LIMIT: (0.0, 2e9, _INF),
}
_NEVER_STILL = Role.INLET, Role.SUPPLY, Role.RETURN, Role.BUDGET_POWER
_STEERING_MOST = 1e9
# Only the first may be infinite.
_STEERING_FIELDS = (
    "concurrency",
    "weight",
    "kept",
    "sessions",
    "queued",
    "queue_s",
    "variant",
    "switching",
)
_SETTING_RANGE = {"setpoint": (1.0, 70.0), "fan": (0.0, 110.0)}


@dataclass(frozen=True)
class GpuMemory:
    history: History
    uuid: Texts
    moved_s: Floats
    """When temperature or power last changed."""
    anchor_w: Floats
    """The power when the temperature last changed."""
    unanswered_s: Floats
    """When the power first swung away from that, else NaN."""


@dataclass(frozen=True)
class SensorMemory:
    history: History
    moved_s: Floats
    restless: Bools
    """Has shown a resolution so fine that it cannot truly stand still."""


@dataclass(frozen=True)
class ScreenState:
    gpus: GpuMemory
    sensors: SensorMemory


class Screen:
    def __init__(self, layout: Layout) -> None:
        self._limits = layout.site.screening
        self._swing_w = _POWER_SWING * layout.gpu_max_w
        self._gpu_rules = _gpu_rules(layout)
        self._compared: tuple[Texts | None, Texts | None] = None, None

        sensors = layout.sensors
        low, high, jump = np.reshape([_PLAUSIBLE.get(s.role, _FLAG) for s in sensors], (-1, 3)).T
        meters, budgets = layout.sensors_with(Role.BUDGET_POWER)
        gpus_w = layout.sum_by_budget(layout.sum_by_server(layout.gpu_max_w))[budgets]
        low[meters] = _METER_FLOOR * gpus_w
        jump[meters] = _METER_JUMP * layout.budget_limit_w[budgets] + gpus_w
        self._sensor_rules = Rules(
            low, high, jump, _AIR_RATE_K_PER_S, np.ones(1), self._limits.point_stale_after_s
        )
        self._flag = np.array([s.role not in _PLAUSIBLE for s in sensors], bool)
        self._never_still = np.array([s.role in _NEVER_STILL for s in sensors], bool)
        self._frozen_after_s = np.array(
            [s.point.frozen_after_s or self._limits.point_frozen_after_s for s in sensors], float
        )
        self._setting_low, self._setting_high = np.reshape(
            [_SETTING_RANGE[actuator.lever] for actuator in layout.actuators], (-1, 2)
        ).T

        self._online, units = layout.sensors_with(Role.ONLINE)
        gate = {f"units.{layout.units[unit]}": i for i, unit in enumerate(units)}
        self._sensor_gate = np.array(
            [-1 if s.role is Role.ONLINE else gate.get(_table(s.key), -1) for s in sensors], int
        )
        self._actuator_gate = np.array([gate.get(_table(a.key), -1) for a in layout.actuators], int)

        pools = layout.site.pools.values()
        self._routed = any(pool.router for pool in pools)
        self._unread = SteeringReadings.blank(len(layout.instances))
        self._variants = np.array([len(pool.variants) for pool in pools])[layout.instance_pool]

        count = layout.gpu_count
        self.state = ScreenState(
            GpuMemory(
                History.blank(len(_GPU_FIELDS), count),
                GpuReadings.blank(count).uuid,
                missing(count),
                missing(count),
                missing(count),
            ),
            SensorMemory(
                History.blank(1, len(sensors)),
                missing(len(sensors)),
                np.array([s.point.frozen_after_s is not None for s in sensors], bool),
            ),
        )

    def apply(self, snapshot: Snapshot) -> Snapshot:
        now_s = snapshot.time_s
        with np.errstate(invalid="ignore", over="ignore"):
            gpus, gpu_memory = self._gpus(snapshot.gpus, now_s)
            sensors, sensor_memory = self._sensors(snapshot.sensors, now_s)
        self.state = ScreenState(gpu_memory, sensor_memory)
        actuators = self._actuators(snapshot.actuators)

        online = sensors.value[self._online] == 1
        if not online.all():
            # A protocol gateway that has lost its unit goes on serving the last values as good.
            offline = np.append(~online, False)
            sensors = _disown(sensors, offline[self._sensor_gate])
            actuators = _disown(actuators, offline[self._actuator_gate])
        serving, steering = self._serving(snapshot.serving), self._steering(snapshot.steering)
        return Snapshot(now_s, gpus, sensors, actuators, serving, steering)

    def _gpus(self, gpus: GpuReadings, now_s: float) -> tuple[GpuReadings, GpuMemory]:
        memory = self.state.gpus
        before, uuid = memory.history, memory.uuid
        # A driver that reuses its array while nothing changes saves comparing it.
        known = gpus.uuid is self._compared[0] and uuid is self._compared[1]
        if not known and gpus.uuid.tobytes() != uuid.tobytes():
            arrived = (gpus.uuid != uuid) & (gpus.uuid != "")
            before, uuid = before.forget(arrived), np.where(arrived, gpus.uuid, uuid)
        self._compared = gpus.uuid, uuid

        values = np.array([getattr(gpus, name) for name in _GPU_FIELDS], float)
        # NVML gives 0 for a memory sensor that the board does not have.
        values[_MEMORY, values[_MEMORY] == 0] = np.nan
        history = judge(self._gpu_rules, before, values, gpus.age_s, gpus.quality, now_s)

        # Whole degrees can stand still, but an idle GPU's power jitters, and heat follows power.
        moved = history.good[:_MEMORY] != before.good[:_MEMORY]
        power_w, sampled_s = history.good[_POWER], history.good_s
        moved_s = np.where(moved[_TEMP] | moved[_POWER], sampled_s, memory.moved_s)
        anchor_w = np.where(moved[_TEMP], power_w, memory.anchor_w)
        swung = np.abs(power_w - anchor_w) > self._swing_w
        unanswered_s = np.fmin(memory.unanswered_s, np.where(swung, sampled_s, np.nan))
        unanswered_s[moved[_TEMP]] = np.nan
        frozen = sampled_s - np.fmin(moved_s, unanswered_s) > self._limits.gpu_frozen_after_s

        values, age_s, quality = _trusted(history, frozen, gpus.age_s, now_s)
        caps_w = np.array((gpus.cap_w, gpus.enforced_cap_w, gpus.found_cap_w), float)
        caps_w[(caps_w <= 0) | (caps_w > self._gpu_rules.high[_POWER])] = np.nan
        screened = GpuReadings(
            uuid=uuid,
            age_s=age_s,
            quality=quality,
            cap_w=caps_w[0],
            enforced_cap_w=caps_w[1],
            found_cap_w=caps_w[2],
            ceiling_mhz=gpus.ceiling_mhz,
            holder=gpus.holder,
            applied_sequence=gpus.applied_sequence,
            **dict(zip(_GPU_FIELDS, values, strict=True)),
        )
        return screened, GpuMemory(history, uuid, moved_s, anchor_w, unanswered_s)

    def _sensors(
        self, sensors: SensorReadings, now_s: float
    ) -> tuple[SensorReadings, SensorMemory]:
        memory = self.state.sensors
        if not len(sensors.value):
            return sensors, memory
        values = np.where(self._flag, np.sign(np.abs(sensors.value)), sensors.value)[None]
        history = judge(
            self._sensor_rules, memory.history, values, sensors.age_s, sensors.quality, now_s
        )
        moved_s = np.where(
            history.good[0] != memory.history.good[0], history.good_s, memory.moved_s
        )
        restless = memory.restless
        if (self._never_still > restless).any():
            restless = restless | (self._never_still & _finely_resolved(history.good[0]))
        frozen = restless & (history.good_s - moved_s > self._frozen_after_s)
        values, age_s, quality = _trusted(history, frozen, sensors.age_s, now_s)
        return SensorReadings(values[0], age_s, quality), SensorMemory(history, moved_s, restless)

    def _actuators(self, actuators: ActuatorReadings) -> ActuatorReadings:
        value = actuators.value
        if not len(value):
            return actuators
        plausible = (value >= self._setting_low) & (value <= self._setting_high)
        recent = actuators.age_s <= self._limits.point_stale_after_s
        if (plausible & recent).all() and not actuators.quality.any():
            return actuators
        quality = _graded(actuators.quality, ~np.isnan(value), recent, plausible)
        return replace(actuators, quality=quality, value=np.where(quality, np.nan, value))

    def _serving(self, serving: ServingReadings) -> ServingReadings:
        if not len(serving.age_s):
            return serving
        values = np.array(
            (serving.running, serving.waiting, serving.prompt_tokens, serving.output_tokens), float
        )
        wild = (values < 0) | (values == _INF)
        recent = serving.age_s <= self._limits.serving_stale_after_s
        if recent.all() and not (wild.any() or serving.quality.any()):
            return serving
        quality = _graded(serving.quality, np.ones_like(recent), recent, ~wild.any(0))
        ttft, tpot = (
            LatencyCounters(*np.where(quality, np.nan, list(vars(counters).values())))
            for counters in (serving.ttft, serving.tpot)
        )
        running, waiting, prompt, output = np.where(quality, np.nan, values)
        return ServingReadings(serving.age_s, quality, running, waiting, prompt, output, ttft, tpot)

    def _steering(self, steering: SteeringReadings) -> SteeringReadings:
        if not (self._routed and len(steering.age_s)):
            return self._unread
        values = np.array([getattr(steering, name) for name in _STEERING_FIELDS], float)
        variant = steering.variant
        wild = (values < 0).any(0) | (values[1:] > _STEERING_MOST).any(0)
        wild |= (variant > self._variants) | (variant > np.floor(variant))
        present = ~np.isnan(steering.weight)
        recent = np.abs(steering.age_s) <= self._limits.serving_stale_after_s
        if (present & recent & ~wild).all() and not steering.quality.any():
            return steering
        quality = _graded(steering.quality, present, recent, ~wild)
        trusted = dict(zip(_STEERING_FIELDS, np.where(quality, np.nan, values), strict=True))
        return replace(steering, quality=quality, **trusted)


def _gpu_rules(layout: Layout) -> Rules:
    rows: dict[str, tuple[float, float | Floats, float, int]] = {
        "temp_c": (1.0, 130.0, _GPU_JUMP_K, 1),
        "power_w": (0.0, 3 * layout.gpu_max_w, _INF, 1),
        "memory_c": (1.0, 130.0, _GPU_JUMP_K, 1),
        "margin_k": (-50.0, 130.0, _GPU_JUMP_K, -1),
        "clock_mhz": (0.0, 20_000.0, _INF, 1),
        "utilization": (0.0, 1.0, _INF, 1),
        "throttling": (0.0, 1.0, _INF, 1),
    }
    low, high, jump, hotter = (
        np.array(np.broadcast_arrays(*(rows[name][i] for name in _GPU_FIELDS)), float).reshape(
            len(rows), -1
        )
        for i in range(4)
    )
    stale_after_s = layout.site.screening.gpu_stale_after_s
    return Rules(low, high, jump, _GPU_RATE_K_PER_S, hotter, stale_after_s)


def _table(key: str) -> str:
    """The table of the site file that a point's key lies in."""
    return key.removesuffix(".armed").rpartition(".")[0]


def _finely_resolved(value: Floats) -> Bools:
    """Neither a whole nor a half °C, nor a whole °F. For a meter: not a whole or half kW."""
    steps = np.where(value > _AIR[1], value / 500, (value * 2, value * 1.8))
    fine: Bools = (np.abs(steps - np.rint(steps)) > 0.01).all(0)
    return fine


def _trusted(
    history: History, frozen: Bools, age_s: Floats, now_s: float
) -> tuple[Floats, Floats, Codes]:
    """Values, ages and qualities as the rest of the loop may see them."""
    if not (frozen.any() or history.quality.any()):
        return history.good, now_s - history.good_s, history.quality
    quality = history.quality.copy()
    quality[frozen & (quality == 0)] = Quality.FROZEN
    values = np.where(quality, np.nan, history.good)
    return values, np.where(quality, age_s, now_s - history.good_s), quality


def _graded(quality: Codes, present: Bools, recent: Bools, plausible: Bools) -> Codes:
    found = np.zeros_like(quality)
    found[~plausible] = Quality.IMPLAUSIBLE
    found[~recent] = Quality.STALE
    found[~present] = Quality.MISSING
    return np.where(quality, quality, found)


def _disown(readings: _Points, lost: Bools) -> _Points:
    quality = np.where(lost & (readings.quality == 0), np.uint8(Quality.FAULT), readings.quality)
    return replace(readings, value=np.where(lost, np.nan, readings.value), quality=quality)

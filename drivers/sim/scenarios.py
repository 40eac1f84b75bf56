"""What happens to the hall. A scenario is a length, the site it needs, and a few disturbances."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats, group_sum
from coldaisle.config.errors import InputError
from coldaisle.drivers.sim.machinery import Machinery


@dataclass(frozen=True)
class Stage:
    machinery: Machinery
    duration_s: float
    static_heat_w: Callable[[float, float], Floats]
    """Each zone's mean heat between two times, under `static` and with nothing going wrong."""

    def progress(self, time_s: float) -> float:
        return min(time_s / self.duration_s, 1.0)


Disturbance = Callable[[Stage, float], None]
"""Sets the machinery's condition for a time. Called at time 0, and then every few seconds."""


@dataclass(frozen=True)
class Scenario:
    hours: float = 6.0
    disturbances: tuple[Disturbance, ...] = ()
    outside_c: float | None = None
    """Overrides the weather."""
    error: float = 1.0
    """The ratio of the true resistances, lags and serving times to the usual ones."""
    bad_sensors: bool = False
    # These two shape the reference site. Any other site is simulated as its file says.
    inlet_limits_c: tuple[float, float] | None = None
    """The aim and the trip, where the envelope allows more than class A1."""
    return_air: bool = False


def _hot_supply(stage: Stage, time_s: float) -> None:
    floor_c = 35 + 13 * math.sin(math.pi * stage.progress(time_s))
    stage.machinery.room.units["supply_floor_c"] = floor_c


def _short_cooling(share: float, length_s: float, stage: Stage, time_s: float) -> None:
    """In the middle of the run, and for no more than half of it."""
    units = stage.machinery.room.units
    middle_s, half_s = stage.duration_s / 2, min(length_s, stage.duration_s / 2) / 2
    units["capacity_w"] = units["rated_w"]
    if middle_s - half_s <= time_s < middle_s + half_s:
        heat_w = stage.static_heat_w(middle_s - half_s, middle_s + half_s)
        rated_w = group_sum(units["rated_w"], units["zone"], len(heat_w))[units["zone"]]
        units["capacity_w"] *= np.minimum(share * heat_w[units["zone"]] / rated_w, 1.0)


def _rotate_standby(stage: Stage, time_s: float) -> None:
    """Each hour the next unit rests, in every zone that has three or more."""
    units = stage.machinery.room.units
    units["running"] = 1
    for zone in np.flatnonzero(np.bincount(units["zone"]) >= 3):
        team = np.flatnonzero(units["zone"] == zone)
        units["running"][team[int(time_s // 3600) % len(team)]] = 0


def _clog_filters(stage: Stage, time_s: float) -> None:
    stage.machinery.room.units["filter"] = 1 - 0.25 * stage.progress(time_s)


def _foul_one_gpu(stage: Stage, time_s: float) -> None:
    gpus = stage.machinery.gpus
    if len(gpus) and stage.progress(time_s) >= 1 / 3:
        gpus["fouling"][len(gpus) // 3] = 2.0


def _change_model(stage: Stage, time_s: float) -> None:
    if stage.progress(time_s) >= 2 / 3:
        stage.machinery.fleet.engines["prefill_scale"] = _DRIFT_ERROR * 1.2
        stage.machinery.fleet.engines["decode_scale"] = _DRIFT_ERROR * 0.85


_DRIFT_ERROR = 1.3

SCENARIOS = {
    "day": Scenario(hours=24.0),
    "hot-hall": Scenario(disturbances=(_hot_supply,), inlet_limits_c=(55.0, 60.0)),
    "heat-wave": Scenario(
        disturbances=(functools.partial(_short_cooling, 0.85, 3 * 3600),), outside_c=45.0
    ),
    "bad-sensors": Scenario(bad_sensors=True),
    "return-air": Scenario(disturbances=(_rotate_standby,), return_air=True),
    "drift": Scenario(
        disturbances=(_clog_filters, _foul_one_gpu, _change_model), error=_DRIFT_ERROR
    ),
}


def scenario_named(name: str) -> Scenario:
    if name not in SCENARIOS:
        raise InputError(f"--scenario: {name!r} is not one of {', '.join(SCENARIOS)}")
    return SCENARIOS[name]

"""What happens to the hall. A scenario is a length, the site it needs, and a few disturbances."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Floats, group_sum
from coldaisle.base.errors import InputError
from coldaisle.drivers.sim.cuts import Cut
from coldaisle.drivers.sim.machinery import Machinery
from coldaisle.drivers.sim.room import DEW_POINT_C
from coldaisle.drivers.sim.workload import AGENTS, BURSTS, CHAT, REASONING, Workload

_FAILURE_RUN_S, _GRID_RUN_H = 7200.0, 8.0
FEED_RATING = 0.55
"""What a row's A or B feed can carry, as a share of the row's budget."""


@dataclass(frozen=True)
class Usual:
    """Means over some time, under `static` and with nothing going wrong."""

    zone_heat_w: Floats
    budget_power_w: Floats


@dataclass(frozen=True)
class Scene:
    machinery: Machinery
    duration_s: float
    luck: float
    """From 0 to 1, by the seed."""
    usual: Callable[[float, float], Usual]
    peak: Callable[[], float]
    """The middle of the busiest ten minutes, as a share of the run."""

    def failure(self, start: float, length_s: float) -> tuple[int, int]:
        """From about this share of the run. A run under 2 h shortens it in proportion.

        It begins on an odd second, so between the steps of a controller with an even period.
        """
        shrink = min(self.duration_s / _FAILURE_RUN_S, 1.0)
        start_s = int(start * self.duration_s + (self.luck - 0.5) * 60 * shrink) | 1
        return start_s, start_s + max(round(length_s * shrink), 1)

    def progress(self, time_s: float) -> float:
        return min(time_s / self.duration_s, 1.0)


Disturbance = Callable[[Scene, float], None]
"""Sets the machinery's condition for a time. Called at time 0, and then every few seconds."""


@dataclass(frozen=True)
class Scenario:
    hours: float = 6.0
    disturbances: tuple[Disturbance, ...] = ()
    cuts: Callable[[Scene], tuple[Cut, ...]] | None = None
    """With any, the reference site's budgets have `limit` points."""
    plant_room: bool = False
    """With it, the reference site has a tariff by time of use, and a short run has a whole day."""
    site_meter: bool = False
    """A budget above all others carries the cooling too. The reference site has one."""
    outside_c: float | None = None
    """Overrides the weather."""
    error: float = 1.0
    """The ratio of the true resistances, lags and serving times to the usual ones."""
    bad_sensors: bool = False
    workload: Workload = CHAT
    model_times: tuple[float, ...] = (1.0,)
    """How long each pool's model takes against the 70B one, in the pools' order. It repeats."""
    sudden: bool = False
    """Conditions change on any second, and the reference site is controlled more often."""
    # The rest shape the reference site. Any other site is simulated as its file says.
    inlet_limits_c: tuple[float, float] | None = None
    """The aim and the trip, where the envelope allows more than class A1."""
    return_air: bool = False
    liquid: bool = False
    feeds: bool = False
    """Each row hangs on an A and a B feed."""
    crowding: float = 1.0
    """The ratio of servers to those that the budgets were made for."""
    tenants: tuple[tuple[str, float], ...] = (("chat", 1.0),)
    """Each one's share of the servers."""


def _hot_supply(stage: Scene, time_s: float) -> None:
    floor_c = 35 + 13 * math.sin(math.pi * stage.progress(time_s))
    stage.machinery.room.units["supply_floor_c"] = floor_c


def _short_cooling(share: float, length_s: float, stage: Scene, time_s: float) -> None:
    """In the middle of the run, and for no more than half of it."""
    middle_s, half_s = stage.duration_s / 2, min(length_s, stage.duration_s / 2) / 2
    _limit_cooling(stage, time_s, share, middle_s - half_s, middle_s + half_s)


def _limit_cooling(stage: Scene, time_s: float, share: float, start_s: float, end_s: float) -> None:
    units = stage.machinery.room.units
    units["capacity_w"] = units["rated_w"]
    if start_s <= time_s < end_s:
        heat_w = stage.usual(start_s, end_s).zone_heat_w
        rated_w = group_sum(units["rated_w"], units["zone"], len(heat_w))[units["zone"]]
        units["capacity_w"] *= np.minimum(share * heat_w[units["zone"]] / rated_w, 1.0)


def _fail_cooling(stage: Scene, time_s: float) -> None:
    _limit_cooling(stage, time_s, 0.75, *stage.failure(3 / 8, 1800))
    units = stage.machinery.room.units
    start_s, end_s = stage.failure(4 / 5, 180)
    if len(units) and start_s <= time_s < end_s:
        zone = units["zone"][int(stage.luck * len(units))]
        units["capacity_w"][units["zone"] == zone] = 0.0


def _of_usual(stage: Scene, share: float, rows: bool, start_s: int, end_s: int) -> Floats:
    """A share of what `static` would draw meanwhile, for the rows or else the topmost budgets."""
    budgets = stage.machinery.room.budgets[:-1]
    cut_w = np.minimum(share * stage.usual(start_s, end_s).budget_power_w[:-1], budgets["rated_w"])
    return np.where(budgets["is_row"] if rows else budgets["parent"] < 0, cut_w, budgets["rated_w"])


def _power_failure(stage: Scene) -> tuple[Cut, ...]:
    times = stage.failure(3 / 8, 1800)
    return (Cut(functools.partial(_of_usual, stage, 0.75, True, *times), *times),)


def _grid_event(stage: Scene) -> tuple[Cut, ...]:
    """The announced cut is in the middle of the run. A run under 8 h shortens all but the 30 s."""
    hour_s, middle_s = min(stage.duration_s / _GRID_RUN_H, 3600), stage.duration_s / 2

    def cut(from_h: float, to_h: float, notice_s: int, grace_s: int) -> Cut:
        start_s, end_s = (5 * round((middle_s + h * hour_s) / 5) for h in (from_h, to_h))
        times = start_s + grace_s, max(end_s, start_s + 5) + grace_s
        limit_w = functools.partial(_of_usual, stage, 0.7, False, *times)
        return Cut(limit_w, *times, notice_s, grace_s)

    late_h = 2.5 + stage.luck / 2
    return cut(-1.5, 1.5, round(2 * hour_s), 0), cut(late_h, late_h + 0.5, 30, 30)


def _feed_outage(stage: Scene) -> tuple[int, int]:
    return stage.failure(stage.peak(), 1800)


def _lose_feed(stage: Scene, time_s: float) -> None:
    start_s, end_s = _feed_outage(stage)
    left = (1.0, 0.0) if stage.luck < 0.5 else (0.0, 1.0)
    stage.machinery.room.site["feed_share"] = left if start_s <= time_s < end_s else 0.5


def _one_feed_w(stage: Scene) -> Floats:
    budgets = stage.machinery.room.budgets[:-1]
    return np.asarray(budgets["rated_w"] * np.where(budgets["is_row"], FEED_RATING, 1.0))


def _one_feed_left(stage: Scene) -> tuple[Cut, ...]:
    return (Cut(functools.partial(_one_feed_w, stage), *_feed_outage(stage)),)


def _transfer_power(stage: Scene, time_s: float) -> None:
    """Only the chillers notice, since the rest is on UPS. The way back has no break."""
    start_s, end_s = stage.failure(stage.peak(), 1800)
    stage.machinery.room.plant_room.plant["on_generator"] = start_s <= time_s < end_s


def _rotate_standby(stage: Scene, time_s: float) -> None:
    """Each hour the next unit rests, in every zone that has three or more."""
    units = stage.machinery.room.units
    units["running"] = 1
    for zone in np.flatnonzero(np.bincount(units["zone"]) >= 3):
        team = np.flatnonzero(units["zone"] == zone)
        units["running"][team[int(time_s // 3600) % len(team)]] = 0


def _clog_filters(stage: Scene, time_s: float) -> None:
    stage.machinery.room.units["filter"] = 1 - 0.25 * stage.progress(time_s)


def _foul_one_gpu(stage: Scene, time_s: float) -> None:
    gpus = stage.machinery.gpus
    if len(gpus) and stage.progress(time_s) >= 1 / 3:
        gpus["fouling"][len(gpus) // 3] = 2.0


def _change_model(stage: Scene, time_s: float) -> None:
    if stage.progress(time_s) >= 2 / 3:
        stage.machinery.fleet.engines["prefill_scale"] = _DRIFT_ERROR * 1.2
        stage.machinery.fleet.engines["decode_scale"] = _DRIFT_ERROR * 0.85


def _stop_pump(stage: Scene, time_s: float) -> None:
    """One CDU's duty pump seizes at the busiest time, and its standby is slow to start."""
    units = stage.machinery.room.units
    cdus = np.flatnonzero(units["liquid"])
    start_s, _ = stage.failure(1 / 2, _CHANGEOVER_S)
    if len(cdus):
        seized = start_s <= time_s < start_s + _CHANGEOVER_S
        units["seized"][cdus[int(stage.luck * len(cdus))]] = seized


def _humid_spell(stage: Scene, time_s: float) -> None:
    """The dew point climbs from an eighth of the run, and falls back from three quarters."""
    start_s, end_s = stage.duration_s / 8, stage.duration_s * 3 / 4
    ramps = (min(max((time_s - from_s) / _HUMID_RAMP_S, 0), 1) for from_s in (start_s, end_s))
    rise_k = (_HUMID_DEW_POINT_C - DEW_POINT_C) * operator.sub(*ramps)
    stage.machinery.room.site["dew_point_c"] = DEW_POINT_C + rise_k


_DRIFT_ERROR = 1.3
_CHANGEOVER_S = 100
"""A Vertiv XDU1350 takes this long to raise its low-flow alarm."""
_HUMID_DEW_POINT_C, _HUMID_RAMP_S = 24.0, 1800.0
"""The top of ASHRAE classes A3 and A4."""

SCENARIOS = {
    "day": Scenario(hours=24.0),
    "hot-hall": Scenario(disturbances=(_hot_supply,), inlet_limits_c=(55.0, 60.0)),
    "heat-wave": Scenario(
        disturbances=(functools.partial(_short_cooling, 0.85, 3 * 3600),), outside_c=45.0
    ),
    "cooling-failure": Scenario(hours=2.0, disturbances=(_fail_cooling,), sudden=True),
    "power-failure": Scenario(hours=2.0, cuts=_power_failure, sudden=True),
    "oversubscribed": Scenario(hours=24.0, crowding=1.4),
    "bad-sensors": Scenario(bad_sensors=True),
    "return-air": Scenario(disturbances=(_rotate_standby,), return_air=True),
    "drift": Scenario(
        disturbances=(_clog_filters, _foul_one_gpu, _change_model), error=_DRIFT_ERROR
    ),
    "mixed": Scenario(
        model_times=(1.0, 0.5), tenants=(("chat", 0.5), ("assist", 0.25), ("training", 0.25))
    ),
    "disaggregated": Scenario(tenants=(("prefill", 9 / 16), ("decode", 7 / 16))),
    "liquid": Scenario(disturbances=(_stop_pump, _humid_spell), sudden=True, liquid=True),
    "agents": Scenario(workload=AGENTS),
    "reasoning": Scenario(workload=REASONING),
    "bursts": Scenario(workload=BURSTS),
    "small-model": Scenario(tenants=(("small", 1.0),)),
    "chilled-water": Scenario(hours=24.0, disturbances=(_transfer_power,), plant_room=True),
    "lost-feed": Scenario(
        hours=2.0, disturbances=(_lose_feed,), cuts=_one_feed_left, sudden=True, feeds=True
    ),
    "grid-event": Scenario(
        hours=_GRID_RUN_H,
        cuts=_grid_event,
        site_meter=True,
        tenants=(("chat", 0.5), ("training", 0.5)),
    ),
}


def scenario_named(name: str) -> Scenario:
    if name not in SCENARIOS:
        raise InputError(f"--scenario: {name!r} is not one of {', '.join(SCENARIOS)}")
    return SCENARIOS[name]

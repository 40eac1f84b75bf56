"""Which feeds and UPS modules are lost, and the limits that the rest leave for the budgets."""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Floats, fill, group_any, group_max, group_mean, group_sum
from coldaisle.config.feeds import Outage
from coldaisle.config.layout import Layout
from coldaisle.config.redundancy import poll_s
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Event
from coldaisle.models.snapshot import Snapshot
from coldaisle.safety.alarms import changed

_MISSED_POLLS, _LEAST_SILENCE_S = 3, 5.0
_NO_CURRENT = 0.01
"""Of `limit_a`, on every phase. A single idle server draws more."""
_TELLING_CURRENT = 0.25
"""Of `limit_a`. A lighter load says little of how the phases will share a heavy one."""
_BALANCE_STEP, _BALANCE_RECOVERY_S = 0.05, 600.0
"""The limit follows the phases' balance in steps, so that a meter's noise does not move it."""


@dataclass(frozen=True)
class FeedState:
    """For each feed."""

    outage: Outage
    silent: Bools
    """Its points have stopped answering, as they may when it fails."""
    modules_silent: Bools
    balance: Floats
    """Its mean current over its fullest phase's: the recent least."""
    limit_w: Floats
    """For each budget."""
    module_lost: Bools
    """For each module."""


class FeedRules:
    def __init__(self, layout: Layout) -> None:
        self._feeds, self._declared_w = layout.feeds, layout.budget_limit_w
        feeds = layout.site.feeds.values()
        self._live, self._modules, self._currents = (
            layout.sensors_with(role)
            for role in (Role.FEED_LIVE, Role.FEED_MODULE, Role.FEED_CURRENT)
        )
        self._limit_a = np.array([feed.limit_a or math.inf for feed in feeds], float)
        self._flagged = np.array([feed.live is not None for feed in feeds], bool)
        self._by_current = np.array([bool(f.currents) and not f.backup_kw for f in feeds], bool)
        self._fresh_s = np.zeros(len(layout.sensors))
        for i in np.concatenate((self._live[0], self._modules[0], self._currents[0])):
            polls_s = _MISSED_POLLS * poll_s(layout.site, layout.sensors[i].point)
            self._fresh_s[i] = max(polls_s, _LEAST_SILENCE_S)

    def start(self) -> FeedState:
        none = self._feeds.intact.lost
        even, modules = np.ones(len(none)), np.zeros(len(self._modules[0]), bool)
        return FeedState(self._feeds.intact, none, none, even, self._declared_w, modules)

    def update(self, state: FeedState, screened: Snapshot, dt_s: float) -> FeedState:
        if not (count := len(state.balance)):
            return state
        sensors = screened.sensors
        value = np.where(sensors.age_s <= self._fresh_s, sensors.value, np.nan)
        live, modules, amps = (value[i] for i, _ in (self._live, self._modules, self._currents))
        live = group_max(live, self._live[1], count)
        # NaN unless every phase is read.
        most_a = group_max(amps, self._currents[1], count)
        most_a += 0 * group_sum(amps, self._currents[1], count)
        flows = np.where(self._by_current, np.sign(most_a - _NO_CURRENT * self._limit_a), np.nan)

        alive = np.fmin(live, flows)
        lost = np.where(np.isnan(alive), state.outage.lost, alive <= 0)
        silent = np.isnan(alive) & (self._flagged | self._by_current) & ~lost
        module_lost = np.where(np.isnan(modules), state.module_lost, modules == 0)
        unread = group_any(np.isnan(modules) & ~module_lost, self._modules[1], count)
        modules_lost = group_sum(module_lost, self._modules[1], count)

        loaded = most_a > _TELLING_CURRENT * self._limit_a
        shown = group_mean(amps, self._currents[1], count) / np.where(loaded, most_a, np.nan)
        eased = state.balance + (1 - state.balance) * min(dt_s / _BALANCE_RECOVERY_S, 1)
        balance = np.minimum(fill(shown, state.balance), eased)

        outage = Outage(lost, modules_lost)
        now = lost, modules_lost, silent, unread, _stepped(balance)
        was = *vars(state.outage).values(), state.silent, state.modules_silent
        same = all(map(np.array_equal, now, (*was, _stepped(state.balance))))
        limit_w = state.limit_w if same else self._limit_w(outage, silent, unread, now[-1])
        return FeedState(outage, silent, unread, balance, limit_w, module_lost)

    def _limit_w(self, outage: Outage, silent: Bools, unread: Bools, balance: Floats) -> Floats:
        """Any one of those that are silent may be lost. To take all for lost is an outage."""
        limit_w = self._feeds.limit_w(outage, balance)
        for doubted, module in ((silent, False), (unread, True)):
            for feed in np.flatnonzero(doubted).tolist():
                worse = outage.with_one_more(feed, module)
                limit_w = np.minimum(limit_w, self._feeds.limit_w(worse, balance))
        return limit_w

    def news(self, was: FeedState, now: FeedState) -> list[Event]:
        events = []
        for f in changed(was.outage.lost, now.outage.lost):
            key = f"feeds.{self._feeds.names[f]}"
            lost = Event("error", "feed_lost", key, "it is lost: the limit that is left binds")
            back = Event("info", "feed_lost_ended", key, "it is back")
            events.append(lost if now.outage.lost[f] else back)
        for f in np.flatnonzero(was.outage.modules_lost != now.outage.modules_lost).tolist():
            key, count = f"feeds.{self._feeds.names[f]}.modules", now.outage.modules_lost[f]
            lost = Event(
                "error", "feed_lost", key, f"{count:.0f} lost: the limit that is left binds"
            )
            events.append(lost if count else Event("info", "feed_lost_ended", key, "all are back"))
        return events


def _stepped(balance: Floats) -> Floats:
    """`power_factor`'s own margin covers the half step that this rounds up."""
    return np.maximum(np.round(balance / _BALANCE_STEP), 1) * _BALANCE_STEP

"""Each pool's account of late requests against its `violation_budget`, over a rolling window.

Only what has been earned is spent: the more of the window's allowance is in hand, the less reserve
is kept. A pool that is overdrawn, and still missing, gives up its saving step by step.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Floats, fill
from coldaisle.base.words import minutes
from coldaisle.config.layout import Layout
from coldaisle.models.commands import Event

_SLOTS = 60
# Engines' histograms give only an estimate of what was late, so part of the budget is never spent.
_SPENDABLE = 0.8
# With this share of a window's allowance in hand, caution is this. Chosen on simulated halls 0-3.
_CREDITS, _CAUTIONS = (-0.3, 0.0, 0.35), (3.3, 2.1, 0.4)
# Caution falls by one deviation in no less than this, so that misses show before it goes further.
_EASE_S = 150.0
# Missing half as much again as the budget gives up the whole saving in this long.
_GIVE_UP_S = 300.0
# One spell of misses may be a passing failure, so it counts no more than this many times as fast.
_FIRST_SPELL = 3.0
# Past 1, the saving stays given up for a while after the misses stop.
_MOST_RESTRAINT = 1.5
# An overdraft of fewer requests than this may be chance.
_LEAST_OVERDRAFT = 3.0
# Fewer late requests than this say little of their rate, so they move caution less.
_TELLING = 30.0


@dataclass(frozen=True)
class MissAccountState:
    counted_s: Floats
    """A row for each part of the window, as have the next two, and a column for each pool."""
    requests: Floats
    late: Floats
    covered_s: Floats
    """How much of its window has been counted."""
    caution: Floats
    """How many deviations of bad luck the pool is to be ready for."""
    short: Bools
    paused: Bools
    """Its misses have stopped at least once since it fell short."""
    restraint: Floats

    @property
    def given_up(self) -> Floats:
        """The share of its saving. At 1 it runs as it was found."""
        return np.minimum(self.restraint, 1)

    @property
    def late_share(self) -> Floats:
        """Over the window. NaN without a request."""
        requests = self.requests.sum(axis=0)
        share: Floats = self.late.sum(axis=0) / np.where(requests > 0, requests, np.nan)
        return share


class MissAccount:
    def __init__(self, layout: Layout) -> None:
        pools = layout.site.pools.values()
        self._names = layout.pools
        self._budget = np.array([pool.violation_budget for pool in pools])
        self._window_s = np.array([pool.violation_window_s for pool in pools])
        table, row = np.zeros((_SLOTS, len(pools))), np.zeros(len(pools))
        caution = np.interp(row, _CREDITS, _CAUTIONS)
        self.state = MissAccountState(table, table, table, row, caution, row > 0, row > 0, row)

    def update(
        self, time_s: float, requests: Floats, late: Floats, span_s: float
    ) -> tuple[Event, ...]:
        state, window_s, late = self.state, self._window_s, fill(late, 0.0)
        this = np.arange(_SLOTS)[:, None] == time_s * _SLOTS // window_s % _SLOTS
        kept = np.abs(time_s - state.counted_s) < window_s * (1 - 1 / _SLOTS)
        counted, missed = state.requests * kept + this * requests, state.late * kept + this * late
        allowed, spent = self._budget * counted.sum(axis=0), missed.sum(axis=0)
        covered_s, earned = np.minimum(state.covered_s + span_s, window_s), self._budget * requests

        # A quiet hour's credit goes only a little way at the peak.
        whole = np.maximum(allowed / covered_s, earned / span_s) * window_s
        credit = (_SPENDABLE * allowed - spent) / np.maximum(whole, _TELLING)
        caution = np.maximum(
            np.interp(credit, _CREDITS, _CAUTIONS), state.caution - span_s / _EASE_S
        )

        short = spent > allowed + np.where(state.short, 0, _LEAST_OVERDRAFT)
        # One that has stopped missing recovers no sooner for giving up more.
        pressure = late / np.maximum(earned, 1 / _FIRST_SPELL) - 0.5
        pressure = np.where(state.paused, pressure, np.minimum(pressure, _FIRST_SPELL))
        restraint = state.restraint + np.where(short, pressure, -1) * span_s / _GIVE_UP_S
        self.state = MissAccountState(
            counted_s=np.where(this, time_s, state.counted_s),
            requests=counted,
            late=missed,
            covered_s=covered_s,
            caution=caution,
            short=short,
            paused=short & (state.paused | (pressure < 0)),
            restraint=np.clip(restraint, 0, _MOST_RESTRAINT),
        )
        return tuple(map(self._event, np.flatnonzero(short != state.short).tolist()))

    def _event(self, pool: int) -> Event:
        subject, state = f"pools.{self._names[pool]}", self.state
        share, span = state.late_share[pool], minutes(state.covered_s[pool])
        if np.isnan(share):
            message = f"no request has been counted in the last {span}"
        else:
            budget = self._budget[pool]
            message = f"about {share:.2%} were late in the last {span}, and {budget:.2%} may be"
        if state.short[pool]:
            return Event("warning", "miss_budget_spent", subject, message)
        return Event("info", "miss_budget_spent_ended", subject, message)

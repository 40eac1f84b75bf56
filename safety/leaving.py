"""What must stay in force if coldaisle leaves now, and for whose sake.

It is worked out at every step and travels with each approval, so that it is with the agents and on
record before any crash. The rules for setpoints, fans and pumps are in `cooling`.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints, spread
from coldaisle.config.layout import Layout
from coldaisle.safety.budget import TOLERANCE_W, PowerTree


class Cause(IntEnum):
    """A need is a cause and its owner, packed into one number. 0 is no need."""

    BUDGET = 1
    LIMIT = 2
    TRIP = 3
    DEW_POINT = 4
    COOLING_LOST = 5

    def of(self, owner: Ints) -> Ints:
        return owner * len(Cause) + self.value


_WORDS = {
    Cause.BUDGET: "budgets.",
    Cause.LIMIT: "the limit on zones.",
    Cause.TRIP: "the trip in zones.",
    Cause.DEW_POINT: "the dew point in zones.",
    Cause.COOLING_LOST: "the loss of cooling in zones.",
}


def need_text(layout: Layout, need: int) -> str:
    """Such as "the trip in zones.a"."""
    if need <= 0:
        return ""
    owner, index = divmod(need - 1, len(Cause))
    cause = Cause(index + 1)
    return _WORDS[cause] + (layout.budgets if cause is Cause.BUDGET else layout.zones)[owner]


@dataclass(frozen=True)
class SettingNeeds:
    """For each actuator, the range that a hand-back must leave it in. NaN: as last known."""

    least: Floats
    most: Floats
    least_need: Ints
    most_need: Ints


@dataclass(frozen=True)
class GpuNeeds:
    """For each GPU, what goes with its share once its lease has ended."""

    ceiling_mhz: Floats
    """NaN for none."""
    need: Ints


class Shares:
    """The most that each GPU may be left to draw: the least that any cause allows."""

    def __init__(self, layout: Layout, tree: PowerTree) -> None:
        self._layout = layout
        least_w = np.where(layout.gpu_cap_enabled, layout.gpu_min_w, layout.gpu_max_w)
        self._span_w = span_w = layout.gpu_max_w - least_w
        self._budget_least_w = tree.total(least_w)
        self._budget_span_w = np.maximum(tree.total(span_w), TOLERANCE_W)
        servers_w = layout.sum_by_server(least_w) + layout.server_rest_w
        self._zone_least_w = layout.heat_by_zone(servers_w)
        self._zone_span_w = np.maximum(
            layout.heat_by_zone(layout.sum_by_server(span_w)), TOLERANCE_W
        )

    def of_heat_limits(self, cooling_w: Floats) -> tuple[Floats, Ints]:
        """With the need behind each. A zone's GPUs all give up the same part of their range."""
        return self.of_zones((cooling_w - self._zone_least_w) / self._zone_span_w, Cause.LIMIT)

    def of_zones(self, by_zone: Floats, cause: Cause) -> tuple[Floats, Ints]:
        """`by_zone` is the part of their range that each zone's GPUs may keep."""
        layout = self._layout
        fraction, zone = self._tightest(by_zone, (layout.server_zone, layout.server_loop))
        return layout.gpu_max_w - (1 - np.clip(fraction, 0, 1)) * self._span_w, cause.of(zone)

    def budget_needs(self, room_w: Floats) -> Ints:
        """The ledger gives the shares. This names the budget that has the least to share out."""
        by_budget = (room_w - self._budget_least_w) / self._budget_span_w
        return Cause.BUDGET.of(self._tightest(by_budget, self._layout.budget_levels)[1])

    def trip_needs(self, zone_tripped: Bools) -> Ints:
        layout = self._layout
        by_air = spread(zone_tripped.astype(float), layout.gpu_air_zone) > 0
        return Cause.TRIP.of(np.where(by_air, layout.gpu_air_zone, layout.gpu_zone))

    def _tightest(self, by_owner: Floats, choices: tuple[Ints, ...]) -> tuple[Floats, Ints]:
        """For each GPU, the least value among its server's owners, and whose that is."""
        layout = self._layout
        least, owner = np.full(len(layout.servers), math.inf), np.full(len(layout.servers), -1)
        for choice in choices:
            value = spread(by_owner, choice, math.inf)
            least, owner = np.minimum(least, value), np.where(value < least, choice, owner)
        return least[layout.gpu_server], owner[layout.gpu_server]


def lowest(*claims: tuple[Floats, Ints]) -> tuple[Floats, Ints]:
    """The least of these shares, and its need. Of equal ones, the first counts."""
    share_w, need = claims[0]
    for other_w, other in claims[1:]:
        share_w, need = np.minimum(share_w, other_w), np.where(other_w < share_w, other, need)
    return share_w, need

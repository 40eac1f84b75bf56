"""Redundant power: what the feeds that are left allow each budget to draw."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints, group_min, group_sum
from coldaisle.config.facility import MAX_DEPTH, Feed
from coldaisle.config.site import Site


@dataclass(frozen=True)
class Outage:
    """For each feed."""

    lost: Bools
    modules_lost: Floats

    def with_one_more(self, feed: int, module: bool) -> Self:
        this = np.arange(len(self.lost)) == feed
        return type(self)(self.lost | (this & (not module)), self.modules_lost + this * module)


def rating_w(feed: Feed) -> float:
    by_amps = (feed.limit_a or np.inf) * (feed.volts or np.inf) * feed.phases * feed.power_factor
    return min((feed.limit_kw or np.inf) * 1e3, by_amps)


class Feeds:
    """A budget draws evenly on those of its feeds that are alive, and so on the feeds above them.

    Where several budgets overload one feed, each gives up the same share of its `limit_kw`.
    """

    def __init__(self, site: Site) -> None:
        self.names, feeds = tuple(site.feeds), site.feeds.values()
        number = {name: f for f, name in enumerate(self.names)}
        self._rating_w = np.array([rating_w(feed) for feed in feeds], float)
        self._backup_w = np.array([feed.backup_kw * 1e3 for feed in feeds], float)
        self._modules = np.array([len(feed.modules) for feed in feeds], float)
        self._module_w = np.array([(feed.module_kw or 0) * 1e3 for feed in feeds], float)
        self._declared_w = np.array([b.limit_kw * 1e3 for b in site.budgets.values()], float)
        self.intact = Outage(np.zeros(len(feeds), bool), np.zeros(len(feeds)))

        # A cord joins a budget to one of its own feeds. It passes through each feed above that.
        cords = [
            (b, name) for b, budget in enumerate(site.budgets.values()) for name in budget.feeds
        ]
        self._cord_budget = np.array([b for b, _ in cords], np.int64)
        self._cord_feed = np.array([number[name] for _, name in cords], np.int64)
        passes = [
            (c, number[up]) for c, (_, name) in enumerate(cords) for up in upstream(site, name)
        ]
        self._cord, self._feed = np.array(passes, np.int64).reshape(-1, 2).T

    def capacity_w(self, outage: Outage, balance: Floats | float = 1.0) -> Floats:
        """`balance` is each feed's mean current over that of its fullest phase."""
        by_modules_w = (self._modules - outage.modules_lost) * self._module_w
        whole_w = np.minimum(
            self._rating_w * balance, np.where(self._modules, by_modules_w, np.inf)
        )
        left_w: Floats = np.where(outage.lost, np.minimum(whole_w, self._backup_w), whole_w)
        return left_w

    def limit_w(self, outage: Outage, balance: Floats | float = 1.0) -> Floats:
        """For each budget."""
        capacity_w, budget = self.capacity_w(outage, balance), self._cord_budget[self._cord]
        share = self._shares(capacity_w)[self._cord]
        asked_w = group_sum(share * self._declared_w[budget], self._feed, len(capacity_w))
        # One that reads dead and yet must carry a budget is taken at its rating.
        kept = np.where(capacity_w > 0, capacity_w, self._rating_w) / np.maximum(asked_w, 1e-9)
        least = group_min(kept[self._feed], np.where(share > 0, budget, -1), len(self._declared_w))
        limit_w: Floats = np.floor(self._declared_w * np.fmin(least, 1) + 1e-6)
        return np.where(least < 1, limit_w, self._declared_w)

    def load_w(self, outage: Outage, budget_w: Floats) -> Floats:
        """On each feed, when the budgets draw this."""
        cord_w = self._shares(self.capacity_w(outage)) * budget_w[self._cord_budget]
        return group_sum(cord_w[self._cord], self._feed, len(self.names))

    def evened_w(self, outage: Outage, feed_w: Floats) -> Floats:
        """What feeds that carry this would carry if they shared evenly. NaN with a peer unread."""
        share = self._shares(self.capacity_w(outage))
        asked_w = self.load_w(outage, self._declared_w)[self._cord_feed]
        cord_w = feed_w[self._cord_feed] * share * self._declared_w[self._cord_budget]
        cord_w = np.where(share > 0, cord_w / np.maximum(asked_w, 1e-9), 0)
        return self.load_w(outage, group_sum(cord_w, self._cord_budget, len(self._declared_w)))

    def cut_off(self, outage: Outage) -> Ints:
        """The budgets that have feeds, but none that is alive."""
        alive = self._alive(self.capacity_w(outage))
        return np.setdiff1d(self._cord_budget, self._cord_budget[alive])

    def _alive(self, capacity_w: Floats) -> Bools:
        return group_min(capacity_w[self._feed], self._cord, len(self._cord_budget)) > 0

    def _shares(self, capacity_w: Floats) -> Floats:
        """Of its budget, on each cord. With all read as dead, any one may be carrying the whole."""
        alive = self._alive(capacity_w)
        peers = group_sum(alive, self._cord_budget, len(self._declared_w))[self._cord_budget]
        return np.where(peers > 0, alive / np.maximum(peers, 1), 1.0)


def upstream(site: Site, name: str | None) -> list[str]:
    """This feed and those above it. It stops at a cycle, or at a name that the site lacks."""
    line: list[str] = []
    while name is not None and name in site.feeds and name not in line and len(line) <= MAX_DEPTH:
        line.append(name)
        name = site.feeds[name].parent
    return line

"""Whether each single failure of a feed or a UPS module can be met before a breaker opens.

It goes by the site file alone, with every server at its worst.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from coldaisle.base.words import first_few, kw
from coldaisle.config.feeds import Outage
from coldaisle.config.layout import Layout
from coldaisle.config.points import Point
from coldaisle.config.site import Site

# For a cap to reach its agent and take hold in the GPU.
_CAP_S = 1.0
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class SingleFailure:
    key: str
    """Such as "feeds.a", or "feeds.ups.modules" for any one of them."""
    verdict: Literal["carried", "met", "not_met"]
    """`carried` needs no cut. `met` needs one, which only an active gateway makes."""
    text: str


def poll_s(site: Site, point: Point) -> float:
    device = site.devices[point.device]
    return float(getattr(device, device.period_key) or site.control.period_s)


def single_failures(layout: Layout) -> list[SingleFailure]:
    return [
        SingleFailure(key, *_judge(layout, outage, witnesses))
        for key, outage, witnesses in _failures(layout)
    ]


def _failures(layout: Layout) -> Iterator[tuple[str, Outage, list[Point]]]:
    intact = layout.feeds.intact
    for f, (name, feed) in enumerate(layout.site.feeds.items()):
        # A generator carries the same current as the utility did.
        witnesses = [feed.live] if feed.live else [] if feed.backup_kw else list(feed.currents)
        yield f"feeds.{name}", intact.with_one_more(f, module=False), witnesses
        if feed.modules:
            yield f"feeds.{name}.modules", intact.with_one_more(f, module=True), list(feed.modules)


def _judge(
    layout: Layout, outage: Outage, witnesses: list[Point]
) -> tuple[Literal["carried", "met", "not_met"], str]:
    site, feeds = layout.site, layout.feeds

    def budgets(which: np.ndarray) -> str:
        return first_few([f"budgets.{layout.budgets[b]}" for b in which], _NAMES_SHOWN)

    if len(dark := feeds.cut_off(outage)):
        return "not_met", f"nothing else feeds {budgets(dark)}"
    limit_w = feeds.limit_w(outage)
    most_w = np.minimum(layout.worst_draw_w(layout.gpu_max_w), layout.budget_limit_w)
    overloaded = np.flatnonzero(feeds.load_w(outage, most_w) > feeds.capacity_w(outage) + 1)
    if not len(overloaded):
        return "carried", "the rest carries the whole load"

    agents = np.array([server.group.agent is not None for server in layout.servers], bool)
    capped = layout.gpu_cap_enabled & agents[layout.gpu_server]
    least_w = layout.worst_draw_w(np.where(capped, layout.gpu_min_w, layout.gpu_max_w))
    if len(over := np.flatnonzero(np.minimum(least_w, most_w) > limit_w)):
        b = over[0]
        return "not_met", (
            f"it leaves {kw(limit_w[b])} for {budgets(over[:1])}, which may draw {kw(least_w[b])} "
            "at the lowest caps that can be set"
        )
    if not witnesses:
        return "not_met", "it would not be seen: give it a live point"
    cut = np.flatnonzero(limit_w < most_w)
    takes_s = max(poll_s(site, point) for point in witnesses) + site.control.period_s + _CAP_S
    bears_s, name = min((site.feeds[feeds.names[f]].overload_s, feeds.names[f]) for f in overloaded)
    times = f"within {takes_s:g} s, and feeds.{name} bears an overload for {bears_s:g} s"
    if takes_s > bears_s:
        return "not_met", f"caps fall only {times}: poll and step more often"
    left = f"to {kw(limit_w[cut].sum())} from {kw(most_w[cut].sum())}"
    return "met", f"an active gateway cuts {budgets(cut)} {left} {times}"

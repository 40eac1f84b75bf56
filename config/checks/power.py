"""The tree of power budgets, and the feeds that they hang on."""

from collections import defaultdict
from contextlib import suppress

from coldaisle.config.checks.rules import Mistake, Mistakes, given, refers
from coldaisle.config.draft import BLANK, is_valid
from coldaisle.config.facility import MAX_DEPTH, Budget, Feed
from coldaisle.config.feeds import upstream
from coldaisle.config.names import measure_names
from coldaisle.config.site import Site

_BETWEEN_PHASES_V = 208, 380, 400, 415, 480, 600


def power_mistakes(site: Site) -> Mistakes:
    budgets = dict(site.budgets.items())
    floors_w = _server_floors_w(site)
    least_w: defaultdict[str, float] = defaultdict(float)
    for name, budget in budgets.items():
        key = f"budgets.{name}.parent"
        yield from refers(key, budget.parent, "budgets", site.budgets)
        line = _line_to_root(name, budgets)
        if budgets[line[-1]].parent == name:
            yield Mistake(key, f"budgets form a cycle: {' -> '.join([*line, name])}")
        elif len(line) > MAX_DEPTH:
            yield Mistake(key, f"budgets may be nested at most {MAX_DEPTH} deep")
        for above in line:
            least_w[above] += floors_w[name] + budget.other_load_kw * 1e3

    for name, budget in budgets.items():
        least_kw = least_w[name] / 1e3
        if budget.margin_kw is not None and budget.margin_kw >= budget.limit_kw:
            yield Mistake(f"budgets.{name}.margin_kw", "leaves nothing of limit_kw")
        if least_kw > budget.limit_kw:
            yield Mistake(
                f"budgets.{name}.limit_kw",
                f"{budget.limit_kw:g} cannot be kept: every GPU at min_power_w, its servers' "
                f"rest_max_power_w and other_load_kw come to {least_kw:.1f}",
            )


def feed_mistakes(site: Site) -> Mistakes:
    budgets, feeds = dict(site.budgets.items()), dict(site.feeds.items())
    for name, budget in budgets.items():
        key = f"budgets.{name}.feeds"
        for wanted in budget.feeds:
            yield from refers(key, wanted, "feeds", site.feeds)
        if len(set(budget.feeds)) < len(tuple(budget.feeds)):
            yield Mistake(key, "names a feed twice")
        fed_above = [b for b in _line_to_root(name, budgets)[1:] if tuple(budgets[b].feeds)]
        if tuple(budget.feeds) and fed_above:
            yield Mistake(key, f"{fed_above[0]!r} above it has feeds too, so it would count twice")
    used = {up for b in budgets.values() for name in b.feeds for up in upstream(site, name)}
    for name, feed in feeds.items():
        key, line = f"feeds.{name}", upstream(site, name)
        yield from refers(f"{key}.parent", feed.parent, "feeds", site.feeds)
        if feeds[line[-1]].parent == name:
            yield Mistake(f"{key}.parent", f"feeds form a cycle: {' -> '.join([*line, name])}")
        elif len(line) > MAX_DEPTH:
            yield Mistake(f"{key}.parent", f"feeds may be nested at most {MAX_DEPTH} deep")
        if name not in used and _joined(site):
            yield Mistake(key, "nothing hangs on it: name it in a budget's feeds, or as a parent")
        yield from _rating_mistakes(key, feed)


def _rating_mistakes(key: str, feed: Feed) -> Mistakes:
    if feed.phases == 3 and feed.volts in _BETWEEN_PHASES_V:
        to_neutral = f"{feed.volts / 3**0.5:.0f}"
        yield Mistake(f"{key}.volts", f"is from a phase to neutral: did you mean {to_neutral}?")
    if feed.limit_kw is None and feed.limit_a is None:
        yield Mistake(key, "give limit_kw, or limit_a and volts")
    for has, needs in (("limit_a", "volts"), ("modules", "module_kw"), ("currents", "limit_a")):
        if getattr(feed, has) not in (None, ()) and getattr(feed, needs) is None:
            yield Mistake(f"{key}.{needs}", f"is required with {has}")
    if 0 < (count := len(tuple(feed.currents))) != feed.phases and given(feed.phases):
        yield Mistake(f"{key}.currents", f"has {count} points, for {feed.phases} phases")


def _joined(site: Site) -> bool:
    """Whether every link to a feed is sound, so that an unused one is a mistake of its own."""
    links = [tuple(budget.feeds) for budget in site.budgets.values()]
    names = [name for each in links for name in each]
    parents = [feed.parent for feed in site.feeds.values() if feed.parent is not None]
    return (
        site.budgets is not BLANK
        and all(map(is_valid, site.budgets.values()))
        and all(len(set(each)) == len(each) for each in links)
        and all(name in site.feeds for name in (*names, *parents))
    )


def _line_to_root(name: str, budgets: dict[str, Budget]) -> list[str]:
    line = [name]
    while len(line) <= MAX_DEPTH:
        parent = budgets[line[-1]].parent
        if parent is None or parent not in budgets or parent in line:
            break
        line.append(parent)
    return line


def _server_floors_w(site: Site) -> defaultdict[str | None, float]:
    """The worst draw that no cap can prevent, of the servers directly on each budget."""
    gpu_types = dict(site.gpu_types.items())
    floors_w: defaultdict[str | None, float] = defaultdict(float)
    for group in site.servers:
        if group.gpu_type in gpu_types and given(group.names):
            each_w = group.gpus * gpu_types[group.gpu_type].min_power_w + group.rest_max_power_w
            with suppress(ValueError):
                floors_w[group.budget] += measure_names(group.names).names * each_w
    return floors_w

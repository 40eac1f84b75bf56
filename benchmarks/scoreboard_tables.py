"""The scoreboard's results as Markdown. Every comparison is between runs of the same hall."""

from statistics import fmean

from benchmarks.scoreboard_runs import CALM, EVERYWHERE, PARTS, RESERVED
from coldaisle.drivers.sim.scenarios import SCENARIOS

_ENERGY, _MISSED = "total_energy_kwh", "slo_violation_rate"
_HOURS_A_YEAR, _TRIP_C = 8760, 32
_GRACE = 0.001
"""Where `static` itself breaks the miss budget, this much more than it misses is allowed."""


class Board:
    def __init__(self, results):
        self.results = results
        named = dict.fromkeys(key[0] for key in sorted(results))
        self.cases = [case for case in {**SCENARIOS, **named} if case in named]

    def halls(self, case, controller):
        return {key[2]: r for key, r in self.results.items() if key[:2] == (case, controller)}

    def values(self, case, controller, figure, scale=1):
        found = (result[figure] for result in self.halls(case, controller).values())
        return [scale * value for value in found if value is not None]

    def pairs(self, case, controller, other):
        theirs = self.halls(case, other)
        return [(r, theirs[h]) for h, r in self.halls(case, controller).items() if h in theirs]

    def saved_pct(self, case, controller, other, figure=_ENERGY):
        return [100 * (1 - a[figure] / b[figure]) for a, b in self.pairs(case, controller, other)]

    def late(self, case, controller):
        """In how many halls a pool, or the whole, missed more than it may."""

        def rates(result):
            return [result[_MISSED], *(pool[_MISSED] for pool in result["pools"].values())]

        return sum(
            any(
                own > max(ours["budget"], theirs + _GRACE)
                for own, theirs in zip(rates(ours), rates(static), strict=True)
            )
            for ours, static in self.pairs(case, controller, "static")
        )


def span(values, form):
    if not values:
        return "–"
    low, high = (format(value, "z" + form) for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def spread(values, form):
    """The mean, and the range if there is one."""
    extent = span(values, form)
    return f"{fmean(values):z{form}} ({extent})" if " " in extent else extent


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    text = (" | ".join(str(cell).replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join(f"| {line} |" for line in text) if rows else ""


def _named(name):
    return name if name == "coldaisle" or " " in name else f"`{name}`"


def energy(board):
    rivals = ("script", "static", "rules")
    rows = [
        [
            _named(case),
            len(board.halls(case, "coldaisle")),
            *(spread(board.saved_pct(case, "coldaisle", rival), ".1f") for rival in rivals),
        ]
        for case in board.cases
    ]
    return _table(["Scenario", "Halls", *(f"Saved against `{r}`, %" for r in rivals)], rows)


def misses(board):
    def cell(case, name):
        late = board.late(case, name)
        return span(board.values(case, name, _MISSED, 100), ".2f") + f" **({late})**" * (late > 0)

    names = EVERYWHERE[::-1]
    rows = [[_named(case), *(cell(case, name) for name in names)] for case in board.cases]
    return _table(["Missed, %", *map(_named, names)], rows)


def limits(board):
    figures = {
        "Throttled, GPU-s": ("throttle_gpu_s", 1, ",.0f"),
        "Over a budget, s": ("over_budget_s", 1, ",.0f"),
        "Lowered limit kept, %": ("limit_kept_share", 100, ".1f"),
        "Hottest inlet, °C": ("max_inlet_c", 1, ".0f"),
        "Over the inlet aim, s": ("over_inlet_s", 1, ",.0f"),
        "Under the dew floor, s": ("under_dew_floor_s", 1, ",.0f"),
        "Quality": ("quality", 1, ".3g"),
        "Training speed": ("opaque_speed", 1, ".2f"),
    }

    def eventful(case):
        runs = [r for name in EVERYWHERE for r in board.halls(case, name).values()]
        harms = ("throttle_gpu_s", "over_budget_s", "under_dew_floor_s")
        return any(
            any(map(r.get, harms)) or r["max_inlet_c"] > _TRIP_C or r["opaque_speed"] < 0.99
            for r in runs
        )

    rows = [
        [
            _named(case) * (name == "coldaisle"),
            _named(name),
            *(
                span(board.values(case, name, f, scale), form)
                for f, scale, form in figures.values()
            ),
        ]
        for case in filter(eventful, board.cases)
        for name in ("coldaisle", "script", "static")
    ]
    return _table(["Scenario", "Controller", *figures], rows)


def reserve(board):
    def over_static_k(case, name):
        pairs = board.pairs(case, name, "static")
        return span([a["max_inlet_c"] - b["max_inlet_c"] for a, b in pairs], ".1f")

    rows = [
        [
            _named(case),
            spread(board.saved_pct(case, "no-reserve", "coldaisle"), ".1f"),
            spread(board.saved_pct(case, "no-reserve", "script"), ".1f"),
            over_static_k(case, "coldaisle"),
            over_static_k(case, "no-reserve"),
        ]
        for case in RESERVED
        if board.halls(case, "no-reserve")
    ]
    saved = ("`no-reserve` saves against coldaisle, %", "Against `script`, %")
    return _table(["Scenario", *saved, "Hottest inlet over `static`'s, K", "`no-reserve`'s"], rows)


def plant(board):
    def row(hall, runs):
        def saved_pct(other, figure):
            return f"{100 * (1 - runs['coldaisle'][figure] / runs[other][figure]):z.1f}"

        return [
            hall,
            *(saved_pct(other, "cooling_energy_kwh") for other in ("script", "rules")),
            saved_pct("rules", "energy_cost_usd"),
            *(
                f"{runs['coldaisle'][figure]:{form}} ({runs[other][figure]:{form}})"
                for other, figure, form in (
                    ("script", "chiller_starts", ".0f"),
                    ("static", "max_inlet_c", ".1f"),
                )
            ),
        ]

    halls = {name: board.halls("chilled-water", name) for name in EVERYWHERE}
    complete = sorted(set.intersection(*map(set, halls.values())))
    rows = [row(hall, {name: halls[name][hall] for name in halls}) for hall in complete]
    header = ["`chilled-water`, hall", "Cooling energy saved against `script`, %"]
    header += ["Against `rules`, %", "Whole bill saved against `rules`, %"]
    return _table([*header, "Chiller starts (`script`'s)", "Hottest inlet (`static`'s), °C"], rows)


def oracle(board):
    rows = [
        [
            _named(case),
            spread(board.saved_pct(case, "oracle", "script"), ".1f"),
            spread(board.saved_pct(case, "oracle", "coldaisle"), ".1f"),
            span(board.values(case, "oracle", _MISSED, 100), ".2f"),
        ]
        for case in CALM
        if board.halls(case, "oracle")
    ]
    return _table(
        ["`oracle` in", "Saved against `script`, %", "Against coldaisle, %", "Missed, %"], rows
    )


def levers(board):
    halls = board.halls("day", PARTS[0])
    one = Board({key: result for key, result in board.results.items() if key[2] in halls})
    rows = [
        [
            _named(name),
            span(one.saved_pct("day", name, "static"), ".1f"),
            span(one.values("day", name, _MISSED, 100), ".2f"),
            span(one.values("day", name, "peak_hour_slo_violation_rate", 100), ".2f"),
        ]
        for name in (*PARTS, "script", "rules", "coldaisle", "oracle")
        if one.halls("day", name)
    ]
    where = f"`day`, hall {', '.join(map(str, halls))}"
    return _table([where, "Saved against `static`, %", "Missed, %", "In the peak hour, %"], rows)


def money(board):
    def yearly(result, figure):
        return result[figure] * _HOURS_A_YEAR / (result["gpus"] * result["hours"])

    rows = []
    for name in ("static", "script", "coldaisle"):
        pairs, runs = board.pairs("day", name, "static"), board.halls("day", name).values()
        saved = [yearly(b, "energy_cost_usd") - yearly(a, "energy_cost_usd") for a, b in pairs]
        cost, freed = ([yearly(r, f) for r in runs] for f in ("energy_cost_usd", "freed_gpu_hours"))
        rows += [[_named(name), *(spread(v, ",.0f") for v in (cost, saved, freed))]] * bool(runs)
    return _table(["`day`, for each GPU-year", "Energy, $", "Saved, $", "Hours freed"], rows)


def effort(board):
    results = board.results.values()
    minutes, stale = sum(r["cpu_s"] for r in results) / 60, sum(r["stale"] for r in results)
    text = f"These {len(results)} runs took {minutes:.0f} CPU-minutes."
    text += f" **{stale} of them were made by an earlier version of the code.**" * (stale > 0)
    return text if results else ""


SECTIONS = (energy, misses, limits, reserve, plant, levers, oracle, money, effort)


def with_sections(page, board):
    """The page, with each section that has results put between its markers."""
    for section in SECTIONS:
        start, end = f"<!-- {section.__name__} -->\n", f"<!-- /{section.__name__} -->"
        before, opened, rest = page.partition(start)
        _, closed, after = rest.partition(end)
        if not (opened and closed):
            raise ValueError(f"the markers {start.strip()} and {end} are missing")
        if text := section(board):
            page = f"{before}{start}\n{text}\n\n{end}{after}"
    return page

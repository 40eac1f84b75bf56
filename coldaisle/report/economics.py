"""The economics in every report, and the report of `coldaisle cost`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coldaisle.config.layout import Layout
from coldaisle.economics import words
from coldaisle.economics.frontier import Frontier, frontiers
from coldaisle.economics.quote import Quote
from coldaisle.report.page import Curve, Figure, Page, Part, Plot, Points, Table

_MOST_POOLS = 8
_FRONTIER = "Energy against latency"


def economics_sections(
    columns: Mapping[str, Mapping[str, Any]], layout: Layout | None
) -> dict[str, list[Part]]:
    """`columns` are figures of `models.cost`, with their `notes`, by heading."""
    notes = dict.fromkeys(note for one in columns.values() for note in one["notes"])
    meaning = (
        "Goodput counts the tokens of requests that kept their objective. A useful GPU-hour is "
        "one at work, so a slower clock raises utilisation: compare by the cost of tokens."
    )
    table = Table("Over the whole run", ("", *columns), words.rows(*columns.values()))
    return {
        "Economics": [table, " ".join([meaning, *notes])] if columns else [],
        _FRONTIER: list(_frontier_parts(layout)) if layout else [],
    }


def cost_page(quote: Quote, layout: Layout) -> Page:
    rows, shares = quote.rows(), np.linspace(min(quote.utilization, 0.2), 1, 81)
    owning = np.array([quote.at(share).usd_per_gpu_hour for share in shares], float)
    curves = [Curve("Owning", 100 * shares, owning)]
    if quote.rental:
        curves.append(Curve("Renting", 100 * shares, np.full(len(shares), quote.rental)))
    given = ", ".join(f"{k.replace('_', ' ')} {v:,g}" for k, v in quote if v is not None)
    at = f"at {quote.utilization:.0%} utilisation"
    return Page(
        title="What one GPU costs",
        badge="From the figures given: nothing was measured",
        subtitle=f"{given.capitalize()}.",
        figures=[Figure(label, text, at) for label, text in rows if label.startswith("Cost of")],
        verdict=[Points("Own or rent?", quote.verdict())],
        sections={
            "Cost": [
                Table("For one GPU", ("", ""), rows),
                Plot("Cost of a useful GPU-hour", "USD", "Utilisation (%)", curves),
            ],
            _FRONTIER: list(_frontier_parts(layout)),
        },
    )


def _frontier_parts(layout: Layout) -> Iterator[Part]:
    for number, one in zip(range(_MOST_POOLS), frontiers(layout), strict=False):
        if number == 0:
            yield (
                f"Modelled, not measured: one instance of the site {layout.site.name} in steady "
                f"state, with requests of {one.prompt_tokens:,.0f} prompt and "
                f"{one.output_tokens:,.0f} output tokens, without cooling. Along each clock's "
                "curve the load rises until the objective is at risk. No clock and load is both "
                "quicker and cheaper than a point on the frontier."
            )
        if one.keeps_objective.any():
            curves = [_curve("Frontier", one, one.best), *_clock_curves(one)]
            x_title = "Mean time per output token (ms)"
            yield Plot(f"Pool {one.pool}", "joules per output token", x_title, curves, log_y=True)
        else:
            yield f"Pool {one.pool} keeps its objective at no clock, by its model table."


def _clock_curves(one: Frontier) -> Iterator[Curve]:
    top = len(one.clock_mhz) - 1
    for row in (top, top // 2, 0):
        if one.keeps_objective[row].any():
            yield _curve(f"{one.clock_mhz[row, 0]:,.0f} MHz", one, (row, one.keeps_objective[row]))


def _curve(name: str, one: Frontier, points: tuple[Any, Any]) -> Curve:
    settings = zip(one.clock_mhz[points], one.tokens_per_s[points], strict=True)
    notes = [f"{mhz:,.0f} MHz, {rate:,.0f} tokens/s" for mhz, rate in settings]
    return Curve(name, 1e3 * one.tpot_s[points], one.joules_per_token[points], notes)

"""The summary of a replay, for a person to read."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from coldaisle.economics.words import rows as economics_rows
from coldaisle.replay import words
from coldaisle.replay.words import Result, number, span

_MOST_ROWS = 16


def print_summary(result: Result) -> None:
    console = Console()
    for section in (_overview, _decisions, _facility, _economics, _saving, _remarks):
        for part in section(result):
            console.print(part, soft_wrap=isinstance(part, Text))


def plain(text: str) -> Text:
    """Names come from logs, so neither markup nor a terminal's escape codes may act."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    first, *others = headings
    columns = (Column(plain(heading), justify="right") for heading in others)
    grid = Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    rows = list(rows)
    for row in rows[:_MOST_ROWS]:
        grid.add_row(*map(plain, row))
    if len(rows) > _MOST_ROWS:
        grid.caption = f"and {len(rows) - _MOST_ROWS:,} more: --json lists them all"
    yield grid


def _overview(result: Result) -> Iterator[RenderableType]:
    yield plain(f"Read {words.contents(result)}.")
    if "differing_decisions" in result:
        count, steps = result["differing_decisions"], result["steps"]
        yield plain(f"{count:,} of {steps:,} decisions differ from those in the journal.")
    if result["max_temp_c"] is not None:
        yield plain(f"The hottest core reached {result['max_temp_c']:.3g} °C.")
        yield plain(words.forecast(result))


def _decisions(result: Result) -> Iterator[RenderableType]:
    if reasons := result["gpu_seconds_by_reason"]:
        yield plain("\nWhat the controller would have done, by share of GPU time:")
        for reason, seconds in reasons.items():
            yield plain(f"  {seconds / sum(reasons.values()):6.1%}  {reason}")
        hottest = sorted(result["by_gpu"], key=lambda gpu: -(gpu["max_temp_c"] or 0))
        yield from table(
            ("GPU", "Peak °C", "Peak W", "Throttle in", "Capped", "Least W", "Least MHz"),
            (
                (
                    gpu["gpu"],
                    number(gpu["max_temp_c"]),
                    number(gpu["max_power_w"]),
                    span(gpu["least_time_to_throttle_s"]),
                    span(gpu["capped_s"] or None),
                    number(gpu["lowest_cap_w"]),
                    number(gpu["lowest_clock_mhz"]),
                )
                for gpu in hottest
            ),
        )
    for key, setting in result["settings"].items():
        yield plain(
            f"{key}: {setting['lowest']:g} to {setting['highest']:g} asked for "
            f"{setting['steps']:,} ×; last because: {setting['last_reason']}"
        )
    for event in result["events"][:_MOST_ROWS]:
        times = f" ({event['count']} times)" if event["count"] > 1 else ""
        yield plain(f"At {span(event['time_s'])}, {event['subject']}: {event['message']}{times}")


def _facility(result: Result) -> Iterator[RenderableType]:
    if result.get("series"):
        yield from table(*words.series_table(result))


def _economics(result: Result) -> Iterator[RenderableType]:
    if figures := result["economics"]:
        known = [row for row in economics_rows(figures) if row[1] != "unknown"]
        yield from table(("", "As recorded"), known)
        yield from map(plain, figures["notes"])


def _saving(result: Result) -> Iterator[RenderableType]:
    if saving := result["saving"]:
        yield plain(words.saving(saving))
        for line in words.what_ifs(saving):
            yield plain(f"  {line}")
    for sentence in result["missing_levers"]:
        yield plain(sentence)


def _remarks(result: Result) -> Iterator[RenderableType]:
    yield from map(plain, words.remarks(result))

"""The summary of a replay, for a person to read."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

_MOST_ROWS = 16
_Result = dict[str, Any]


def print_summary(result: _Result) -> None:
    console = Console()
    for section in (_overview, _decisions, _facility, _remarks):
        for part in section(result):
            console.print(part, soft_wrap=isinstance(part, Text))


def _text(words: str) -> Text:
    """Names come from logs, so neither markup nor a terminal's escape codes may act."""
    words = words.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", words))


def _span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"


def _number(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    first, *others = headings
    columns = (Column(_text(heading), justify="right") for heading in others)
    table = Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    rows = list(rows)
    for row in rows[:_MOST_ROWS]:
        table.add_row(*map(_text, row))
    if len(rows) > _MOST_ROWS:
        table.caption = f"and {len(rows) - _MOST_ROWS:,} more: --json lists them all"
    yield table


def _overview(result: _Result) -> Iterator[RenderableType]:
    gpus, series = result["gpus"], result.get("series", ())
    held = [f"{gpus:,} GPU{'s' * (gpus != 1)} ({result['samples']:,} samples)"] if gpus else []
    held += [f"{len(series):,} facility series"] if series else []
    start = f" from {result['start']}" if result.get("start") else ""
    what = " and ".join(held) or "no GPUs"
    yield _text(f"Read {what} over {_span(result['duration_s'])}{start}.")
    if "differing_decisions" in result:
        count, steps = result["differing_decisions"], result["steps"]
        yield _text(f"{count:,} of {steps:,} decisions differ from those in the journal.")
    if result["max_temp_c"] is not None:
        yield _text(f"The hottest core reached {result['max_temp_c']:.3g} °C.")
        error_k = result["forecast_rmse_30s_k"]
        yield _text(
            "The log is too short or too sparse to check the 30 s forecast."
            if error_k is None
            else f"Given the power, the 30 s temperature forecast was off by {error_k:.2f} K (RMS)."
        )


def _decisions(result: _Result) -> Iterator[RenderableType]:
    if reasons := result["gpu_seconds_by_reason"]:
        yield _text("\nWhat the controller would have done, by share of GPU time:")
        for reason, seconds in reasons.items():
            yield _text(f"  {seconds / sum(reasons.values()):6.1%}  {reason}")
        hottest = sorted(result["by_gpu"], key=lambda gpu: -(gpu["max_temp_c"] or 0))
        yield from _table(
            ("GPU", "Peak °C", "Peak W", "Throttle in", "Capped", "Least W", "Least MHz"),
            (
                (
                    gpu["gpu"],
                    _number(gpu["max_temp_c"]),
                    _number(gpu["max_power_w"]),
                    _span(gpu["least_time_to_throttle_s"]),
                    _span(gpu["capped_s"] or None),
                    _number(gpu["lowest_cap_w"]),
                    _number(gpu["lowest_clock_mhz"]),
                )
                for gpu in hottest
            ),
        )
    for key, setting in result["settings"].items():
        yield _text(
            f"{key}: {setting['lowest']:g} to {setting['highest']:g} asked for "
            f"{setting['steps']:,} ×; last because: {setting['last_reason']}"
        )
    for event in result["events"][:_MOST_ROWS]:
        times = f" ({event['count']} times)" if event["count"] > 1 else ""
        yield _text(f"At {_span(event['time_s'])}, {event['subject']}: {event['message']}{times}")


def _facility(result: _Result) -> Iterator[RenderableType]:
    if series := result.get("series"):
        yield from _table(
            ("Series", "Unit", "Lowest", "Mean", "Highest", "Samples", "Every"),
            (
                (
                    one["name"] + (f" ({one['target']})" if one["target"] else ""),
                    {"C": "°C", None: "?"}.get(one["unit"], one["unit"]),
                    *(_number(one[key], 1) for key in ("low", "mean", "high")),
                    _number(one["samples"]),
                    "change" if one["on_change"] else _span(one["period_s"]),
                )
                for one in series
            ),
        )


def _remarks(result: _Result) -> Iterator[RenderableType]:
    for file in result.get("files", ()):
        for skip in file["skipped"]:
            yield _text(
                f"Skipped in {file['path']}: {skip['rows']:,} row{'s' * (skip['rows'] > 1)} with "
                f"{skip['reason']} (first at line {skip['first_line']:,})"
            )
        for note in file["notes"]:
            yield _text(f"Note on {file['path']}: {note}")
    for note in result["notes"]:
        yield _text(f"Note: {note}")

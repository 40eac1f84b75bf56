"""The options that settle what a log leaves ambiguous, for `replay` and `calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from coldaisle.drivers.logs import LogOptions


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Reading the logs")


LogSite = Annotated[
    Path | None, typer.Option(help="A site file. By default, what the log itself shows.")
]
Columns = Annotated[str | None, _option("Their names, such as index,-,power.draw; - skips one.")]
Interval = Annotated[float | None, _option("Seconds between samples, for a log without times.")]
Timezone = Annotated[
    str | None, _option("The zone of times that name none, such as Europe/Berlin.")
]
DateOrder = Annotated[Literal["dmy", "mdy"] | None, _option("For dates such as 5/7/2026.")]
Decimal = Annotated[Literal["point", "comma"] | None, _option("For numbers such as 1,234.")]
Gpus = Annotated[int | None, _option("How many GPUs take turns in a log that names none.")]
Maps = Annotated[
    list[str] | None,
    _option(
        "What a column is: a role (inlet), a site-file key or a GPU field. Repeatable.",
        "--map",
        metavar="COLUMN=TARGET[:UNIT]",
    ),
]


def log_options(
    columns: Columns,
    interval: Interval,
    timezone: Timezone,
    date_order: DateOrder,
    decimal: Decimal,
    gpus: Gpus,
    maps: Maps,
) -> "LogOptions":
    from coldaisle.drivers.logs import ColumnMap, LogOptions

    names = tuple(name.strip() for name in columns.split(",")) if columns else ()
    mapped = tuple(map(ColumnMap.parse, maps or ()))
    return LogOptions(names, interval, timezone, date_order, decimal, gpus, mapped)

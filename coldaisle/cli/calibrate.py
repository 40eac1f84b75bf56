"""`coldaisle calibrate`, and the flags by which other commands take its file."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

ModelFile = Annotated[
    Path | None, typer.Option("--model", help="A model file from `coldaisle calibrate`.")
]
StepTest = Annotated[
    bool,
    typer.Option("--step-test", help="Step setpoints and clocks, zone by zone, for `calibrate`."),
]
_LOGS = "As for replay"


def calibrate(
    logs: Annotated[
        list[Path],
        typer.Argument(
            metavar="LOG...", help="GPU and facility logs or a journal; a benchmark table."
        ),
    ],
    config: Annotated[
        Path | None, typer.Option(help="A site file. By default, what the log itself shows.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The model file to write. Without it, only a report.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=VALUE",
            help="A benchmark table's model, hardware or tensor_parallel. Repeatable.",
        ),
    ] = None,
    pool: Annotated[
        str | None, typer.Option(help="The pool that a benchmark table describes.")
    ] = None,
    columns: Annotated[str | None, typer.Option(rich_help_panel=_LOGS)] = None,
    interval: Annotated[float | None, typer.Option(rich_help_panel=_LOGS)] = None,
    timezone: Annotated[str | None, typer.Option(rich_help_panel=_LOGS)] = None,
    date_order: Annotated[Literal["dmy", "mdy"] | None, typer.Option(rich_help_panel=_LOGS)] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, typer.Option(rich_help_panel=_LOGS)
    ] = None,
    gpus: Annotated[int | None, typer.Option(rich_help_panel=_LOGS)] = None,
    maps: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="COLUMN=TARGET[:UNIT]", rich_help_panel=_LOGS),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Fit the models to recorded logs, and say what the logs could not tell."""
    from rich.console import Console
    from rich.progress import Progress

    from coldaisle.calibration import run
    from coldaisle.calibration.text import describe
    from coldaisle.config.load import load_site
    from coldaisle.drivers.logs import ColumnMap, LogOptions
    from coldaisle.learned.model import model_text
    from coldaisle.logs import configure_logging
    from coldaisle.out_file import out_file

    configure_logging(as_json)
    names = tuple(name.strip() for name in columns.split(",")) if columns else ()
    mapped = tuple(map(ColumnMap.parse, maps or ()))
    options = LogOptions(names, interval, timezone, date_order, decimal, gpus, mapped)
    request = run.Request(logs, options, load_site(config) if config else None, where or (), pool)
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Calibrating", total=1)
    with out_file(out, [*logs, *filter(None, [config])]) if out else nullcontext() as file, bar:
        result = run.calibrate(request, lambda share: bar.update(task, completed=share))
        if file:
            file.write(model_text(result.model).encode())
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        kept = f"{sum(fit.kept for fit in result.fits)} of {len(result.fits)} fits kept"
        print(describe(result), f"{kept}, and {len(result.gpus):,} GPUs' own figures", sep="\n")

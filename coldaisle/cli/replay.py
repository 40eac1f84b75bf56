"""`coldaisle replay`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from coldaisle.cli.calibrate import ModelFile
from coldaisle.config.errors import InputError

_Text = str | None


def replay(
    logs: Annotated[
        list[Path],
        typer.Argument(metavar="LOG...", help="GPU and facility logs, or one journal."),
    ],
    config: Annotated[
        Path | None, typer.Option(help="A site file. By default, what the log itself shows.")
    ] = None,
    model: ModelFile = None,
    columns: Annotated[
        _Text,
        typer.Option(help="Such as timestamp,index,-,temperature.gpu,power.draw; - skips one."),
    ] = None,
    interval: Annotated[
        float | None, typer.Option(help="Seconds between samples, for a log without times.")
    ] = None,
    timezone: Annotated[
        _Text, typer.Option(help="The zone of times that name none, such as Europe/Berlin.")
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, typer.Option(help="For dates such as 5/7/2026.")
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, typer.Option(help="For numbers such as 1,234.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(help="How many GPUs take turns in a log that names none.")
    ] = None,
    maps: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="COLUMN=TARGET[:UNIT]",
            help="What a column is: a role (inlet), a site-file key or a GPU field. Repeatable.",
        ),
    ] = None,
    price: Annotated[float | None, typer.Option(help="USD per kWh.")] = None,
    carbon: Annotated[float | None, typer.Option(help="kg of CO2e per kWh.")] = None,
    capex: Annotated[float | None, typer.Option(help="USD for a GPU.")] = None,
    pue: Annotated[float | None, typer.Option(help="For cooling that has no meter.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write a CSV row per GPU and step.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML report.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run the controller over recorded logs, and say what it would have done."""
    from rich.console import Console
    from rich.progress import Progress

    from coldaisle.config.load import load_site
    from coldaisle.drivers.logs import ColumnMap, LogOptions
    from coldaisle.economics.quote import Prices
    from coldaisle.learned.model import read_model
    from coldaisle.logs import configure_logging
    from coldaisle.out_file import out_file
    from coldaisle.replay import run
    from coldaisle.replay.text import print_summary

    if out and report and out.resolve() == report.resolve():
        raise InputError(f"--out and --report are both {out}")
    configure_logging(as_json)
    options = LogOptions(
        columns=tuple(name.strip() for name in columns.split(",")) if columns else (),
        interval_s=interval,
        timezone=timezone,
        date_order=date_order,
        decimal=decimal,
        gpus=gpus,
        maps=tuple(map(ColumnMap.parse, maps or ())),
    )
    prices = Prices.of(capex=capex, price=price, carbon=carbon, pue=pue)
    site = prices.applied_to(load_site(config) if config else None)
    given = read_model(model) if model else None
    console = Console(stderr=True)
    bar = Progress(
        console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    task = bar.add_task("Reading", total=None)

    def show(stage: str, share: float | None) -> None:
        bar.update(task, description=stage, total=share and 1, completed=min(share or 0, 0.999))

    inputs = [*logs, *filter(None, [config, model])]
    with out_file(report, inputs, "--report") if report else nullcontext() as page, bar:
        recorder = None
        if page:
            from coldaisle.report.page import render
            from coldaisle.report.recorder import Recorder
            from coldaisle.report.replay import replay_page

            recorder = Recorder()
        with out_file(out, inputs) if out else nullcontext() as file:
            result = run.replay(logs, options, site, file, show, recorder, given)
        if page and recorder:
            page.write(render(replay_page(logs, result, recorder)))
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_summary(result)

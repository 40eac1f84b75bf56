"""`coldaisle check`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldaisle.cli.options import AsJson
from coldaisle.config.errors import InputError, RunError

if TYPE_CHECKING:
    from coldaisle.config.layout import Layout
    from coldaisle.drivers.probe import ProbeResult


def check(
    file: Annotated[Path | None, typer.Argument(help="The site file.", show_default=False)] = None,
    config: Annotated[Path | None, typer.Option(help="The site file, as an option.")] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Also read every point and GPU once. Writes nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Report every mistake in a site file, by key."""
    from coldaisle.config.layout import Layout
    from coldaisle.config.load import SiteError, load_site

    path = file or config
    if path is None or (file and config):
        raise InputError("name one site file: coldaisle check --config FILE")
    try:
        layout = Layout(load_site(path))
    except SiteError as error:
        if as_json:
            print(json.dumps({"ok": False, "mistakes": [m._asdict() for m in error.mistakes]}))
        raise
    counts = {
        "zones": len(layout.zones),
        "units": len(layout.units),
        "budgets": len(layout.budgets),
        "servers": len(layout.servers),
        "gpus": layout.gpu_count,
        "sensors": len(layout.sensors),
        "actuators": len(layout.actuators),
    }
    results = _probe(layout) if probe else []
    bad = sum(not result.ok for result in results)
    if as_json:
        probed = {"probe": [asdict(result) for result in results]} if probe else {}
        print(json.dumps({"ok": not bad, "mistakes": [], **counts, **probed}))
    else:
        print(f"{path} is valid ({', '.join(f'{name}: {n}' for name, n in counts.items())})")
        if probe:
            _print_table(results)
            print(f"{len(results) - bad} of {len(results)} are good. Values are in °C, W or %.")
    if bad:
        raise RunError(f"{bad} of {len(results)} readings are bad")


def _probe(layout: "Layout") -> "list[ProbeResult]":
    import asyncio

    from coldaisle.daemon.equipment import probe_all
    from coldaisle.logs import configure_logging

    configure_logging()
    return asyncio.run(probe_all(layout))


def _print_table(results: "list[ProbeResult]") -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headings = ("Key", "Raw", "Value", "Verdict", "Note")
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None)
    for result in sorted(results, key=lambda result: not result.ok):  # Bad ones stay in sight.
        value = "" if result.value is None else f"{result.value:.6g}"
        verdict = Text("ok", "green") if result.ok else Text("BAD", "bold red")
        table.add_row(Text(result.key), Text(result.raw), value, verdict, Text(result.note))
    # Piped output keeps a reading to a line, for grep.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)

"""`coldaisle simulate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldaisle.config.errors import InputError

if TYPE_CHECKING:
    from coldaisle.simulation.run import Outcome
    from coldaisle.simulation.setup import Setup


def simulate(
    config: Annotated[
        Path | None, typer.Option(help="A site file. The built-in hall by default.")
    ] = None,
    scenario: Annotated[
        str, typer.Option(help="Such as day, hot-hall, heat-wave or bad-sensors.")
    ] = "day",
    controllers: Annotated[str, typer.Option(help="Separated by commas.")] = "coldaisle,static",
    trace: Annotated[
        Path | None, typer.Option(help="Request sizes and bursts: Azure CSV or Mooncake JSONL.")
    ] = None,
    rates: Annotated[Path | None, typer.Option(help="A request-rate curve (CSV).")] = None,
    weather: Annotated[Path | None, typer.Option(help="Hourly weather (CSV).")] = None,
    gpus: Annotated[
        int | None, typer.Option(help="The built-in hall's size. 256 by default.")
    ] = None,
    hours: Annotated[float | None, typer.Option(help="The scenario's own by default.")] = None,
    seed: int = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare controllers in closed loop on a simulated hall."""
    from coldaisle.config.layout import Layout
    from coldaisle.config.load import load_site
    from coldaisle.drivers.sim.reference import reference_site
    from coldaisle.simulation.setup import Setup

    if config and gpus is not None:
        raise InputError("--gpus sizes the built-in hall; with --config, the site file does")
    site = load_site(config) if config else reference_site(256 if gpus is None else gpus, scenario)
    setup = Setup(site, scenario, seed, hours, trace, rates, weather)
    names = list(dict.fromkeys(name.strip().lower() for name in controllers.split(",")))
    outcomes = _run_all(setup, names)
    gpu_count, hours_run = Layout(site).gpu_count, outcomes[names[0]].hours
    if as_json:
        figures = {name: outcome.as_json() for name, outcome in outcomes.items()}
        about = {"scenario": scenario, "seed": seed, "gpus": gpu_count, "hours": hours_run}
        print(json.dumps(about | {"controllers": figures}, indent=2))
    else:
        _print_table(f"Simulated: {scenario}, {gpu_count:,} GPUs, {hours_run:g} h", outcomes)


def _run_all(setup: "Setup", names: list[str]) -> dict[str, "Outcome"]:
    from functools import partial

    from rich.console import Console
    from rich.progress import Progress, TaskID

    from coldaisle.drivers.sim.hall import Hall
    from coldaisle.simulation import run

    def show(task: TaskID, hall: Hall, _decision: object) -> None:
        progress.update(task, total=hall.duration_s, completed=hall.time_s)

    run.check_controllers(names)
    with Progress(console=Console(stderr=True), refresh_per_second=4) as progress:
        tasks = {name: progress.add_task(name, total=None) for name in names}
        return {name: run.simulate(setup, name, partial(show, tasks[name])) for name in names}


def _print_table(title: str, outcomes: dict[str, "Outcome"]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    rows = {
        "Total energy, kWh": ("total_energy_kwh", "{:,.1f}"),
        "Job energy (GPUs and cooling), kWh": ("job_energy_kwh", "{:,.1f}"),
        "Cooling energy, kWh": ("cooling_energy_kwh", "{:,.1f}"),
        "Requests": ("requests", "{:,}"),
        "Latency objective missed": ("slo_violation_rate", "{:.2%}"),
        "Throttling, GPU-seconds": ("throttle_gpu_s", "{:,.0f}"),
        "Over a power budget, s": ("over_budget_s", "{:,.0f}"),
        "Peak row power, kW": ("peak_row_kw", "{:,.1f}"),
        "Hottest GPU, °C": ("max_gpu_temp_c", "{:.1f}"),
        "Hottest inlet, °C": ("max_inlet_c", "{:.1f}"),
        "Setpoint writes": ("setpoint_writes", "{:,}"),
    }
    table = Table("", *(Column(name, justify="right") for name in outcomes), title=title)
    static = outcomes.get("static")
    for label, (key, form) in rows.items():
        cells = []
        for outcome in outcomes.values():
            value = getattr(outcome.totals, key)
            base = getattr(static.totals, key) if static and static is not outcome else 0
            change = f" ({value / base - 1:+.1%})" if base and key.endswith("_kwh") else ""
            cells.append(form.format(value) + change)
        table.add_row(label, *cells)
    Console().print(table)

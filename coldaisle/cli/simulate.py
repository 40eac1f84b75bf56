"""`coldaisle simulate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldaisle.cli.calibrate import ModelFile, StepTest
from coldaisle.config.errors import InputError

if TYPE_CHECKING:
    from coldaisle.config.layout import Layout
    from coldaisle.report.simulation import Recorder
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
    model: ModelFile = None,
    step_test: StepTest = False,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML report.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare controllers in closed loop on a simulated hall."""
    from coldaisle.calibration.model import read_model
    from coldaisle.calibration.use import overlay
    from coldaisle.config.layout import Layout
    from coldaisle.config.load import load_site
    from coldaisle.drivers.sim.reference import reference_site
    from coldaisle.levers import missing_levers
    from coldaisle.logs import configure_logging
    from coldaisle.simulation.setup import Setup

    configure_logging(as_json)
    if config and gpus is not None:
        raise InputError("--gpus sizes the built-in hall; with --config, the site file does")
    site = load_site(config) if config else reference_site(256 if gpus is None else gpus, scenario)
    given = read_model(model) if model else None
    site = overlay(site, given)
    setup = Setup(site, scenario, seed, hours, trace, rates, weather, given, step_test)
    names = list(dict.fromkeys(name.strip().lower() for name in controllers.split(",")))
    layout = Layout(site)
    _check_scenario(scenario, layout)
    lacking, title = missing_levers(layout), f"Simulated: {scenario}, {layout.gpu_count:,} GPUs"
    if report:
        inputs = [path for path in (config, model, trace, rates, weather) if path]
        outcomes = _run_and_report(setup, names, report, inputs, title, lacking)
    else:
        outcomes = _run_all(setup, names, {})
    gpu_count, hours_run = layout.gpu_count, outcomes[names[0]].hours
    if as_json:
        figures = {name: outcome.as_json() for name, outcome in outcomes.items()}
        about = {"scenario": scenario, "seed": seed, "gpus": gpu_count, "hours": hours_run}
        print(json.dumps(about | {"controllers": figures, "missing_levers": lacking}, indent=2))
    else:
        _print_table(f"{title}, {hours_run:g} h", outcomes)
        for sentence in lacking:
            print(sentence)


def _check_scenario(scenario: str, layout: "Layout") -> None:
    """A scenario with nothing to act on would be a calm day under another name."""
    cooled = scenario in ("hot-hall", "heat-wave", "cooling-failure", "return-air")
    if cooled and not layout.units:
        raise InputError(f"--scenario: {scenario} disturbs cooling units, and this site has none")
    if scenario == "power-failure" and not layout.budgets:
        raise InputError(f"--scenario: {scenario} cuts power budgets, and this site has none")


def _run_and_report(
    setup: "Setup", names: list[str], path: Path, inputs: list[Path], title: str, lacking: list[str]
) -> dict[str, "Outcome"]:
    from coldaisle.replay.out import out_file
    from coldaisle.report.page import render
    from coldaisle.report.simulation import Recorder, simulation_page

    recorders = {name: Recorder(setup.site.control.period_s) for name in names}
    with out_file(path, inputs, "--report") as file:
        outcomes = _run_all(setup, names, recorders)
        title = f"{title}, {outcomes[names[0]].hours:g} h, seed {setup.seed}"
        file.write(render(simulation_page(title, outcomes, recorders, _rows(outcomes), lacking)))
    return outcomes


def _run_all(
    setup: "Setup", names: list[str], recorders: dict[str, "Recorder"]
) -> dict[str, "Outcome"]:
    import multiprocessing
    from functools import partial

    from rich.console import Console
    from rich.progress import Progress

    from coldaisle.drivers.sim.hall import Hall
    from coldaisle.simulation import run

    def show(name: str, hall: Hall, _decision: object) -> None:
        progress.update(tasks[name], total=hall.duration_s, completed=hall.time_s)
        if recorders:
            recorders[name].watch(hall)

    run.check_controllers(names)
    with Progress(console=Console(stderr=True), refresh_per_second=4) as progress:
        tasks = {name: progress.add_task(name, total=None) for name in names}
        outcomes: dict[str, Outcome] = {}
        # A second process takes seconds to start, and cannot feed a report's recorders.
        if len(names) > 1 and not recorders and (setup.hours is None or setup.hours >= 6):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                others = {name: pool.apply_async(run.simulate, (setup, name)) for name in names[1:]}
                outcomes[names[0]] = run.simulate(setup, names[0], partial(show, names[0]))
                for name, job in others.items():
                    outcomes[name] = job.get()
                    progress.update(tasks[name], total=1, completed=1)
            return outcomes
        return {name: run.simulate(setup, name, partial(show, name)) for name in names}


def _print_table(title: str, outcomes: dict[str, "Outcome"]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table("", *(Column(name, justify="right") for name in outcomes), title=title)
    for row in _rows(outcomes):
        table.add_row(*map(Text, row))
    Console().print(table)


def _rows(outcomes: dict[str, "Outcome"]) -> list[list[str]]:
    rows = {
        "Total energy, kWh": ("total_energy_kwh", "{:,.2f}"),
        "Job energy (GPUs and cooling), kWh": ("job_energy_kwh", "{:,.2f}"),
        "Cooling energy, kWh": ("cooling_energy_kwh", "{:,.2f}"),
        "Requests": ("requests", "{:,}"),
        "Latency objective missed": ("slo_violation_rate", "{:.2%}"),
        "Throttling, GPU-seconds": ("throttle_gpu_s", "{:,.0f}"),
        "Over a power budget, s": ("over_budget_s", "{:,.0f}"),
        "Peak row power, kW": ("peak_row_kw", "{:,.1f}"),
        "Hottest GPU, °C": ("max_gpu_temp_c", "{:.1f}"),
        "Hottest inlet, °C": ("max_inlet_c", "{:.1f}"),
        "Setpoint writes": ("setpoint_writes", "{:,}"),
    }
    for label, key in (
        ("Quality of the tokens", "quality"),
        ("Speed of opaque work", "opaque_speed"),
    ):
        if any(getattr(outcome.totals, key) < 0.9995 for outcome in outcomes.values()):
            rows[label] = (key, "{:.3f}")
    table, static = [], outcomes.get("static")
    for label, (key, form) in rows.items():
        cells = []
        for outcome in outcomes.values():
            value = getattr(outcome.totals, key)
            base = getattr(static.totals, key) if static and static is not outcome else 0
            change = f" ({value / base - 1:+.1%})" if base and key.endswith("_kwh") else ""
            cells.append(form.format(value) + change)
        table.append([label, *cells])
    pools = next(iter(outcomes.values())).totals.pools
    for pool in pools if len(pools) > 1 else ():
        missed = (outcome.totals.pools[pool].slo_violation_rate for outcome in outcomes.values())
        table.append([f"Missed in pool {pool}", *map("{:.2%}".format, missed)])
    return table

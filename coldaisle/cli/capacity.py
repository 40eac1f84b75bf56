"""`coldaisle capacity`."""

import json
from typing import Annotated

import typer

from coldaisle.cli.options import AsJson, HallFile, Seed, TraceFile
from coldaisle.config.errors import InputError

_LEAST_HOURS, _MOST_HOURS = 0.1, 24.0


def capacity(
    config: HallFile = None,
    trace: TraceFile = None,
    seed: Seed = 0,
    hours: Annotated[
        float, typer.Option(help="The span that is judged. A shorter one is centred on the peak.")
    ] = _MOST_HOURS,
    as_json: AsJson = False,
) -> None:
    """Find how many servers a site's power and cooling can carry. It takes minutes."""
    if not _LEAST_HOURS <= hours <= _MOST_HOURS:
        raise InputError(f"--hours: {hours:g} is not from {_LEAST_HOURS} to {_MOST_HOURS:g}")

    from coldaisle.capacity.growth import Growth
    from coldaisle.capacity.study import Study
    from coldaisle.capacity.text import print_study
    from coldaisle.config.layout import Layout
    from coldaisle.config.load import load_site
    from coldaisle.drivers.sim.reference import reference_site
    from coldaisle.levers import missing_levers
    from coldaisle.workers import workers

    site = load_site(config) if config else reference_site()
    growth, lacking = Growth(site), missing_levers(Layout(site))
    with workers() as run:
        study = Study(growth, run, hours, seed, trace).as_json()
    if as_json:
        print(json.dumps(study | {"missing_levers": lacking}, indent=2))
    else:
        print_study(study)
        for sentence in lacking:
            print(sentence)

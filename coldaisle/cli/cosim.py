"""`coldaisle cosim`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.options import ModelFile


def cosim(
    config: Annotated[Path, typer.Option(help="A site file. Its points may be left as {}.")],
    model: ModelFile = None,
) -> None:
    """Control an outside plant: one JSON line of readings in, one of commands out."""
    from coldaisle.config.layout import Layout
    from coldaisle.cosim.site import load_cosim_site
    from coldaisle.learned.model import read_model
    from coldaisle.learned.use import overlay
    from coldaisle.logs import configure_logging

    configure_logging(False)
    given = read_model(model) if model else None
    layout = Layout(overlay(load_cosim_site(config), given))

    from coldaisle.cosim.lockstep import answers

    for answer in answers(layout, sys.stdin.buffer, given):
        print(answer, flush=True)

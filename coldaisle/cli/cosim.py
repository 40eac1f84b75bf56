"""`coldaisle cosim`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def cosim(
    config: Annotated[Path, typer.Option(help="A site file. Its points may be left as {}.")],
) -> None:
    """Control an outside plant: one JSON line of readings in, one of commands out."""
    from coldaisle.config.layout import Layout
    from coldaisle.cosim.lockstep import answers
    from coldaisle.cosim.site import load_cosim_site

    for answer in answers(Layout(load_cosim_site(config)), sys.stdin.buffer):
        print(answer, flush=True)

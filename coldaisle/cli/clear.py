"""`coldaisle clear`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.options import AsJson, SiteFile, StateDir, Why, find_state_dir
from coldaisle.cli.orders import Answer, conclude, give, leave, on_disk, standing


def clear(
    trip: Annotated[
        str | None, typer.Argument(help="The trip to clear, or '*' for all.", show_default=False)
    ] = None,
    why: Why = "",
    config: SiteFile = None,
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """List the latched trips, or clear one whose cause is gone."""
    folder = find_state_dir(config, state_dir)
    if trip is None:
        answer = standing(folder)
    else:
        answer = give(folder, "clear", why, trip=trip) or _clear_on_disk(folder, trip, why)
    conclude(answer, answer["trips"] or ["No trip is latched."], as_json)


def _clear_on_disk(folder: Path, trip: str, why: str) -> Answer:
    """A trip whose cause remains latches again at the next start."""
    from coldaisle.daemon.stopped import read_standing

    before = read_standing(folder)
    before.check_trip(trip)
    if not before.trips:
        return on_disk(folder)
    trips = tuple(name for name in before.trips if trip not in (name, "*"))
    return leave(folder, why, ("clear", trip, "cleared"), lambda s, _: replace(s, trips=trips))

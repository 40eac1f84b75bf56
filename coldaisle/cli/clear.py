"""`coldaisle clear`."""

from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.release import SiteFile, StateDir, find_state_dir
from coldaisle.config.errors import RunError


def clear(
    trip: Annotated[
        str | None, typer.Argument(help="The trip to clear, or '*' for all.", show_default=False)
    ] = None,
    config: SiteFile = None,
    state_dir: StateDir = None,
) -> None:
    """List the latched trips, or clear one whose cause is gone."""
    import asyncio

    from coldaisle.daemon.control import ask_trips

    folder = find_state_dir(config, state_dir)
    trips = asyncio.run(ask_trips(folder, trip))
    if trips is None:
        trips = _clear_on_disk(folder, trip)
    if trip in trips or (trip == "*" and trips):
        raise RunError(f"still latched, because the cause is still there: {', '.join(trips)}")
    print("\n".join(trips) or "No trip is latched.")


def _clear_on_disk(folder: Path, trip: str | None) -> tuple[str, ...]:
    """With no gateway running. A trip whose cause remains latches again at the next start."""
    from coldaisle.daemon.control import check_trip
    from coldaisle.daemon.state import State, has_state

    if not has_state(folder):
        check_trip(trip or "*", ())
        return ()
    with State(folder) as state:
        if trip is not None:
            check_trip(trip, state.trips)
            try:
                state.keep_trips(name for name in state.trips if trip not in (name, "*"))
            except OSError as error:
                raise RunError(f"cannot save the trips in {folder}: {error}") from None
        return state.trips

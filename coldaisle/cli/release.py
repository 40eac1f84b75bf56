"""`coldaisle release`."""

from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.run import JsonLogs
from coldaisle.config.errors import InputError, RunError

SiteFile = Annotated[Path | None, typer.Option(help="The site file. Only its state_dir is used.")]
StateDir = Annotated[Path | None, typer.Option(help="The state directory, instead of --config.")]


def release(
    config: SiteFile = None,
    state_dir: StateDir = None,
    unless_led: Annotated[
        bool, typer.Option("--unless-led", help="Exit with 0, not 1, if another gateway leads.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Do not ask etcd. Stop every gateway of the hall first.")
    ] = False,
    json_logs: JsonLogs = False,
) -> None:
    """Hand back all that a stopped or crashed gateway still holds."""
    import asyncio

    from coldaisle.daemon.hand_back import release_state
    from coldaisle.daemon.state import has_state
    from coldaisle.logs import configure_logging

    configure_logging(json_logs)
    folder = find_state_dir(config, state_dir)
    if not has_state(folder):
        print(f"Nothing to hand back: {folder} holds no record.")
    elif (leader := asyncio.run(release_state(folder, force))) is None:
        print(f"Nothing is held now, by the record in {folder}.")
    elif unless_led:
        print(f"Nothing was touched: {leader!r} leads.")
    else:
        raise RunError(f"nothing was touched, since {leader!r} leads: stop that gateway first")


def find_state_dir(config: Path | None, state_dir: Path | None) -> Path:
    from coldaisle.config.load import state_dir_of

    if state_dir and not config:
        if not state_dir.is_dir():
            raise InputError(f"--state-dir: {state_dir} is not a directory")
        return state_dir
    if state_dir or not config:
        raise InputError("give either --config FILE or --state-dir DIR")
    try:
        return state_dir_of(config)
    except InputError as error:
        raise InputError(f"{error}\n--state-dir DIR works without the site file") from None

"""`coldaisle release`."""

from typing import Annotated

import typer

from coldaisle.cli.options import JsonLogs, SiteFile, StateDir, find_state_dir
from coldaisle.config.errors import RunError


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

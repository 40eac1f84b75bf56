"""Handing back with no gateway running. Nothing here imports the controller."""

from pathlib import Path

from coldaisle.config.errors import RunError
from coldaisle.config.site import Site
from coldaisle.daemon.equipment import release_all
from coldaisle.daemon.state import State


async def release_state(folder: Path) -> None:
    """Raises RunError if a gateway is running there, or if anything stays held."""
    with State(folder) as state:
        # The site supplies only the credentials for the agents; the record has all the rest.
        site = (state.site or Site()).model_copy(update={"state_dir": folder})
        if left := await release_all(site, state.record):
            raise RunError(not_handed_back(left))


def not_handed_back(left: list[str]) -> str:
    lines = "".join(f"\n  {problem}" for problem in left)
    return f"these could not be handed back; `coldaisle release` tries again:{lines}"

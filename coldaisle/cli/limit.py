"""`coldaisle limit`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.release import SiteFile, StateDir, find_state_dir
from coldaisle.config.errors import InputError, RunError

_KEY_HELP = "budgets.NAME for power, or zones.NAME for the heat that its cooling can remove."
_MOST_KW = 2e6


def limit(
    key: Annotated[str | None, typer.Argument(help=_KEY_HELP, show_default=False)] = None,
    kw: Annotated[float | None, typer.Argument(help="In kW.", show_default=False)] = None,
    lift: Annotated[bool, typer.Option("--lift", help="Lift the limit on KEY.")] = False,
    config: SiteFile = None,
    state_dir: StateDir = None,
) -> None:
    """List the operators' limits on power and heat, or set or lift one on the running gateway."""
    import asyncio

    from coldaisle.daemon.control import ask_limits

    if (key is not None) != lift + (kw is not None):
        raise InputError("give KEY KW to set a limit, KEY --lift to lift it, or neither to list")
    if kw is not None and not 0 <= kw <= _MOST_KW:
        raise InputError(f"KW: {kw:g} is not between 0 and {_MOST_KW:,.0f}")
    folder = find_state_dir(config, state_dir)
    answer = asyncio.run(ask_limits(folder, key, math.inf if kw is None else kw * 1e3))
    if answer is None and kw is not None:
        raise RunError(f"no gateway is running on {folder}, so nothing would keep to this limit")
    lines, problem = answer or (_lift_on_disk(folder, key), "")
    print("\n".join(lines) or "No limit is set.")
    if problem:
        raise RunError(problem)


def _lift_on_disk(folder: Path, key: str | None) -> list[str]:
    from coldaisle.daemon.control import check_limit
    from coldaisle.daemon.state import State, has_state

    if not has_state(folder):
        check_limit(key, ())
        return []
    with State(folder) as state:
        check_limit(key, state.limits)
        try:
            state.keep_limits(kept for kept in state.limits if kept.key != key)
        except OSError as error:
            raise RunError(f"cannot save the limits in {folder}: {error}") from None
        return [f"{k.key}: {k.watts / 1e3:g} kW, once a gateway runs" for k in state.limits]

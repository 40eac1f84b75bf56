"""`coldaisle limit`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.options import AsJson, SiteFile, StateDir, Why, find_state_dir
from coldaisle.cli.orders import Answer, conclude, give, leave, standing
from coldaisle.config.errors import InputError, RunError
from coldaisle.web.text import limit_line

_KEY_HELP = "budgets.NAME for power, or zones.NAME for the heat that its cooling can remove."


def limit(
    key: Annotated[str | None, typer.Argument(help=_KEY_HELP, show_default=False)] = None,
    kw: Annotated[float | None, typer.Argument(help="In kW.", show_default=False)] = None,
    lift: Annotated[bool, typer.Option("--lift", help="Lift the limit on KEY.")] = False,
    why: Why = "",
    config: SiteFile = None,
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """List the operators' limits on power and heat, or set or lift one on the running gateway."""
    from coldaisle.web.standing import MOST_KW

    if (key is not None) != lift + (kw is not None):
        raise InputError("give KEY KW to set a limit, KEY --lift to lift it, or neither to list")
    if kw is not None and not 0 <= kw <= MOST_KW:
        raise InputError(f"KW: {kw:g} is not between 0 and {MOST_KW:,.0f}")
    folder = find_state_dir(config, state_dir)
    answer: Answer | None
    if key is None:
        answer = standing(folder)
    elif lift:
        answer = give(folder, "lift", why, key=key) or _lift_on_disk(folder, key, why)
    elif (answer := give(folder, "limit", why, key=key, kw=kw)) is None:
        raise RunError(f"no gateway is running on {folder}, so nothing would keep to this limit")
    later = ", once a gateway runs" * (answer["mode"] == "stopped")
    lines = [limit_line(kept) + later for kept in answer["limits"]]
    conclude(answer, lines or ["No limit is set."], as_json)


def _lift_on_disk(folder: Path, key: str, why: str) -> Answer:
    from coldaisle.daemon.stopped import read_standing

    before = read_standing(folder)
    before.check_limit(key)
    limits = tuple(kept for kept in before.limits if kept.key != key)
    return leave(folder, why, ("lift", key, "lifted"), lambda s, _: replace(s, limits=limits))

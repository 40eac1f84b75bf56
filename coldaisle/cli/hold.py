"""`coldaisle hold` and `coldaisle resume`."""

import time
from dataclasses import replace
from pathlib import Path

from coldaisle.cli.options import AsJson, SiteFile, StateDir, Why, find_state_dir
from coldaisle.cli.orders import Answer, conclude, give, leave
from coldaisle.config.errors import RunError
from coldaisle.web.text import hold_line

_RESUMED = {
    "active": "Not held: the gateway is active.",
    "shadow": "Not held. The gateway runs in shadow, so it still writes nothing.",
    "stopped": "Not held. No gateway is running.",
    "held": "Held again, by a later order.",
    "standby": "Not held, but this gateway no longer leads.",
}


def hold(
    why: Why = "", config: SiteFile = None, state_dir: StateDir = None, as_json: AsJson = False
) -> None:
    """Hand everything back, and write nothing until `resume`, even after a restart."""
    folder = find_state_dir(config, state_dir)
    answer = give(folder, "hold", why) or _hold_on_disk(folder, why)
    lines = [hold_line(answer["hold"])] if answer["hold"] else ["Resumed, by a later order."]
    if answer["hold"] and not answer["problems"]:
        lines.append("Everything is handed back. Until `coldaisle resume`, trips and power")
        lines.append("limits are reported but not acted on.")
    conclude(answer, lines, as_json)


def resume(
    why: Why = "", config: SiteFile = None, state_dir: StateDir = None, as_json: AsJson = False
) -> None:
    """End a hold. Control starts again from the values that it finds."""
    folder = find_state_dir(config, state_dir)
    entry = "resume", "gateway", "resumed"
    answer = give(folder, "resume", why) or leave(
        folder, why, entry, lambda kept, _: replace(kept, hold=None)
    )
    conclude(answer, [_RESUMED[answer["mode"]]], as_json)


def _hold_on_disk(folder: Path, why: str) -> Answer:
    """A gateway that crashed may have left things held, so this is also a `release`."""
    import asyncio

    from coldaisle.daemon.hand_back import release_state
    from coldaisle.logs import configure_logging
    from coldaisle.web.standing import Hold

    answer = leave(
        folder,
        why,
        ("hold", "gateway", "held"),
        lambda kept, by: replace(kept, hold=kept.hold or Hold(time.time(), by.who, by.why)),
    )
    configure_logging()
    try:
        asyncio.run(release_state(folder))
    except RunError as error:
        answer["problems"] += str(error).splitlines()
    return answer

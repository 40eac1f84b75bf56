"""Node weights as commands for `scontrol`, which takes the lowest weight first."""

import re
from collections.abc import Mapping

from coldaisle.config.errors import InputError

# To scontrol, a space or = starts another setting, a comma or [ more nodes, and ALL every node.
_ONE_NODE = re.compile(r"(?!all$)[a-z0-9][a-z0-9._-]*", re.IGNORECASE | re.ASCII)


def scontrol_commands(weights: Mapping[str, int]) -> str:
    for name in weights:
        if not _ONE_NODE.fullmatch(name):
            raise InputError(
                f"servers: Slurm would not take {name[:100]!r} as one node's name; "
                "leave it out with --among"
            )
    return "".join(f"update NodeName={name} Weight={weight}\n" for name, weight in weights.items())

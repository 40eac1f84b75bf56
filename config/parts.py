"""The parts of a site that can be held for maintenance, and what each hold covers."""

import difflib
from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.base.arrays import Bools, spread
from coldaisle.base.errors import InputError
from coldaisle.config.layout import Layout


def part_keys(layout: Layout) -> list[str]:
    tables = {"zones": layout.zones, "budgets": layout.budgets, "pools": layout.pools}
    return [*layout.equipment, *(f"{t}.{name}" for t, names in tables.items() for name in names)]


def check_part(layout: Layout, key: str) -> None:
    if key not in (keys := part_keys(layout)):
        nearest = ", ".join(difflib.get_close_matches(key[:256], keys, 5, 0)) or "none"
        raise InputError(f"the site has no unit, zone, budget or pool {key!r}; nearest: {nearest}")


@dataclass(frozen=True)
class HeldParts:
    """A zone's hold covers its units and its GPUs. A budget's or a pool's covers its GPUs."""

    keys: tuple[str, ...]
    units: Bools
    """Those held by name, which may be switched off at any moment."""
    actuators: Bools
    gpus: Bools
    instances: Bools

    @classmethod
    def of(cls, layout: Layout, keys: tuple[str, ...] = ()) -> Self:
        def named(table: str, names: tuple[str, ...]) -> Bools:
            return np.array([f"{table}.{name}" in keys for name in names], bool)

        zones, budgets = named("zones", layout.zones), named("budgets", layout.budgets)
        servers = np.zeros(len(layout.servers), bool)
        for held, owner in (
            (zones, layout.server_zone),
            (zones, layout.server_loop),
            *((budgets, level) for level in layout.budget_levels),
        ):
            servers |= np.append(held, False)[owner]
        # An instance's GPUs work in lockstep, so it is held whole.
        instances = named("pools", layout.pools)[layout.instance_pool]
        gpus = servers[layout.gpu_server]
        instances |= np.isin(np.arange(len(instances)), layout.gpu_instance[gpus])
        gpus |= spread(instances.astype(float), layout.gpu_instance) > 0
        actuators = [
            a.owner in keys or (a.owner != "plant" and zones[list(a.zones)].any())
            for a in layout.actuators
        ]
        return cls(keys, named("units", layout.units), np.array(actuators, bool), gpus, instances)

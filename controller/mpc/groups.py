"""The planner's coarse view of a hall: groups of like GPUs, and zones that share a setpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints, group_sum, spread
from coldaisle.config.actuators import PLANT_KINDS
from coldaisle.config.layout import Layout


def joined(count: int, links: Iterable[Sequence[int]]) -> Ints:
    """Numbers the sets that `count` things form, when those in each link belong together."""
    label = np.arange(count)
    for link in links:
        if len(link) > 1:
            linked = label[list(link)]
            label[np.isin(label, linked)] = linked.min()
    return np.unique(label, return_inverse=True)[1]


@dataclass(frozen=True)
class Groups:
    of_gpu: Ints
    size: Floats
    """For each group, as are all down to `budgets`."""
    first_gpu: Ints
    zone: Ints
    """What cools its GPUs: its `loop` if it has one, else its `air_zone`."""
    air_zone: Ints
    loop: Ints
    liquid_share: Floats
    rest_w: Floats
    pool: Ints
    instances: Floats
    """One that spans groups counts in each by its GPUs there."""
    budgets: Ints
    """A row for each level of the power tree."""
    zone_team: Ints
    """For each zone. Zones whose units share a setpoint are one team."""
    teams: int
    zone_has_servers: Bools
    zone_on_water: Bools

    @classmethod
    def of(cls, layout: Layout, of_gpu: Ints | None = None) -> Self:
        """`of_gpu` numbers finer groups than need be."""
        pool = np.append(layout.instance_pool, -1)[layout.gpu_instance]
        each = spread(1 / np.bincount(layout.gpu_instance + 1)[1:], layout.gpu_instance, 0.0)
        if of_gpu is None:
            kinds: dict[tuple[object, ...], int] = {}
            keys = (
                (g.zone, g.loop, g.liquid_share, g.budget, g.gpu_type, g.pool, g.priority)
                for g in (server.group for server in layout.servers)
            )
            of_server = [kinds.setdefault(key, len(kinds)) for key in keys]
            kind = np.array(of_server, np.int64)[layout.gpu_server]
            of_gpu = np.unique(kind * (len(layout.pools) + 1) + pool, return_inverse=True)[1]
        _, first_gpu, size = np.unique(of_gpu, return_index=True, return_counts=True)
        server, levels = layout.gpu_server[first_gpu], layout.budget_levels
        rest_w = layout.server_rest_w / np.bincount(layout.gpu_server)
        shared = (a.zones for a in layout.actuators if a.kind not in PLANT_KINDS)
        zone_team = joined(len(layout.zones), shared)
        return cls(
            of_gpu=of_gpu,
            size=size.astype(float),
            first_gpu=first_gpu,
            zone=layout.gpu_zone[first_gpu],
            air_zone=layout.server_zone[server],
            loop=layout.server_loop[server],
            liquid_share=layout.server_liquid_share[server],
            rest_w=group_sum(rest_w[layout.gpu_server], of_gpu, len(size)),
            pool=pool[first_gpu],
            instances=group_sum(each, of_gpu, len(size)),
            budgets=np.array([at[server] for at in levels], int).reshape(len(levels), len(size)),
            zone_team=zone_team,
            teams=int(zone_team.max(initial=-1)) + 1,
            zone_has_servers=layout.heat_by_zone(np.ones(len(layout.servers))) > 0,
            zone_on_water=layout.zone_on_water,
        )

    @property
    def count(self) -> int:
        return len(self.size)

    def total(self, gpu_values: Floats) -> Floats:
        return group_sum(gpu_values, self.of_gpu, self.count)

    def mean(self, gpu_values: Floats) -> Floats:
        return self.total(gpu_values) / self.size

    def by_pool(self, group_values: Floats, pools: int) -> Floats:
        """The total over each pool's instances."""
        return group_sum(group_values * self.instances, self.pool, pools)

    def nearly_lowest(self, gpu_values: Floats, share: float) -> Ints:
        """The GPU of each group that has `share` of the group below it. NaN ranks last."""
        first = np.cumsum(self.size) - self.size
        return np.lexsort((gpu_values, self.of_gpu))[(first + share * self.size).astype(np.int64)]

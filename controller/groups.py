"""The planner's coarse view of a hall: groups of like GPUs, and zones that share a setpoint."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.config.arrays import Floats, Ints, group_sum
from coldaisle.config.layout import Layout


@dataclass(frozen=True)
class Groups:
    of_gpu: Ints
    size: Floats
    """For each group, as are `first_gpu`, `zone` and `in_budget`."""
    first_gpu: Ints
    zone: Ints
    in_budget: Floats
    """One row for each budget: 1 where the group draws on it."""
    zone_team: Ints
    """For each zone. Zones whose units share a setpoint are one team."""
    teams: int

    @classmethod
    def of(cls, layout: Layout) -> Self:
        kinds: dict[tuple[object, ...], int] = {}
        of_server = [
            kinds.setdefault((g.zone, g.budget, g.gpu_type, g.pool, g.priority), len(kinds))
            for g in (server.group for server in layout.servers)
        ]
        of_gpu = np.array(of_server, np.int64)[layout.gpu_server]
        _, first_gpu, size = np.unique(of_gpu, return_index=True, return_counts=True)
        in_budget = np.zeros((len(layout.budgets) + 1, len(size)))
        for level in layout.budget_levels:
            in_budget[level[layout.gpu_server[first_gpu]], np.arange(len(size))] = 1

        label = np.arange(len(layout.zones))
        for actuator in layout.actuators:
            joined = label[list(actuator.zones)]
            label[np.isin(label, joined)] = joined.min()
        labels, zone_team = np.unique(label, return_inverse=True)
        zone = layout.gpu_zone[first_gpu]
        return cls(
            of_gpu, size.astype(float), first_gpu, zone, in_budget[:-1], zone_team, len(labels)
        )

    @property
    def count(self) -> int:
        return len(self.size)

    def total(self, gpu_values: Floats) -> Floats:
        return group_sum(gpu_values, self.of_gpu, self.count)

    def mean(self, gpu_values: Floats) -> Floats:
        return self.total(gpu_values) / self.size

    def nearly_lowest(self, gpu_values: Floats, share: float) -> Ints:
        """The GPU of each group that has `share` of the group below it. NaN ranks last."""
        order = np.lexsort((gpu_values, self.of_gpu))
        rank = np.cumsum(self.size) - self.size + np.floor(share * self.size)
        chosen: Ints = order[rank.astype(int)]
        return chosen

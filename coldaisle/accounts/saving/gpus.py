"""What the GPUs would draw at other clocks, or with requests spread another way."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from coldaisle.accounts.saving.draws import DRAWS, normal
from coldaisle.base.arrays import Floats, Ints, group_mean
from coldaisle.config.layout import Layout
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.gpu.power import PowerCurve
from coldaisle.models.serving.latency import Mix, Objective, Pacing, Reserve
from coldaisle.models.serving.search import slowest_clock

# Feedback from missed objectives moves the controller's caution, and shadow mode has none.
_LOG_CAUTION_SD = 0.4
_AT_ONCE = 50_000
"""GPUs times draws. All of a large hall's at once would add 20 MB to the gateway."""


@dataclass(frozen=True)
class Usage:
    """Each GPU's means over a window."""

    power_w: Floats
    busy_w: Floats
    """The part of `power_w` that was drawn while busy."""
    busy: Floats
    """The share of the time."""
    clock: Floats
    """While busy, as a share of the top clock."""


def sum_by(values: Floats, group: Ints, count: int) -> Floats:
    """`group_sum` for each row."""
    total: Floats = values @ (group[:, None] == np.arange(count))
    return total


def reclocked_w(
    layout: Layout, usage: Usage, curve: PowerCurve, clock: Floats, compute_bound: Floats | float
) -> Floats:
    """For the same work, whose `compute_bound` share takes 1/clock and eats into idle time."""
    *tables, bounds = np.broadcast_arrays(*vars(curve).values(), clock, compute_bound)
    power_w, rows = np.empty(bounds.shape), max(_AT_ONCE // max(layout.gpu_count, 1), 1)
    for some in (slice(first, first + rows) for first in range(0, len(power_w), rows)):
        *columns, new = (table[some] for table in tables)
        share = PowerCurve(*columns).share
        stretch = 1 + bounds[some] * (usage.clock / new - 1)
        busy_w = usage.busy_w * stretch * share(new) / share(usage.clock)
        idle_w = usage.busy * (stretch - 1) * layout.gpu_idle_w
        power_w[some] = usage.power_w + busy_w - usage.busy_w - idle_w
    return power_w


@dataclass(frozen=True)
class Traffic:
    """One window's requests. Results have a row for each draw and a column for each instance."""

    layout: Layout
    beliefs: Beliefs
    mix: Mix
    requests_per_s: Floats
    """For each instance, the mean over its pool."""

    def tokens_per_s(self, weight: Floats) -> Floats:
        pool = self.layout.instance_pool
        share = weight / (group_mean(weight, pool, len(self.layout.pools))[pool] + 1e-9)
        return self.requests_per_s * share * self.mix.output_tokens

    def paced_clock(self, weight: Floats, caution: Floats) -> Floats:
        """The slowest that keeps the objective, with this caution for each pool."""
        caution = caution[self.layout.instance_pool] * np.exp(_LOG_CAUTION_SD * normal("caution"))

        def flat(values: Floats) -> Floats:
            return np.broadcast_to(values, caution.shape).ravel()

        def flattened(table: Any) -> Any:
            return type(table)(*(flat(getattr(table, field.name)) for field in fields(table)))

        grid = Pacing.on_grid(flattened(self.beliefs.engine), flattened(self.mix))
        rate = flat(self.tokens_per_s(weight) / self.mix.output_tokens)
        reserve = Reserve(flat(caution), period_s=self.layout.site.control.period_s)
        objective = flattened(Objective.of(self.layout))
        return slowest_clock(grid, objective, reserve, rate).reshape(DRAWS, -1)

    def power_w(self, weight: Floats, clock: Floats) -> Floats:
        """Of each of an instance's GPUs."""
        pacing = Pacing.at(self.beliefs.engine, self.mix, clock)
        share = self.beliefs.power.mean(pacing, pacing.steady_batch(self.tokens_per_s(weight)))
        power_w: Floats = share * self.layout.gpu_max_w[self.layout.instance_first_gpu]
        return power_w

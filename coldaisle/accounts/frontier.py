"""Energy against latency for each pool, from the controller's own latency and power models."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints
from coldaisle.config.layout import Layout
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.serving.demand import Tally
from coldaisle.models.serving.latency import USUAL_CAUTION, Objective, Pacing, Reserve

_CLOCKS = 25
# As shares of what an instance could carry at top clock, with no objective.
_LOADS = np.linspace(0.02, 0.96, 189)


@dataclass(frozen=True)
class Frontier:
    """One instance in steady state. Each table has a row for each clock, slowest first, and a
    column for each load, lightest first."""

    pool: str
    prompt_tokens: float
    output_tokens: float
    clock_mhz: Floats
    tokens_per_s: Floats
    tpot_s: Floats
    joules_per_token: Floats
    """Of its GPUs and its part of the rest of their servers. Cooling is left out."""
    keeps_objective: Bools

    @property
    def best(self) -> tuple[Ints, Ints]:
        """The points that keep the objective, and that none beats on both. Quickest first."""
        joules = np.where(self.keeps_objective, self.joules_per_token, np.inf).ravel()
        order = np.argsort(self.tpot_s, axis=None, kind="stable")
        least_before = np.minimum.accumulate(np.append(np.inf, joules[order]))[:-1]
        return np.divmod(order[joules[order] < least_before], self.tpot_s.shape[1])


def frontiers(layout: Layout) -> Iterator[Frontier]:
    """For each pool that generates tokens, as the site's `model` tables describe it."""
    beliefs, objective, mix = Beliefs.prior(layout), Objective.of(layout), Tally(layout).state.mix
    for p, i in zip(*np.unique(layout.instance_pool, return_index=True), strict=True):
        if layout.site.pools[layout.pools[p]].phase == "prefill":
            continue
        one, gpu = np.array([i]), layout.instance_first_gpu[[i]]
        engine, request = beliefs.engine.take(one), mix.take(one)
        pacing = Pacing.at(engine, request, np.linspace(engine.knee_clock, 1, _CLOCKS))
        tokens_per_s = _LOADS / pacing.token_s_per_request[-1]
        batch = pacing.steady_batch(tokens_per_s)
        gpu_w = layout.gpu_max_w[gpu] * beliefs.power.take(one).mean(pacing, batch)
        server = layout.servers[layout.instances[i].server].group
        instance_w = (gpu_w + server.rest_power_w / server.gpus) * len(layout.instances[i].slots)
        tpot_s = pacing.tpot_s(batch)
        strain = pacing.strain(objective.take(one), Reserve(USUAL_CAUTION), batch)
        yield Frontier(
            pool=layout.pools[p],
            prompt_tokens=float(request.prompt_tokens[0]),
            output_tokens=float(request.output_tokens[0]),
            clock_mhz=np.broadcast_to(pacing.clock * layout.gpu_max_mhz[gpu], tpot_s.shape),
            tokens_per_s=np.broadcast_to(tokens_per_s, tpot_s.shape),
            tpot_s=tpot_s,
            joules_per_token=instance_w / tokens_per_s,
            keeps_objective=strain <= 1,
        )

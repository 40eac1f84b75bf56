"""What a serving GPU draws, by clock and batch. Fields are NumPy arrays or CasADi symbols."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coldaisle.base.arrays import Floats
from coldaisle.base.symbols import exponential
from coldaisle.config.layout import Layout
from coldaisle.models.gpu.power import PowerCurve, draw_share
from coldaisle.models.serving.latency import Engine, Mix, Pacing

BATCH_POWER = 0.9
"""Between a 70B model's 0.8 and an 8B model's 1.1, as measured on H100s."""
IDLE_AT_KNEE = 0.61
"""An H100 with a model loaded: 73 W locked low, against 120 W."""


@dataclass(frozen=True)
class ServingPower(PowerCurve):
    """The curve itself is prefill's. All are shares, of the top clock or of full power."""

    full_power: Any
    """Prefill at top clock. The next two are shares of it."""
    decode_power: Any
    """The part of a step that reads the weights."""
    batch_power: Any
    """The part that each request adds."""
    decode_knee_power: Any
    idle_power: Any
    idle_at_knee: Any

    @classmethod
    def prior(cls, layout: Layout) -> Self:
        """For each instance."""
        first, ones = layout.instance_first_gpu, np.ones(len(layout.instances))
        curve = PowerCurve.prior(layout).take(first)
        decode_power = np.array([pool.model.decode_power for pool in layout.site.pools.values()])
        return cls(
            **vars(curve),
            full_power=ones,
            decode_power=decode_power[layout.instance_pool],
            batch_power=BATCH_POWER * ones,
            decode_knee_power=curve.knee_power,
            idle_power=(layout.gpu_idle_w / layout.gpu_max_w)[first],
            idle_at_knee=IDLE_AT_KNEE * ones,
        )

    def prefill(self, clock: Any) -> Any:
        return self.full_power * self.share_above_knee(clock)

    def decode(self, clock: Any, weights_time: Any, batch_time: Any) -> Any:
        """For these shares of the time in each part of a step."""
        share = draw_share(clock, self.knee_clock, self.decode_knee_power, self.boost_share)
        work = weights_time * self.decode_power + batch_time * self.batch_power
        return self.full_power * share * work

    def idle(self, clock: Any) -> Any:
        rise = ((clock - self.knee_clock) / (1 - self.knee_clock)) ** 2
        return self.idle_power * (self.idle_at_knee + (1 - self.idle_at_knee) * rise)

    def busy(self, pacing: Pacing, batch: Any) -> Any:
        tpot_s = pacing.tpot_s(batch)
        times = pacing.empty_step_s / tpot_s, batch * pacing.step_s_per_request / tpot_s
        prefill = (1 - times[0] - times[1]) * self.prefill(pacing.clock)
        return prefill + self.decode(pacing.clock, *times)

    def mean(self, pacing: Pacing, batch: Any) -> Any:
        """Requests come at random, so it idles for exp(-batch) of the time not spent on them."""
        idle_time = exponential(-batch) * pacing.empty_step_s / pacing.tpot_s(batch)
        spared = self.decode(pacing.clock, 1, 0) - self.idle(pacing.clock)
        return self.busy(pacing, batch) - idle_time * spared

    def of_group(self, pacing: Pacing, batch: Any, duty: Any, serving: Any) -> Any:
        """A share `serving` has work for `duty` of the time. The rest are locked at the knee."""
        at_work = duty * self.mean(pacing, batch) + (1 - duty) * self.idle(pacing.clock)
        return serving * at_work + (1 - serving) * self.idle(self.knee_clock)

    def cheapest_clocks(self, engine: Engine) -> tuple[Floats, Floats]:
        """Where a prompt, and a decode step, take the least energy over standing idle."""
        clock = np.linspace(self.knee_clock, 1, 30)
        grid, idle = Pacing.at(engine, Mix(clock[-1], clock[-1]), clock), self.idle(self.knee_clock)
        prefill = (self.prefill(clock) - idle) * grid.prompt_s
        decode = (self.decode(clock, 1, 0) - idle) * grid.empty_step_s
        column = np.arange(clock.shape[1])
        return clock[prefill.argmin(axis=0), column], clock[decode.argmin(axis=0), column]

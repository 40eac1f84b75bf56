"""The rig's site with a routed pool, and a stand-in for its router and engines."""

import copy
from dataclasses import replace

import numpy as np

from coldaisle.models.commands import Proposal, Steering
from coldaisle.models.snapshot import Holder, SteeringReadings
from tests.safety.rig import SITE, Rig

COUNT = 8
FAST, POOR = 1, 2
POOL = {
    "ttft_s": 2,
    "tpot_s": 0.1,
    "router": "front",
    "min_quality": 0.9,
    "variants": [{"name": "fast", "quality": 0.95}, {"name": "poor", "quality": 0.8}],
}
ENGINES = {"pool": "chat", "metrics": ["http://{name}:8000/metrics", "http://{name}:8001/metrics"]}
LEVERS = ["setpoint", "fan", "cap", "clock", "route", "batch", "variant"]
ROUTED = SITE | {
    "control": {"levers": LEVERS},
    "routers": {"front": {}},
    "pools": {"chat": POOL},
    "servers": [group | ENGINES for group in SITE["servers"]],
}
"""Eight instances of one GPU. The first four are in zone a."""
SWITCH_S = 6.0


class RouterRig(Rig):
    def __init__(self, changes=None, site=ROUTED, obey=True):
        super().__init__(changes, site, obey)
        self.router = router = SteeringReadings.blank(COUNT)
        for readings in router, self.serving:
            readings.age_s[:], readings.quality[:] = 0, 0
        router.weight[:], router.concurrency[:], router.kept[:] = 1, np.inf, 1
        router.variant[:] = router.switching[:] = router.sessions[:] = 0
        self.serving.running[:] = self.serving.waiting[:] = 0
        self._bound_for, self._done_s = np.zeros(COUNT), np.full(COUNT, np.inf)

    def snapshot(self, dt_s=2.0):
        done = self._done_s <= self.time_s + dt_s
        self.router.variant[done], self.router.switching[done] = self._bound_for[done], 0
        self._done_s[done] = np.inf
        return replace(super().snapshot(dt_s), steering=copy.deepcopy(self.router))

    def steer(self, weight=np.nan, concurrency=np.nan, variant=np.nan, steps=1, hand_back=False):
        """Each value is a number for all, or a mapping from some instances to theirs."""
        wanted = Steering(*map(_spread, (weight, concurrency, variant)), None)
        for _ in range(steps):
            proposal = Proposal(None, (), None, None, None, hand_back, wanted)
            approved = self.interlock.review(self.screened(), proposal)
            self.events += approved.events
            if self.obey:
                self.land(approved.steering, np.ones(COUNT, bool))
        return approved.steering

    def land(self, writes, where):
        router = self.router
        where = where & (router.holder != Holder.OTHER)
        router.weight[where] = np.fmin(writes.weight, 1)[where]
        router.concurrency[where] = np.fmin(writes.concurrency, np.inf)[where]
        variant = np.fmax(writes.variant, 0)
        begun = where & (variant != router.variant) & (router.switching == 0)
        router.switching[begun], self._bound_for[begun] = 1, variant[begun]
        self._done_s[begun] = self.time_s + SWITCH_S


def _spread(values):
    if isinstance(values, dict):
        return np.array([values.get(i, np.nan) for i in range(COUNT)], float)
    return np.full(COUNT, values, float)

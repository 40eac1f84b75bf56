"""The real loop on a small simulated hall."""

from coldaisle.config.layout import Layout
from coldaisle.config.site import Site
from coldaisle.drivers.sim.hall import Hall
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.drivers.sim.variation import NOMINAL, Variation
from coldaisle.studies.offline import OfflineLoop


def changed(site, changes):
    """A copy of the site with dotted keys replaced. A `*` stands for every entry."""
    data = site.model_dump()

    def put(node, path, value):
        head, *rest = path
        every = range(len(node)) if isinstance(node, list | tuple) else list(node)
        for key in every if head == "*" else [int(head) if head.isdigit() else head]:
            if rest:
                put(node[key], rest, value)
            else:
                node[key] = value

    for key, value in changes.items():
        put(data, key.split("."), value)
    return Site.model_validate(data)


NO_ROUTER = {"pools.chat.router": None, "pools.chat.variants": (), "routers": {}}
OPAQUE = {"servers.*.pool": None, "servers.*.metrics": (), "pools": {}, "routers": {}}
NO_RESERVE = {"zones.*.ride_through_s": 0}
"""For tests of what else limits the air's warmth: the ride-through reserve binds first."""
ROOMY = Variation(max_batch=1024)
"""For tests of latency that a limit on the batch should play no part in."""


class Rig:
    def __init__(
        self, scenario="day", gpus=32, hours=1.0, changes=None, seed=0, site=None, hall=NOMINAL
    ):
        self.layout = Layout(changed(site or reference_site(gpus, scenario), changes or {}))
        self.hall = Hall(self.layout, scenario, seed, hours, variation=hall)
        self.offline = OfflineLoop(self.layout)
        self.events = []
        self.request = None

    @property
    def controller(self):
        return self.offline.loop.controller

    def run(self, seconds, tamper=None, plans=None, active=True):
        """`tamper` may change each snapshot in place, and `plans` replaces each plan."""
        until_s = self.hall.time_s + seconds
        while self.hall.time_s < until_s:
            snapshot = self.hall.read()
            if tamper:
                tamper(snapshot)
            decision = self.offline.step(snapshot)
            if plans and self.offline.plan:
                self.offline.plan = plans(self.offline.plan)
            if active:
                self.hall.apply(decision.approved)
            self.hall.advance(self.layout.site.control.period_s)
            self.events += decision.events
            self.request = decision.request or self.request
        return decision

    def foul(self, gpu, factor):
        """Clog one GPU's cooling path, over two minutes."""
        for step in range(1, 13):
            self.hall.machinery.gpus["fouling"][gpu] = 1 + (factor - 1) * step / 12
            self.run(10)

    def kinds(self):
        return [event.kind for event in self.events]

    def settings(self, lever):
        values = self.hall.read().actuators.value
        return [v for v, a in zip(values, self.layout.actuators, strict=True) if a.lever == lever]

"""A coolant loop's flow, from the meters of its CDUs."""

import math

from coldaisle.config.liquid import CoolantLoop
from coldaisle.config.wiring import Role
from coldaisle.safety.points import Points, Wiring

FRESH_S = 15.0
"""An older reading does not vouch for the flow."""


class Flow:
    def __init__(self, loop: CoolantLoop, wiring: Wiring, zone: int) -> None:
        self.trip_l_min = loop.flow_trip_l_min
        self._meters = wiring.of_units(Role.FLOW, zone)
        # A site file always gives meters, but a log that is replayed may show none.
        self._unmetered_l_min = 0.0 if self._meters else math.inf

    def read(self, points: Points) -> tuple[float, float]:
        """L/min, and its age. NaN where an unread meter could decide whether it is enough."""
        fresh = self._total(points, FRESH_S)
        return fresh if fresh[0] >= self.trip_l_min else self._total(points, math.inf)

    def _total(self, points: Points, within_s: float) -> tuple[float, float]:
        total_l_min, age_s, unread = self._unmetered_l_min, 0.0, False
        for meter, running in self._meters:
            if not math.isnan(points.sensor[meter]) and points.age_s[meter] <= within_s:
                total_l_min += points.sensor[meter]
                age_s = max(age_s, points.age_s[meter])
            elif points.sensor[running] == 0 and points.age_s[running] <= within_s:
                age_s = max(age_s, points.age_s[running])
            else:
                unread = True
        return math.nan if unread and total_l_min < self.trip_l_min else total_l_min, age_s

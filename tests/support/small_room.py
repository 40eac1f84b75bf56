"""A room with cooling control alone, whose economics a test chooses, under the real loop."""

import math
import random

from coldaisle.config.layout import Layout
from coldaisle.config.site import Site
from coldaisle.studies.cosim.bridge import Bridge
from coldaisle.studies.cosim.lines import ReadingsLine
from coldaisle.studies.offline import OfflineLoop
from tests.support.closed_loop import NO_RESERVE, changed

SETPOINT = "units.crac.setpoint"
STEP_S = 60
_POINT = {"device": "bms", "table": "holding", "address": 0}
_SITE = {
    "control": {"period_s": STEP_S, "plan_period_s": 4 * STEP_S, "lease_s": 4 * STEP_S},
    "building": {"outside": _POINT},
    "zones": {"a": {"safe_setpoint_c": 18, "unattended_max_c": 25, "inlets": [_POINT]}},
    "units": {
        "crac": {"zone": "a", "capacity_kw": 150, "airflow_m3_s": 9}
        | dict.fromkeys(("setpoint", "supply_air", "return_air", "power"), _POINT)
    },
    "budgets": {"hall": {"limit_kw": 200, "power": _POINT}},
}


class SmallRoom:
    """`gain` is the COP's and `slope` the servers', for each K. `jobs` is the load's jumpiness."""

    def __init__(self, gain=0.03, slope=0.0, start_c=23.0, jobs=0.0, seed=0, changes=None):
        self.layout = Layout(changed(Site.model_validate(_SITE), NO_RESERVE | (changes or {})))
        self.bridge, self.offline = Bridge(self.layout), OfflineLoop(self.layout)
        self.gain, self.slope, self.jobs, self.random = gain, slope, jobs, random.Random(seed)
        self.time_s, self.load_w, self.job = 0, 80e3, 0.0
        self.setpoint_c = self.supply_c = start_c
        self.supply_floor_c = 0.0
        self.return_c = start_c + self._heat_w() / (9 * 1190)
        self.moves, self.inlets_c = [], []

    @property
    def adapter(self):
        return self.offline.loop.controller.adapter

    @property
    def trials(self):
        return [move for move in self.moves if "trying" in move[2]]

    def run(self, hours, tamper=None):
        """`tamper` may change each step's sensors in place."""
        keys = {sensor.key for sensor in self.layout.sensors}
        for _ in range(round(hours * 3600 / STEP_S)):
            sensors = {key: value for key, value in self._advance().items() if key in keys}
            if tamper:
                tamper(sensors)
            line = ReadingsLine(
                time_s=self.time_s, sensors=sensors, actuators={SETPOINT: self.setpoint_c}
            )
            answer = self.bridge.commands(self.offline.step(self.bridge.snapshot(line)))
            if answer["reasons"] and answer["actuators"][SETPOINT]:
                self.setpoint_c = answer["actuators"][SETPOINT]
                self.moves.append((self.time_s, self.setpoint_c, answer["reasons"][SETPOINT]))
        return self

    def _heat_w(self):
        wave = 1 + 0.15 * math.sin(self.time_s / 86_400 * math.tau)
        return self.load_w * wave * (1 + self.job) * (1 + self.slope * (self.supply_c - 20))

    def _advance(self):
        self.time_s += STEP_S
        if self.random.random() < 0.05:
            self.job = self.random.uniform(-self.jobs, self.jobs)
        self.supply_c += (max(self.setpoint_c, self.supply_floor_c) - self.supply_c) * 0.3
        heat_w, outside_c = self._heat_w(), 20 + 6 * math.sin(self.time_s / 14_000)
        self.return_c += (self.supply_c + heat_w / (9 * 1190) - self.return_c) * 0.12
        cop = 3.2 * (1 + self.gain) ** (self.supply_c - 18) * 0.975 ** (outside_c - 25)
        cooling_w = (self.return_c - self.supply_c) * 9 * 1190 / cop + 4e3
        self.inlets_c.append(self.supply_c + 3)
        noise = self.random.gauss
        return {
            "zones.a.inlets[0]": noise(self.inlets_c[-1], 0.1),
            "zones.a.dew_point": 19.0,
            "units.crac.supply_air": noise(self.supply_c, 0.1),
            "units.crac.return_air": noise(self.return_c, 0.1),
            "units.crac.power": cooling_w * noise(1, 0.01),
            "building.cooling_power[0]": (cooling_w - 4e3) * noise(1, 0.01),
            "budgets.hall.power": heat_w * noise(1, 0.005),
            "building.outside": noise(outside_c, 0.1),
        }

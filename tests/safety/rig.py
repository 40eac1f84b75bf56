"""A small site, and a stand-in for its equipment that obeys the interlock at once."""

import copy

import numpy as np

from coldaisle.config.layout import Layout
from coldaisle.config.site import Site
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Orders, Proposal
from coldaisle.models.snapshot import Holder, Quality, Snapshot
from coldaisle.safety.interlock import Interlock
from coldaisle.safety.screen import Screen

POINT = {"device": "bms", "address": 0}
H100 = {
    "min_power_w": 200,
    "max_power_w": 700,
    "min_clock_mhz": 345,
    "max_clock_mhz": 1980,
    "throttle_c": 87,
}
SERVERS = {"gpu_type": "h100", "gpus": 2, "rest_power_w": 400, "rest_max_power_w": 600}
ZONE = {
    "safe_setpoint_c": 18,
    "unattended_max_c": 22,
    "unattended_fan_min_pct": 75,
    "inlets": [POINT, POINT],
    **dict.fromkeys(("dew_point", "enable", "leak", "fire"), POINT),
}
UNIT = {
    "capacity_kw": 10,
    "heartbeat": {"point": POINT, "armed": POINT},
    **dict.fromkeys(("setpoint", "fan", "supply_air", "return_air", "running", "online"), POINT),
}
SITE = {
    "zones": {"a": ZONE, "b": ZONE},
    "units": {"a1": UNIT | {"zone": "a"}, "a2": UNIT | {"zone": "a"}, "b1": UNIT | {"zone": "b"}},
    "budgets": {"row": {"limit_kw": 8, "power": POINT, "limit": POINT}},
    "gpu_types": {"h100": H100},
    "servers": [
        SERVERS | {"names": "a[1-2]", "zone": "a", "budget": "row"},
        SERVERS | {"names": "b[1-2]", "zone": "b", "budget": "row"},
    ],
}
"""Four servers of two GPUs, which the row carries exactly when flat out."""

PLANT = {
    "capacity_kw": 20,
    "heartbeat": {"point": POINT, "armed": POINT},
    **dict.fromkeys(("chilled_setpoint", "condenser_setpoint", "pressure_setpoint"), POINT),
    **dict.fromkeys(("supply_water", "return_water", "condenser_water", "wet_bulb"), POINT),
    **dict.fromkeys(("pressure", "enable"), POINT),
    **dict.fromkeys(("chillers_running", "chiller_alarms"), (POINT, POINT)),
    **{"chilled_min_c": 6, "safe_chilled_c": 10, "unattended_chilled_max_c": 12},
    **{"chilled_max_c": 18, "condenser_min_c": 15, "safe_condenser_c": 24},
    **{"unattended_condenser_max_c": 28, "condenser_max_c": 30, "pressure_min_kpa": 40},
    **{"unattended_pressure_min_kpa": 120, "safe_pressure_kpa": 150, "pressure_max_kpa": 150},
}
PLANT_SITE = SITE | {
    "plant": PLANT,
    "building": {"on_backup": [POINT]},
    "units": {
        name: unit | {"valve": POINT, "alarm": POINT} for name, unit in SITE["units"].items()
    },
}
FEED = {"limit_kw": 5, "live": POINT}
FED_SITE = SITE | {
    "devices": {"bms": {"protocol": "modbus-tcp", "host": "127.0.0.1"}},
    "budgets": {"row": SITE["budgets"]["row"] | {"feeds": ["a", "b"]}},
    "feeds": {"a": FEED, "b": FEED},
}

A1, A1_FAN, A2, A2_FAN, B1, B1_FAN, CHILLED, CONDENSER, PRESSURE = range(9)
_CALM = {
    Role.INLET: 21,
    Role.DEW_POINT: 8,
    Role.LEAK: 0,
    Role.FIRE: 0,
    Role.SUPPLY: 18,
    Role.RETURN: 30,
    Role.BUDGET_POWER: 4000,
    Role.BUDGET_LIMIT: 1e6,
    Role.SUPPLY_WATER: 10,
    Role.RETURN_WATER: 18,
    Role.CONDENSER_WATER: 24,
    Role.WET_BULB: 18,
    Role.WATER_PRESSURE: 150,
    Role.VALVE: 60,
    Role.FEED_CURRENT: 3,
    **dict.fromkeys((Role.UNIT_ALARM, Role.CHILLER_ALARM, Role.ON_BACKUP), 0),
}


def layout_of(changes=None, site=SITE):
    """`changes` maps dotted keys of the site to new values."""
    table = copy.deepcopy(site)
    for key, value in (changes or {}).items():
        *path, last = key.split(".")
        inner = table
        for name in path:
            inner[name] = dict(inner.get(name, {}))
            inner = inner[name]
        inner[last] = value
    return Layout(Site.model_validate(table))


class Rig:
    def __init__(self, changes=None, site=SITE, obey=True):
        self.layout = layout = layout_of(changes, site)
        self.screen, self.interlock = Screen(layout), Interlock(layout)
        self.obey, self.jitter, self.air_follows = obey, True, True
        self.time_s, self.events = 1000.0, []
        blank = Snapshot.blank(layout, 0.0)
        self.gpus, self.sensors, self.actuators = blank.gpus, blank.sensors, blank.actuators
        self.serving = blank.serving
        for readings in self.gpus, self.sensors, self.actuators:
            readings.age_s[:], readings.quality[:] = 0.0, Quality.GOOD
        self.gpus.uuid[:] = [f"GPU-{i}" for i in range(layout.gpu_count)]
        self.gpus.temp_c[:], self.gpus.memory_c[:], self.gpus.power_w[:] = 60, 65, 300
        self.gpus.cap_w[:] = self.gpus.found_cap_w[:] = layout.gpu_max_w
        self.sensors.value[:] = [_CALM.get(sensor.role, 1) for sensor in layout.sensors]
        self._found = np.array([actuator.safe for actuator in layout.actuators])
        self.actuators.value[:] = self._found

    def index(self, key):
        return [sensor.key for sensor in self.layout.sensors].index(key)

    def set(self, key, value):
        self.sensors.value[self.index(key)] = value

    def lose(self, *keys, quality=Quality.FAULT):
        self.sensors.quality[[self.index(key) for key in keys]] = quality

    def restore(self):
        self.sensors.quality[:] = Quality.GOOD

    def hold(self, actuator, value, holder=Holder.OURS):
        self.actuators.value[actuator], self.actuators.holder[actuator] = value, holder

    def snapshot(self, dt_s=2.0):
        self.time_s += dt_s
        parts = copy.deepcopy((self.gpus, self.sensors, self.actuators, self.serving))
        parts[0].power_w[:] += self.jitter * (self.time_s % 7) / 1000
        return Snapshot(self.time_s, *parts)

    def screened(self, dt_s=2.0):
        return self.screen.apply(self.snapshot(dt_s))

    def step(
        self, setting=None, cap_w=np.nan, mhz=np.nan, dt_s=2.0, hand_back=False, clear=(), **orders
    ):
        """`setting` maps actuators to proposed values."""
        count = self.layout.gpu_count
        wanted = np.full(len(self.layout.actuators), np.nan)
        for actuator, value in (setting or {}).items():
            wanted[actuator] = value
        caps, clocks = np.full(count, cap_w, float), np.full(count, mhz, float)
        proposal = Proposal(wanted, (), caps, clocks, np.zeros(count, np.uint8), hand_back)
        approved = self.interlock.review(self.screened(dt_s), proposal, Orders(clear, **orders))
        self.events += approved.events
        if self.obey:
            self.carry_out(approved)
        return approved

    def run(self, seconds, setting=None, dt_s=2.0, **proposed):
        for _ in range(round(seconds / dt_s)):
            approved = self.step(setting, dt_s=dt_s, **proposed)
        return approved

    def news(self, kind):
        return [(event.subject, event.message) for event in self.events if event.kind == kind]

    def carry_out(self, approved):
        for i, actuator in enumerate(self.layout.actuators):
            holder = self.actuators.holder[i]
            if approved.release[i] and holder == Holder.OURS:
                self.hold(i, self._found[i], Holder.NOBODY)
            elif not np.isnan(approved.setting[i]) and holder <= Holder.OURS:
                self.hold(i, approved.setting[i])
                self.actuators.writes_last_day[i] += 1
            supply, units = self.layout.sensors_with(Role.SUPPLY)
            if actuator.lever == "setpoint" and self.air_follows:
                self.sensors.value[supply[units == actuator.unit]] = self.actuators.value[i]
        ours = self.gpus.holder <= Holder.OURS
        self.gpus.cap_w[ours] = np.fmin(approved.cap_w, self.gpus.found_cap_w)[ours]
        self.gpus.ceiling_mhz[ours] = approved.clock_mhz[ours]
        self.gpus.applied_sequence[ours] = approved.sequence

"""What the plant room adds to the rules for its setpoints."""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Floats, fill, missing
from coldaisle.config.actuators import CONDENSER, PRESSURE
from coldaisle.config.layout import Layout
from coldaisle.config.plant import STILL_VALVE_PCT
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Event
from coldaisle.safety.points import Points, Wiring, ZoneSensors
from coldaisle.safety.zones import GRACE_S

_SWAPPED_K = 1.5
"""A return this much colder than the supply, for `_SWAPPED_S`, shows that one of them is wrong."""
_SWAPPED_S = 900.0


@dataclass(frozen=True)
class PlantState:
    running: Floats
    """Each chiller, as last read."""
    started_s: float = -math.inf
    """When one was last seen to start."""
    seen_s: float = -math.inf
    """When all that its setpoints rest on was last trusted."""
    sound_s: float = -math.inf
    """When its water was last seen to come back no colder than it left."""
    blind: bool = False
    permitted: bool = True


@dataclass(frozen=True)
class PlantStatus:
    in_doubt: bool = False
    """No setpoint moves away from safety."""
    blind: bool = False
    """It is handed back, since its own controller sees what we do not."""
    permitted: bool = True
    refused: bool = False
    settling: bool = False
    """A chiller is within its least run."""


class PlantRules:
    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._layout, self._plant = layout, layout.site.plant
        self._running, self._enable, self._supply, self._return = map(
            wiring.every,
            (Role.CHILLER_RUNNING, Role.PLANT_ENABLE, Role.SUPPLY_WATER, Role.RETURN_WATER),
        )
        kinds = {actuator.kind for actuator in layout.actuators}
        roles = [Role.SUPPLY_WATER, Role.CHILLER_RUNNING]
        roles += [Role.CONDENSER_WATER, Role.WET_BULB] * (CONDENSER in kinds)
        roles += [Role.WATER_PRESSURE] * (PRESSURE in kinds)
        self._needed = np.concatenate([wiring.every(role) for role in roles])
        zones = range(len(layout.zones))
        self._valves = ZoneSensors([wiring.of_units(Role.VALVE, zone) for zone in zones])

    def start(self) -> PlantState:
        return PlantState(missing(len(self._running)))

    def update(
        self, state: PlantState, points: Points, starting: bool, events: list[Event]
    ) -> tuple[PlantState, PlantStatus]:
        if self._plant is None:
            return state, PlantStatus()
        now_s, value = points.time_s, points.sensor
        running = fill(value[self._running], state.running)
        started_s = now_s if (running > state.running).any() else state.started_s
        valves = self._valves.sensor[value[self._valves.running] != 0]
        unread = [i for i in (*self._needed, *valves) if math.isnan(value[i])]
        rise_k = value[self._return] - value[self._supply]
        still = not (value[valves] > STILL_VALVE_PCT).any()
        swapped = (rise_k < -_SWAPPED_K).any() and not still
        sound_s = state.sound_s if swapped or unread else now_s
        cause = f"{self._layout.sensors[unread[0]].key} is not trusted" if unread else ""
        if not cause and now_s - sound_s > _SWAPPED_S:
            cause = "plant.return_water reads colder than plant.supply_water"
        seen_s = state.seen_s if cause else now_s
        blind, permitted = now_s - seen_s > GRACE_S, bool((value[self._enable] == 1).all())

        # At the start its points are unread for a moment, which is no news.
        unheard = starting and np.isnan(value[self._enable]).any()
        told = blind and not starting, state.permitted if unheard else permitted
        after = PlantState(running, started_s, seen_s, sound_s, *told)
        if after.blind != state.blind:
            back = Event("info", "plant_unread_ended", "plant", "its readings are back")
            lost = Event("error", "plant_unread", "plant", f"handed back: {cause}")
            events.append(lost if blind else back)
        if after.permitted != state.permitted:
            back = Event("info", "resumed", "plant", "plant.enable reads yes")
            lost = Event("warning", "handed_back", "plant", "plant.enable does not read yes")
            events.append(back if permitted else lost)
        return after, PlantStatus(
            in_doubt=bool(cause) or sound_s < now_s,
            blind=blind,
            permitted=permitted,
            refused=bool((value[self._enable] == 0).any()),
            settling=now_s - started_s < self._plant.least_run_s,
        )

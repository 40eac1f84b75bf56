"""The plant room's part of the planner's request."""

import numpy as np

from coldaisle.base.arrays import Floats, fill
from coldaisle.config.layout import Layout
from coldaisle.controller.mpc.plan import STARTS_S, CoilRequest, PlantRequest, Range
from coldaisle.models.room.air import ZoneAir
from coldaisle.models.room.physics import Room
from coldaisle.models.room.plant import PlantCurves
from coldaisle.models.room.water import Water, coil_flow

# A valve that is nearly shut says little of what it could pass.
_LEAST_OPEN = 0.2
# Water takes about this long to come round a loop.
_MAINS_TAU_S = 400.0


def plant_request(
    curves: PlantCurves, water: Water, levers: tuple[Range, Range, Range], cold_w_per_k: Floats
) -> PlantRequest:
    water = water.with_stand_ins()
    chilling = 1.0 - (water.chillers < 0.5)
    whole = np.ones(len(water.chilled_c))
    lag_k = np.outer(water.chilled_c - levers[0].now, np.exp(-STARTS_S / _MAINS_TAU_S))
    return PlantRequest(
        curves, *levers, water.wet_bulb_c, water.load_share, chilling, lag_k, cold_w_per_k, whole
    )


def coil_request(
    layout: Layout, curves: PlantCurves, water: Water, room: Room, air: ZoneAir
) -> CoilRequest:
    """A valve's flow is taken to go as its opening. Most pass more, which errs on the safe side."""
    if not (plant := layout.site.plant):
        return CoilRequest(*np.ones((4, len(layout.zones))))
    water, most = water.with_stand_ins(), plant.valve_max_pct / 100
    flow, offset_k = coil_flow(curves, room, air, water)
    opening = np.maximum(fill(water.valve, most), _LEAST_OPEN)
    most_flow = flow * most / opening / np.sqrt(np.maximum(water.pressure_kpa, 1))
    return CoilRequest(room.capacity_w, flow, offset_k, most_flow)

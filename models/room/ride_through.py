"""How long each zone would outlast a total loss of cooling, on the cold that it has stored.

Air that passes an idle coil comes back as it went. So the inlets jump to the return air, and then
climb as the room's mass warms. Where the plant's water keeps flowing, they climb with that instead.
A cold plate with no flow has only its own mass.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coldaisle.base.arrays import Floats, fill, group_min, missing, spread
from coldaisle.config.actuators import CHILLED, MOVERS
from coldaisle.config.layout import Layout
from coldaisle.models.hall_power import server_draw_w
from coldaisle.models.room.air import ZoneAir
from coldaisle.models.room.physics import Room
from coldaisle.models.room.plant import WATER_J_PER_L_K, PlantCurves
from coldaisle.models.room.water import Water

# Return air further than this from the model is passing, or is not all the zone's own.
_MOST_DROP_K = 2.0
# Where even the hall as it was found would pass its trip, it may pass it by this much more.
_OVER_FOUND_K = 1.0
# About this share of a GPU's rise over its coolant is within the package, and goes with its power.
_FAST_SHARE = 0.5


@dataclass(frozen=True)
class ColdStore:
    """For each zone. Its methods take NumPy arrays or CasADi symbols."""

    wanted_s: Any
    limit_c: Any
    """A little over what the safe values would reach at full speed. A higher trip outranks it."""
    unshed_w: Any
    """The heat that is left once the caps have fallen."""
    water_j_per_k: Any
    """Its part of the plant's water. 0 if that would not reach it."""
    water_gap_k: Any
    """How far its supply would be over that water, with valves and fans wide open."""
    drop_k: Any
    rise_k: Any

    def inlet_c(self, room: Room, supply_c: Any, coil_k: Any, chilled_c: Any, after_s: Any) -> Any:
        """The hottest, so long after the loss. `coil_k` is the return air over the supply."""
        air_c = supply_c + (self.water_j_per_k <= 0) * (coil_k + self.drop_k)
        air_j = room.heat_capacity_j_per_k * air_c
        water_j = self.water_j_per_k * (chilled_c + self.water_gap_k)
        mass_j_per_k = room.heat_capacity_j_per_k + self.water_j_per_k
        return (air_j + water_j + self.unshed_w * after_s) / mass_j_per_k + self.rise_k


@dataclass(frozen=True)
class RideThrough:
    """For each zone. NaN where nothing tells."""

    seconds: Floats
    limit_c: Floats
    """What its inlets would then have reached, unless a GPU throttles first."""

    @classmethod
    def unknown(cls, zones: int) -> Self:
        return cls(missing(zones), missing(zones))


class StoredCold:
    def __init__(self, layout: Layout) -> None:
        self._layout, zones, plant = layout, layout.site.zones.values(), layout.site.plant
        self._least_w = np.where(layout.gpu_cap_enabled, layout.gpu_min_w, np.inf)
        self._has_servers = layout.heat_by_zone(np.ones(len(layout.servers))) > 0
        self._water_j_per_k = plant.stored_water_m3 * 1e3 * WATER_J_PER_L_K if plant else 0.0
        self.safe_c = np.array([zone.safe_setpoint_c for zone in zones], float)
        self.safe_fan = np.array([MOVERS[zone.medium].safe.of(zone) / 100 for zone in zones])
        self._safe_water_c = next((a.safe for a in layout.actuators if a.kind is CHILLED), np.nan)
        plate = np.array([getattr(zone.model, "plate_j_per_k", np.nan) for zone in zones], float)
        self._plate_j_per_k = spread(plate, layout.gpu_zone)

    def store(
        self,
        room: Room,
        air: ZoneAir,
        on_return: Any,
        plant: tuple[PlantCurves, Water],
        top_draw_w: Floats,
    ) -> ColdStore:
        """`top_draw_w` is what each GPU's present work would draw at top clock."""
        layout, (curves, water) = self._layout, plant
        top_w, least_w = (
            np.where(self._has_servers, layout.heat_by_zone(server_draw_w(layout, w)), air.heat_w)
            for w in (top_draw_w, np.minimum(self._least_w, layout.gpu_max_w))
        )
        top_w, stored_w = np.maximum(top_w, air.heat_w), air.heat_w * layout.zone_stores_water
        # The water's loss takes minutes to show, and no work is slowed until the inlets warm.
        unshed_w = np.where(layout.zone_stores_water, air.heat_w, np.minimum(air.heat_w, least_w))
        gap_k = air_k = room.coil_drop_k(air.heat_w, 1.0)
        if layout.site.plant:
            gap_k = curves.coil_span_k(air.heat_w / room.capacity_w + 1e-6, 1.0, 1.0, air_k) - air_k
        figures = {
            "wanted_s": layout.zone_ride_through_s,
            "water_j_per_k": self._water_j_per_k * stored_w / max(stored_w.sum(), 1.0),
            "water_gap_k": gap_k * layout.zone_stores_water,
            "drop_k": np.clip(fill(air.drop_k, 0.0), -_MOST_DROP_K, _MOST_DROP_K),
            "rise_k": air.rise_k,
        }
        coil_k = room.coil_drop_k(top_w, self.safe_fan)
        found_c = ColdStore(limit_c=np.inf, unshed_w=top_w, **figures).inlet_c(
            room,
            self.safe_c - on_return * coil_k,
            coil_k,
            np.fmin(self._safe_water_c, chilled_c(water)),
            layout.zone_ride_through_s,
        )
        return ColdStore(limit_c=found_c + _OVER_FOUND_K, unshed_w=unshed_w, **figures)

    def stall_k(self, power_w: Floats, k_per_w: Floats) -> Floats:
        """How far each GPU would warm in its loop's `ride_through_s` with no flow. 0 in air."""
        wanted_s = spread(self._layout.zone_ride_through_s, self._layout.gpu_zone)
        relief_k, k_per_s = self._stalled(power_w, k_per_w)
        return np.fmax(k_per_s * wanted_s - relief_k, 0)

    def ride_through(
        self, store: ColdStore, room: Room, air: ZoneAir, water: Water, gpus: tuple[Floats, ...]
    ) -> RideThrough:
        """`gpus` are each one's power, its rise for each watt, and its headroom."""
        layout, (power_w, k_per_w, headroom_k) = self._layout, gpus
        coil_k = air.return_c - air.supply_c - store.drop_k
        coil_k = fill(coil_k, room.coil_drop_k(air.heat_w, air.fan))
        now_c, later_c = (
            store.inlet_c(room, air.supply_c, coil_k, chilled_c(water), s) for s in (0, 1)
        )
        limit_c = np.maximum(store.limit_c, layout.zone_trip_c)
        seconds = (limit_c - now_c) / np.maximum(later_c - now_c, 1e-6)
        relief_k, k_per_s = self._stalled(power_w, k_per_w)
        plates_s = group_min((headroom_k + relief_k) / k_per_s, layout.gpu_zone, len(seconds))
        seconds = np.maximum(np.minimum(seconds, fill(plates_s, np.inf)), 0)
        return RideThrough(np.where(air.supply_lost, np.nan, seconds), limit_c)

    def _stalled(self, power_w: Floats, k_per_w: Floats) -> tuple[Floats, Floats]:
        """What the cut to its least power relieves each GPU by, and how fast it then warms."""
        cut_w = np.where(np.isinf(self._least_w), np.maximum(power_w, 1.0), self._least_w)
        return _FAST_SHARE * k_per_w * (power_w - cut_w), cut_w / self._plate_j_per_k


def chilled_c(water: Water) -> float:
    """Any figure will do where there is no plant."""
    return float(water.with_stand_ins().chilled_c.sum())

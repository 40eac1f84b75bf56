"""All that bears on each actuator at one step: its read-back, its zones, its peers, the dew point.

Values are *risk*: a setting, negated where a higher one is safer. So higher is always hotter.
"""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Codes, Floats, Ints, fill, group_min
from coldaisle.config.actuators import KINDS, PLANT_KINDS, Slew
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.snapshot import Holder
from coldaisle.safety.cooling_loss import LossState
from coldaisle.safety.plant import PlantStatus
from coldaisle.safety.points import ABSENT, Points, Wiring
from coldaisle.safety.zones import ZoneStatus

EPSILON = 1e-6


class Travel:
    """How far, how fast and in what steps each actuator may move."""

    def __init__(self, layout: Layout) -> None:
        actuators = layout.actuators
        self.sign = np.array([-a.safe_direction for a in actuators], float)
        """A setting times this is its risk."""
        self.step = np.array([a.step for a in actuators], float)
        self.half_step = self.step / 2

        ends = self.sign * [a.low for a in actuators], self.sign * [a.high for a in actuators]
        low, high = np.sort(ends, axis=0)
        on_grid = self.up(low) <= self.down(high)  # Some multiple of the step lies within them.
        self.low = np.where(on_grid, self.up(low), low)
        self.high = np.where(on_grid, self.down(high), low)
        self.safe = self.within(self.sign * [a.safe for a in actuators])
        self.unattended = self.within(self.sign * [a.unattended for a in actuators])

        self.burst = self.down(np.maximum(self.step, [a.slew.burst for a in actuators]))
        self.refill_per_s = np.array(
            [_refill_per_s(a.slew, burst) for a, burst in zip(actuators, self.burst, strict=True)]
        )

    def down(self, risk: Floats) -> Floats:
        """To a whole step."""
        snapped: Floats = np.floor(risk / self.step + EPSILON) * self.step
        return snapped

    def up(self, risk: Floats) -> Floats:
        return -self.down(-risk)

    def nearest(self, risk: Floats) -> Floats:
        return self.down(risk + self.half_step)

    def within(self, risk: Floats) -> Floats:
        """Down to a whole step inside the hard bounds."""
        return np.maximum(self.low, self.down(np.minimum(np.maximum(risk, self.low), self.high)))


def _refill_per_s(slew: Slew, burst: float) -> float:
    """A window allows one burst on top of the steady rate, so the rate leaves room for it."""
    rates = [max(most - burst, most / 2) / span_s for most, span_s in slew.windows]
    return min(rates, default=slew.per_s)


@dataclass(frozen=True)
class Case:
    risk: Floats
    """As last read back. NaN if it never was."""
    unread: Bools
    holder: Codes
    spent: Bools
    """Its writes for the day are used up."""
    held: Bools
    """By any of its zones, as are the next four. See `ZoneStatus`."""
    fail_safe: Bools
    tripped: Bools
    forbidden: Bools
    refused: Bools
    riding: Bools
    """Its zone has lost its cooling."""
    hurried: Bools
    """It moves water, and must go to its safe value for that."""
    settling: Bools
    """It would unload a chiller that has just started."""
    blind: Bools
    """It is the plant's, whose readings are lost."""
    furthest: Floats
    """Its hard bound while it is attended, else its unattended limit."""
    peer_limit: Floats
    """Infinite while every running unit can follow."""
    dew_floor: Floats


@dataclass(frozen=True)
class Demands:
    """What the other rules have found in this step."""

    zones: ZoneStatus
    loss: LossState
    plant: PlantStatus
    on_hold: Bools
    """For each actuator."""


class Cases:
    def __init__(self, layout: Layout, wiring: Wiring, travel: Travel) -> None:
        self._travel, actuators = travel, layout.actuators
        owners = [actuator.unit for actuator in actuators]
        self._armed = wiring.each(Role.HEARTBEAT_ARMED, owners)
        self._running = wiring.each(Role.RUNNING, owners)
        self._dew_binds = np.array([a.kind.dew_point_binds for a in actuators], bool)
        self.of_plant = np.array([a.kind in PLANT_KINDS for a in actuators], bool)
        self._moves_water = np.array([a.kind.moves_water for a in actuators], bool)
        self._unloads = np.array([a.kind.unloads_chillers for a in actuators], bool)
        tables = [layout.equipment[actuator.owner] for actuator in actuators]
        self.coolant: Bools = self._dew_binds & np.array(
            [t.medium == "liquid" for t in tables], bool
        )
        """Those that can make a loop's pipes sweat."""
        on_return = [t.medium == "air" and t.controls == "return" for t in tables]
        self._supply = np.where(on_return, wiring.each(Role.SUPPLY, owners), ABSENT)
        self._writes_per_day = np.array([a.writes_per_day for a in actuators], float)
        self._safe = travel.sign * [actuator.safe for actuator in actuators]
        self._peer_spread = np.array([a.kind.peer_spread for a in actuators], float)

        # Each actuator's zones, one run after another. Most have one.
        pairs = [(i, zone) for i, actuator in enumerate(actuators) for zone in actuator.zones]
        self._actuator, self._zone = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        self._first = np.searchsorted(self._actuator, np.arange(len(actuators)))
        # Peers are of one kind, and share a zone.
        kind = np.array([list(KINDS).index(actuator.lever) for actuator in actuators], np.int64)
        self._peers = self._zone * len(KINDS) + kind[self._actuator]
        self._peer_groups = len(layout.zones) * len(KINDS)

    def gather(self, last_risk: Floats, points: Points, demands: Demands, starved: Bools) -> Case:
        """`starved` are the actuators whose unit's heartbeat is withheld."""
        travel, read, of_plant = self._travel, points.actuators, self.of_plant
        zones, loss, plant = demands.zones, demands.loss, demands.plant
        unread, spent = np.isnan(read.value), ~(read.writes_last_day < self._writes_per_day)
        risk = fill(travel.sign * read.value, last_risk)
        unattended = (points.sensor[self._armed] != 1) | starved | self._any(~zones.watched)
        stuck = unread | spent | (read.holder >= Holder.OTHER.value) | demands.on_hold
        riding = self._any(loss.lost)
        return Case(
            risk=risk,
            unread=unread,
            holder=read.holder,
            spent=spent,
            held=self._any(zones.held) | (of_plant & plant.in_doubt),
            fail_safe=self._any(zones.fail_safe),
            tripped=self._any(zones.tripped),
            forbidden=self._any(~zones.permitted) | (of_plant & (not plant.permitted)),
            refused=self._any(zones.refused) | (of_plant & plant.refused),
            riding=riding,
            hurried=self._moves_water & riding,
            settling=self._unloads & plant.settling,
            blind=of_plant & plant.blind,
            furthest=np.where(unattended, travel.unattended, travel.high),
            peer_limit=self._peer_limit(risk, stuck, points),
            dew_floor=self._dew_floor(risk, zones.dew_floor_c, points),
        )

    def worst_zone(self, by_zone: Floats) -> Ints:
        """For each actuator, the one of its zones with the highest value."""
        order = np.lexsort((-by_zone[self._zone], self._actuator))
        zone: Ints = self._zone[order[self._first]]
        return zone

    def _any(self, zone_flags: Bools) -> Bools:
        """For each actuator: in any of its zones."""
        found: Bools = np.logical_or.reduceat(zone_flags[self._zone], self._first)
        return found

    def _peer_limit(self, risk: Floats, stuck: Bools, points: Points) -> Floats:
        """A unit stuck at a cold setpoint would take the whole load from warmer ones."""
        stuck = stuck & (points.sensor[self._running] != 0)
        limit = np.where(stuck, fill(risk, self._safe) + self._peer_spread, math.inf)
        by_group = group_min(limit[self._actuator], self._peers, self._peer_groups)
        least: Floats = np.fmin.reduceat(by_group[self._peers], self._first)
        return least

    def _dew_floor(self, risk: Floats, zone_floor_c: Floats, points: Points) -> Floats:
        travel = self._travel
        unknown = np.isnan(zone_floor_c)
        known_c = fill(zone_floor_c, -math.inf)
        floor_c = np.maximum.reduceat(known_c[self._zone], self._first)
        # A return-air setpoint says little of the supply, so that is judged as measured.
        dripping = points.sensor[self._supply] < floor_c
        no_colder = np.fmin(travel.unattended, travel.nearest(risk))
        floor_c = np.where(dripping, np.maximum(floor_c, no_colder), floor_c)
        # Until a dew point has been read, air may go to its safe value, and coolant stays put.
        no_colder = np.where(self.coolant, risk, np.fmin(travel.safe, risk))
        floor_c = np.where(self._any(unknown), np.fmax(floor_c, no_colder), floor_c)
        return np.where(self._dew_binds, floor_c, -math.inf)

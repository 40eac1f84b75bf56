"""The rules for every kind of actuator. Each takes its limits from the kind's declaration.

They work in *risk*, as in `cases`: higher is always hotter. Every move starts from the value read
back, and only read-backs spend the slew allowance. So an approval that is never carried out, as in
shadow mode, leaves no trace.
"""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Codes, Floats, fill, group_any, missing
from coldaisle.config.layout import Layout
from coldaisle.models.snapshot import Holder
from coldaisle.safety.cases import EPSILON, Case, Cases, Demands, Travel
from coldaisle.safety.leaving import Cause, SettingNeeds
from coldaisle.safety.points import Points, Wiring
from coldaisle.safety.verdict import Verdict
from coldaisle.safety.zones import ZoneStatus

_OF_HOLDER = np.zeros(256, np.uint8)
_OF_HOLDER[[Holder.OTHER, Holder.UNWRITABLE, Holder.REFUSED]] = (
    Verdict.OTHER_WRITER,
    Verdict.UNWRITABLE,
    Verdict.REFUSED,
)
_IS_OURS = np.isin(np.arange(256), (Holder.OURS, Holder.REFUSED))
_RETREAT_S = 30.0
"""How long a retreat may fail before the heartbeat stops. It covers the writer's first retries."""


@dataclass(frozen=True)
class RetreatState:
    """For how long each actuator has failed to make a retreat that the rules demand."""

    refused_s: Floats
    unread_s: Floats
    starved: Bools
    """It, or another actuator of its unit, has failed for too long."""


class Retreats:
    """A unit that cannot make a retreat loses its heartbeat, so that its watchdog takes over."""

    def __init__(self, layout: Layout, travel: Travel) -> None:
        self._travel, self._unit_count = travel, len(layout.equipment)
        self._unit = np.array([actuator.unit for actuator in layout.actuators], np.int64)

    def start(self) -> RetreatState:
        count = len(self._unit)
        return RetreatState(np.zeros(count), np.zeros(count), np.zeros(count, bool))

    def follow(self, state: RetreatState, case: Case, written: Floats, dt_s: float) -> RetreatState:
        """Brings `state` up to date with this step, at which the risk `written` is approved."""
        failing = case.holder >= Holder.UNWRITABLE.value
        retreating = written < case.risk
        limit = np.where(case.fail_safe | case.hurried, self._travel.safe, case.furthest)
        refused = retreating & failing & (case.risk - limit >= self._travel.half_step)
        refused_s = np.where(refused, state.refused_s + dt_s, 0.0)
        # The writer sends nothing to a point that it cannot read, so that is no refusal.
        unsent = retreating & case.unread
        refused_s = np.where(unsent, state.refused_s, refused_s)
        unread_s = np.where(unsent, state.unread_s + dt_s, 0.0)
        # A unit under local control reads back as safe, but may return to the value that it would
        # not leave as soon as it is fed. So no reading ends a refusal: only the BMS's `enable`.
        latched = (state.refused_s >= _RETREAT_S) & ~case.forbidden
        refused_s[latched], unread_s[latched] = state.refused_s[latched], state.unread_s[latched]
        failed = np.maximum(refused_s, unread_s) >= _RETREAT_S
        return RetreatState(refused_s, unread_s, self._units_of(failed)[self._unit])

    def heartbeat(self, state: RetreatState, release: Bools) -> Bools:
        """For each unit: it is fed while any actuator of it is ours to move, unless starved."""
        return self._units_of(~(release | state.starved))

    def _units_of(self, actuators: Bools) -> Bools:
        return group_any(actuators, self._unit, self._unit_count)


@dataclass(frozen=True)
class CoolingState:
    risk: Floats
    """Each actuator as last read back."""
    allowance: Floats
    """How far it may rise now."""
    retreats: RetreatState


@dataclass(frozen=True)
class CoolingWrites:
    setting: Floats
    release: Bools
    verdict: Codes
    heartbeat: Bools
    tripped: Bools
    wet: Bools
    """The coolant setpoints that are left under their floor."""
    needs: SettingNeeds


@dataclass
class _Draft:
    """What is to be approved. Each rule amends it in turn, so a later one outranks an earlier."""

    risk: Floats
    verdict: Codes

    def amend(self, where: Bools, risk: Floats | float, why: Verdict) -> None:
        self.risk = np.where(where, risk, self.risk)
        self.verdict[where] = why

    def cap(self, where: Bools, limit: Floats, why: Verdict) -> None:
        self.amend(where & (self.risk > limit), limit, why)


class Cooling:
    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._travel = travel = Travel(layout)
        self._cases = Cases(layout, wiring, travel)
        self._retreats = Retreats(layout, travel)
        self._disabled = np.array([not actuator.enabled for actuator in layout.actuators], bool)

    def start(self) -> CoolingState:
        return CoolingState(
            missing(len(self._disabled)), self._travel.burst, self._retreats.start()
        )

    def review(
        self,
        state: CoolingState,
        points: Points,
        dt_s: float,
        demands: Demands,
        setting: Floats,
        hand_back: bool,
    ) -> tuple[CoolingState, CoolingWrites]:
        """On hold no point is taken, for any cause: people may be working on the units."""
        travel, coolant, on_hold = self._travel, self._cases.coolant, demands.on_hold
        case = self._cases.gather(state.risk, points, demands, state.retreats.starved)
        allowance = np.minimum(travel.burst, state.allowance + travel.refill_per_s * dt_s)
        wanted, floor, ours = travel.sign * setting, case.dew_floor, _IS_OURS.take(case.holder)
        # Where an earlier run's value is still in force, its last write counts as a whole burst.
        since_s = np.fmax(points.actuators.since_write_s, 0.0)
        refilled = np.minimum(travel.burst, travel.refill_per_s * since_s)
        allowance = np.where(np.isnan(state.risk) & ours, refilled, allowance)
        allowance -= np.fmax(case.risk - state.risk, 0.0)

        giving_up = on_hold
        # An air handler's coil is made to drip, and a rack's hoses are not. So where air
        # would be handed back, coolant is kept as near its floor as it may go.
        floor = np.where(coolant, np.minimum(floor, case.furthest), floor)
        if hand_back:
            kept = coolant & (ours | (case.risk < floor))  # What was found may be too cold by now.
            wanted = np.where(kept, travel.safe, wanted)
            giving_up = on_hold | ~(kept | case.tripped | case.hurried)

        # The plant's coils may drip meanwhile, and a leap in its water would stop a chiller.
        gradual = self._cases.of_plant & (ours | ~np.isnan(wanted)) & (case.risk < floor)
        wanted = np.where(gradual, np.fmax(wanted, travel.up(floor)), wanted)
        draft = self._paced(case, wanted, allowance)
        reached = np.where(gradual, np.minimum(floor, travel.down(draft.risk)), floor)
        # A value that the building chose for itself is left be, short of a fail-safe.
        answerable = ours | case.fail_safe | (draft.risk != case.risk)
        self._cap(draft, case, answerable)
        self._floor(draft, case, answerable, ours, reached)
        draft.risk[np.abs(draft.risk - case.risk) < travel.half_step] = math.nan  # Already so.
        release = self._leave_alone(draft, case, floor, giving_up)
        wet = self._keep_dry(draft, case, floor, release)

        retreats = self._retreats.follow(state.retreats, case, draft.risk, dt_s)
        low, high = self._to_leave(case, floor)
        # Unfed, a unit's watchdog would undo what a hold has kept.
        protects = (case.risk <= low + travel.step) | (case.tripped & (case.risk <= high))
        heartbeat = self._retreats.heartbeat(retreats, release & ~(on_hold & ours & protects))
        setting = travel.sign * draft.risk
        return CoolingState(case.risk, allowance, retreats), CoolingWrites(
            setting,
            release,
            draft.verdict,
            heartbeat,
            case.tripped,
            wet,
            self._needs(low, high, demands.zones),
        )

    def _to_leave(self, case: Case, floor: Floats) -> tuple[Floats, Floats]:
        """The least and the most risk that a hand-back may leave.

        A BMS that withdraws `enable`, or a site file that withdraws the lever, gets all of it back.
        """
        travel, binds = self._travel, ~(case.refused | self._disabled)
        # A plant's own controller may well run its water under the dew point, to dry the air.
        dry = binds & ~self._cases.of_plant & (floor <= case.furthest + EPSILON)
        low = np.where(dry, travel.up(floor), -math.inf)
        high = np.where(binds & case.tripped, np.maximum(travel.safe, low), math.inf)
        # With no read-back yet the floor is unknown too, so the last run's word stands.
        unknown = binds & np.isnan(case.risk)
        return np.where(unknown, math.nan, low), np.where(unknown, math.nan, high)

    def _needs(self, low: Floats, high: Floats, zones: ZoneStatus) -> SettingNeeds:
        dew = Cause.DEW_POINT.of(self._cases.worst_zone(fill(zones.dew_floor_c, math.inf)))
        trip = Cause.TRIP.of(self._cases.worst_zone(zones.tripped.astype(float)))
        dew, trip, rising = dew * np.isfinite(low), trip * np.isfinite(high), self._travel.sign > 0
        return SettingNeeds(
            least=np.where(rising, low, -high),
            most=np.where(rising, high, -low),
            least_need=np.where(rising, dew, trip),
            most_need=np.where(rising, trip, dew),
        )

    def _paced(self, case: Case, wanted: Floats, allowance: Floats) -> _Draft:
        """The proposal, as far as it may go for now. A move toward safety is never delayed."""
        travel, stays = self._travel, np.isnan(wanted)
        target = travel.within(wanted + travel.half_step - 2 * EPSILON)
        draft = _Draft(target, _OF_HOLDER.take(case.holder))
        draft.amend(stays, case.risk, Verdict.NOT_PROPOSED)
        draft.amend(np.abs(target - wanted) > travel.half_step + EPSILON, target, Verdict.BOUND)
        start = travel.nearest(case.risk)
        rises = target > start
        # A long move waits for whole bursts, since every write wears the unit's flash.
        slewed = np.where(allowance >= travel.burst, start + travel.burst, case.risk)
        draft.amend(rises & (target - start > allowance + EPSILON), slewed, Verdict.SLEW)
        draft.amend(rises & case.spent, case.risk, Verdict.WRITE_BUDGET)
        draft.amend(rises & case.settling, case.risk, Verdict.LEAST_RUN)
        draft.amend(rises & case.riding, case.risk, Verdict.COOLING_LOST)
        stays |= rises
        draft.amend(stays & case.held, case.risk, Verdict.HOLD)
        draft.amend(stays & case.fail_safe, case.risk, Verdict.FAIL_SAFE)
        draft.amend(stays & case.tripped, case.risk, Verdict.TRIP)
        draft.amend(case.unread, case.risk, Verdict.NO_READ_BACK)
        return draft

    def _cap(self, draft: _Draft, case: Case, answerable: Bools) -> None:
        """The lowest limit binds, and the first of several equal ones gives the verdict."""
        travel = self._travel
        draft.cap(answerable, travel.high, Verdict.BOUND)
        draft.cap(case.tripped, travel.safe, Verdict.TRIP)
        draft.cap(case.fail_safe, travel.safe, Verdict.FAIL_SAFE)
        draft.cap(case.hurried, travel.safe, Verdict.COOLING_LOST)
        draft.cap(answerable & case.unread, travel.safe, Verdict.NO_READ_BACK)
        draft.cap(answerable, case.furthest, Verdict.UNATTENDED)
        draft.cap(answerable, travel.within(case.peer_limit), Verdict.PEER)

    def _floor(
        self, draft: _Draft, case: Case, answerable: Bools, ours: Bools, dew_floor: Floats
    ) -> None:
        travel = self._travel
        by_dew = dew_floor > travel.low
        floor = np.where(by_dew, travel.up(dew_floor), travel.low)
        # A value that the building chose for itself is not ours to raise.
        floor = np.where(~ours & (draft.risk <= case.risk), np.minimum(floor, case.risk), floor)
        under = answerable & (draft.risk < floor)
        draft.amend(under & ~by_dew, floor, Verdict.BOUND)
        draft.amend(under & by_dew, floor, Verdict.DEW_POINT)

    def _leave_alone(self, draft: _Draft, case: Case, dew_floor: Floats, giving_up: Bools) -> Bools:
        """Writes nothing where that is not for us to do. Returns those that are handed back."""
        overridden = (case.holder == Holder.OTHER.value) & ~case.tripped
        no_dry_value = dew_floor > case.furthest + EPSILON  # None that is also safe to leave.
        draft.amend(np.isnan(case.risk), math.nan, Verdict.NO_READ_BACK)
        draft.amend(overridden, math.nan, Verdict.OTHER_WRITER)
        draft.amend(no_dry_value, math.nan, Verdict.DEW_POINT)
        draft.amend(case.blind, math.nan, Verdict.PLANT_UNREAD)
        draft.amend(giving_up, math.nan, Verdict.HANDED_BACK)
        draft.amend(case.forbidden, math.nan, Verdict.NOT_PERMITTED)
        draft.amend(self._disabled, math.nan, Verdict.DISABLED)
        release: Bools = no_dry_value | case.blind | giving_up | case.forbidden | self._disabled
        return release

    def _keep_dry(self, draft: _Draft, case: Case, floor: Floats, release: Bools) -> Bools:
        """Raises coolant to its floor whoever chose it, short of an operator's override.

        Returns the setpoints that are still under it, by more than a register's rounding.
        """
        travel, coolant = self._travel, self._cases.coolant
        under = coolant & (fill(draft.risk, case.risk) < floor - travel.step / 4)
        may_raise = ~release & (draft.verdict != Verdict.OTHER_WRITER.value)
        draft.amend(under & may_raise, np.maximum(travel.up(floor), travel.low), Verdict.DEW_POINT)
        wet: Bools = coolant & (fill(draft.risk, case.risk) < case.dew_floor - travel.step / 4)
        return wet

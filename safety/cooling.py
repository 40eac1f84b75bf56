"""The rules for setpoints, fans and pumps.

They work in *risk*: a setpoint as it is and a fan speed negated, so that higher is always hotter.
Every move starts from the value read back, and only read-backs spend the slew allowance. So an
approval that is never carried out, as in shadow mode, leaves no trace.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from coldaisle.config.arrays import Bools, Codes, Floats, missing
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Actuator, Role
from coldaisle.models.snapshot import Holder
from coldaisle.safety.points import ABSENT, Points, Wiring
from coldaisle.safety.verdict import Verdict
from coldaisle.safety.zones import Stance, ZoneStatus

_BURST_K = 1.0
_QUARTER_HOUR_K = 5.0
"""ASHRAE's limit for any 15 minutes, beside the zone's hourly one."""
_PEER_SPREAD_K = 1.0
_RETREAT_S = 30.0
"""How long a retreat may fail before the heartbeat stops. It covers the writer's first retries."""
_EPSILON = 1e-6
_HELD = Holder.OURS, Holder.REFUSED
_FAILING = Holder.REFUSED, Holder.UNWRITABLE
_STANCE_VERDICT = {
    Stance.HOLD: Verdict.HOLD,
    Stance.FAIL_SAFE: Verdict.FAIL_SAFE,
    Stance.TRIP: Verdict.TRIP,
}
_HOLDER_VERDICT: dict[int, Verdict] = {
    Holder.OTHER: Verdict.OTHER_WRITER,
    Holder.UNWRITABLE: Verdict.UNWRITABLE,
    Holder.REFUSED: Verdict.REFUSED,
}


@dataclass(frozen=True)
class Retreat:
    """For how long an actuator has failed to make a retreat that the rules demand."""

    refused_s: float = 0.0
    unread_s: float = 0.0

    @property
    def has_failed(self) -> bool:
        return max(self.refused_s, self.unread_s) >= _RETREAT_S


_NO_RETREAT = Retreat()


@dataclass(frozen=True)
class CoolingState:
    risk: tuple[float, ...]
    """Each actuator as last read back."""
    allowance: tuple[float, ...]
    """How far it may rise now."""
    retreats: tuple[Retreat, ...]


@dataclass(frozen=True)
class CoolingWrites:
    setting: Floats
    release: Bools
    verdict: Codes
    heartbeat: Bools
    tripped: Bools
    wet: tuple[int, ...]
    """The coolant setpoints that are left under their floor."""


@dataclass(slots=True)
class _Case:
    """All that bears on one actuator at one step."""

    risk: float
    readable: bool
    holder: int
    allowance: float
    writes_left: bool
    attended: bool
    stance: Stance = Stance.FREE
    permitted: bool = True
    peer_limit: float = math.inf
    dew_floor: float = -math.inf


class _Lever:
    def __init__(self, layout: Layout, wiring: Wiring, actuator: Actuator) -> None:
        self.actuator = actuator
        self.sign = -actuator.safe_direction
        self.is_setpoint = actuator.lever == "setpoint"
        self.armed = wiring.one(Role.HEARTBEAT_ARMED, actuator.unit)
        self.running = wiring.one(Role.RUNNING, actuator.unit)
        on_return = layout.site.units[layout.units[actuator.unit]].controls == "return"
        self.supply = wiring.one(Role.SUPPLY, actuator.unit) if on_return else ABSENT

        self._step = actuator.step
        low, high = sorted((self.sign * actuator.low, self.sign * actuator.high))
        self._low, self._high = -self._down(-low), self._down(high)
        if self._low > self._high:  # No multiple of the step lies within the bounds.
            self._low = self._high = low
        self._safe = self._within(self.sign * actuator.safe)
        self._unattended = self._within(self.sign * actuator.unattended)

        # A window allows one burst on top of the steady rate, so the rate leaves room for it.
        slew = actuator.slew_per_s
        self.burst = self._down(max(self._step, _BURST_K if self.is_setpoint else slew * 60))
        windows = (slew * 3600, 3600), (_QUARTER_HOUR_K, 900)
        steady = min(max(limit - self.burst, limit / 2) / span_s for limit, span_s in windows)
        self.refill_per_s = steady if self.is_setpoint else slew

    def is_at_rest(self, points: Points, i: int, calm: dict[int, float]) -> bool:
        """Whether, with nothing proposed, no rule below could move it or hand it back.

        It is in working order, inside its bounds, and a whole step over the dew point's floor in
        each of its zones. `calm` has that floor for every zone that makes no other demand.
        """
        risk = self.sign * points.setting[i]
        furthest = self._high if points.sensor[self.armed] == 1 else self._unattended
        working = self.actuator.enabled and points.holder[i] not in _HOLDER_VERDICT
        if not (working and self._low <= risk <= furthest):
            return False
        for zone in self.actuator.zones:
            if zone not in calm:
                return False
            if self.is_setpoint and not risk - self._step >= calm[zone]:
                return False
            if points.sensor[self.supply] < calm[zone]:
                return False
        return True

    def decide(self, case: _Case, wanted: float, hand_back: bool) -> tuple[float, bool, Verdict]:
        """The risk to write (NaN for none), whether to hand back instead, and why."""
        furthest = self._high if case.attended else self._unattended
        if not self.actuator.enabled:
            return math.nan, True, Verdict.DISABLED
        if not case.permitted:
            return math.nan, True, Verdict.NOT_PERMITTED
        if hand_back and case.stance < Stance.TRIP:
            return math.nan, True, Verdict.HANDED_BACK
        if case.dew_floor > furthest + _EPSILON:  # No value is both dry and safe to leave.
            return math.nan, True, Verdict.DEW_POINT
        if case.holder == Holder.OTHER and case.stance < Stance.TRIP:
            return math.nan, False, Verdict.OTHER_WRITER
        if math.isnan(case.risk):
            return math.nan, False, Verdict.NO_READ_BACK

        target, verdict = self._paced(case, wanted)
        if target != case.risk or case.holder in _HELD or case.stance >= Stance.FAIL_SAFE:
            target, verdict = self._capped(case, target, verdict, furthest)
            target, verdict = self._floored(case, target, verdict)
        in_force = abs(target - case.risk) < self._step / 2
        return math.nan if in_force else target, False, verdict

    def follow(self, retreat: Retreat, case: _Case, written: float, dt_s: float) -> Retreat:
        """Brings `retreat` up to date with this step, at which the risk `written` is approved."""
        # A unit under local control reads back as safe, but may return to the value that it would
        # not leave as soon as it is fed. So no reading ends a refusal: only the BMS's `enable`.
        if retreat.refused_s >= _RETREAT_S and case.permitted:
            return retreat
        if not written < case.risk:
            return _NO_RETREAT
        if not case.readable:  # The writer sends nothing to a point that it cannot read.
            return Retreat(retreat.refused_s, retreat.unread_s + dt_s)
        limit = self._high if case.attended else self._unattended
        if case.stance >= Stance.FAIL_SAFE:
            limit = self._safe
        if case.holder in _FAILING and case.risk - limit >= self._step / 2:
            return Retreat(retreat.refused_s + dt_s)
        return _NO_RETREAT

    def _paced(self, case: _Case, wanted: float) -> tuple[float, Verdict]:
        """The proposal, as far as it may go for now. A move toward safety is never delayed."""
        if not case.readable:
            return case.risk, Verdict.NO_READ_BACK
        if math.isnan(wanted):
            return case.risk, _STANCE_VERDICT.get(case.stance, Verdict.NOT_PROPOSED)
        target = self._within(wanted + self._step / 2 - 2 * _EPSILON)
        verdict = _HOLDER_VERDICT.get(case.holder, Verdict.APPROVED)
        if abs(target - wanted) > self._step / 2 + _EPSILON:
            verdict = Verdict.BOUND
        start = self._nearest(case.risk)
        if target <= start:
            return target, verdict
        if case.stance > Stance.FREE:
            return case.risk, _STANCE_VERDICT[case.stance]
        if not case.writes_left:
            return case.risk, Verdict.WRITE_BUDGET
        if target - start <= case.allowance + _EPSILON:
            return target, verdict
        # A long move waits for whole bursts, since every write wears the unit's flash.
        return (start + self.burst if case.allowance >= self.burst else case.risk), Verdict.SLEW

    def _capped(
        self, case: _Case, target: float, verdict: Verdict, furthest: float
    ) -> tuple[float, Verdict]:
        limits = [(self._high, Verdict.BOUND), (furthest, Verdict.UNATTENDED)]
        if case.peer_limit < math.inf:
            limits.append((self._within(case.peer_limit), Verdict.PEER))
        if case.stance >= Stance.FAIL_SAFE:
            limits.append((self._safe, _STANCE_VERDICT[case.stance]))
        if not case.readable:
            limits.append((self._safe, Verdict.NO_READ_BACK))
        limit, why = min(limits)
        return (limit, why) if target > limit else (target, verdict)

    def _floored(self, case: _Case, target: float, verdict: Verdict) -> tuple[float, Verdict]:
        floor, why = self._low, Verdict.BOUND
        if case.dew_floor > floor:
            floor, why = -self._down(-case.dew_floor), Verdict.DEW_POINT
        # A value that the building chose for itself is not ours to raise.
        if case.holder not in _HELD and target <= case.risk:
            floor = min(floor, case.risk)
        return (floor, why) if target < floor else (target, verdict)

    def dew_floor(self, case: _Case, floor_c: float, points: Points) -> float:
        if math.isnan(floor_c):
            return min(self._safe, case.risk)
        # A return-air setpoint says little of the supply, so that is judged as measured.
        if points.sensor[self.supply] < floor_c:
            return max(floor_c, min(self._unattended, self._nearest(case.risk)))
        return floor_c

    def _nearest(self, risk: float) -> float:
        return risk if math.isnan(risk) else self._down(risk + self._step / 2)

    def _down(self, risk: float) -> float:
        return math.floor(risk / self._step + _EPSILON) * self._step

    def _within(self, risk: float) -> float:
        return max(self._low, self._down(min(max(risk, self._low), self._high)))


class _CoolantSetpoint(_Lever):
    """An air handler's coil is made to drip, and a rack's hoses are not.

    So this setpoint is raised to its floor whoever chose it, short of an operator's override,
    and is kept as near the floor as it may go where air would be handed back.
    """

    def decide(self, case: _Case, wanted: float, hand_back: bool) -> tuple[float, bool, Verdict]:
        floor = min(case.dew_floor, self._high if case.attended else self._unattended)
        if hand_back and (case.holder in _HELD or case.risk < floor):
            hand_back, wanted = False, self._safe  # What was found may be too cold by now.
        risk, let_go, verdict = super().decide(replace(case, dew_floor=floor), wanted, hand_back)
        if let_go or verdict is Verdict.OTHER_WRITER or not self.is_under(floor, case, risk):
            return risk, let_go, verdict
        return -self._down(-floor), False, Verdict.DEW_POINT

    def is_under(self, floor: float, case: _Case, written: float) -> bool:
        """By more than a register's rounding."""
        return (case.risk if math.isnan(written) else written) < floor - self._step / 4

    def dew_floor(self, case: _Case, floor_c: float, points: Points) -> float:
        return case.risk if math.isnan(floor_c) else floor_c


class Cooling:
    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._levers = [
            _CoolantSetpoint(layout, wiring, actuator)
            if actuator.lever == "setpoint" and layout.zone_is_liquid[actuator.zones[0]]
            else _Lever(layout, wiring, actuator)
            for actuator in layout.actuators
        ]
        self._setpoints = [(i, lever) for i, lever in enumerate(self._levers) if lever.is_setpoint]
        self._unit = np.array([actuator.unit for actuator in layout.actuators], np.int64)
        self._unit_count = len(layout.units)

    def start(self) -> CoolingState:
        count, bursts = len(self._levers), tuple(lever.burst for lever in self._levers)
        return CoolingState((math.nan,) * count, bursts, (_NO_RETREAT,) * count)

    def review(
        self,
        state: CoolingState,
        points: Points,
        dt_s: float,
        zones: list[ZoneStatus],
        wanted: Floats,
        hand_back: bool,
    ) -> tuple[CoolingState, CoolingWrites]:
        risks, allowances = self._read_back(state, points, dt_s)
        peer_limits, starved = self._peer_limits(risks, points), self._starved(state.retreats)
        calm = {
            index: zone.dew_floor_c
            for index, zone in enumerate(zones)
            if zone.cooling is Stance.FREE and zone.permitted and zone.watched
            if index not in peer_limits and not hand_back
        }
        # These are the answers for an actuator at rest, as most are at most steps.
        count = len(self._levers)
        setting, verdicts = missing(count), np.full(count, Verdict.NOT_PROPOSED.value, np.uint8)
        release, tripped = np.zeros(count, bool), np.zeros(count, bool)
        retreats, wet = [_NO_RETREAT] * count, []
        for i, (lever, value) in enumerate(zip(self._levers, wanted.tolist(), strict=True)):
            fed = lever.actuator.unit not in starved
            if fed and math.isnan(value) and lever.is_at_rest(points, i, calm):
                continue
            case = self._case(i, risks[i], allowances[i], points, zones, peer_limits)
            case.attended &= fed
            risk, release[i], verdicts[i] = lever.decide(case, lever.sign * value, hand_back)
            setting[i], tripped[i] = lever.sign * risk, case.stance is Stance.TRIP
            retreats[i] = lever.follow(state.retreats[i], case, risk, dt_s)
            if isinstance(lever, _CoolantSetpoint) and lever.is_under(case.dew_floor, case, risk):
                wet.append(i)

        after = CoolingState(tuple(risks), tuple(allowances), tuple(retreats))
        heartbeat = np.zeros(self._unit_count, bool)
        heartbeat[self._unit[~release]] = True
        for unit in self._starved(after.retreats):
            heartbeat[unit] = False
        return after, CoolingWrites(setting, release, verdicts, heartbeat, tripped, tuple(wet))

    def _read_back(
        self, state: CoolingState, points: Points, dt_s: float
    ) -> tuple[list[float], list[float]]:
        """Each actuator's risk, and its allowance once any rise since the last step is paid for."""
        risks, allowances = [], []
        for lever, setting, before, allowance in zip(
            self._levers, points.setting, state.risk, state.allowance, strict=True
        ):
            risk = before if math.isnan(setting) else lever.sign * setting
            if allowance != lever.burst:
                allowance = min(lever.burst, allowance + lever.refill_per_s * dt_s)
            risks.append(risk)
            allowances.append(allowance - (risk - before) if risk > before else allowance)
        return risks, allowances

    def _starved(self, retreats: tuple[Retreat, ...]) -> set[int]:
        """The units that only their own watchdog can still bring to safety."""
        if retreats.count(_NO_RETREAT) == len(retreats):
            return set()
        pairs = zip(self._levers, retreats, strict=True)
        return {lever.actuator.unit for lever, retreat in pairs if retreat.has_failed}

    def _case(
        self,
        i: int,
        risk: float,
        allowance: float,
        points: Points,
        zones: list[ZoneStatus],
        peer_limits: dict[int, float],
    ) -> _Case:
        lever = self._levers[i]
        case = _Case(
            risk,
            not math.isnan(points.setting[i]),
            points.holder[i],
            allowance,
            points.writes_last_day[i] < lever.actuator.writes_per_day,
            attended=points.sensor[lever.armed] == 1,
        )
        for index in lever.actuator.zones:
            zone = zones[index]
            case.stance = max(case.stance, zone.cooling)
            case.permitted &= zone.permitted
            case.attended &= zone.watched
            if lever.is_setpoint:
                case.peer_limit = min(case.peer_limit, peer_limits.get(index, math.inf))
                case.dew_floor = max(
                    case.dew_floor, lever.dew_floor(case, zone.dew_floor_c, points)
                )
        return case

    def _peer_limits(self, risks: list[float], points: Points) -> dict[int, float]:
        """By zone. A unit stuck at a cold setpoint would take the whole load from warmer ones."""
        limits: dict[int, float] = {}
        for i, lever in self._setpoints:
            follows = (
                not math.isnan(points.setting[i])
                and points.writes_last_day[i] < lever.actuator.writes_per_day
                and points.holder[i] not in _HOLDER_VERDICT
            )
            if follows or points.sensor[lever.running] == 0:
                continue
            stuck_c = lever.actuator.safe if math.isnan(risks[i]) else risks[i]
            for zone in lever.actuator.zones:
                limits[zone] = min(limits.get(zone, math.inf), stuck_c + _PEER_SPREAD_K)
        return limits

"""Whether the hall is safe, and who is in charge of it."""

from typing import Any

import numpy as np

from coldaisle.base.arrays import Codes
from coldaisle.base.words import first_few
from coldaisle.config.envelope import envelope_of
from coldaisle.config.layout import Layout
from coldaisle.gateway.frame import Frame
from coldaisle.gateway.live_state import LiveState
from coldaisle.gateway.standing import Standing
from coldaisle.gateway.web.facility import failures_of
from coldaisle.gateway.web.history import OBJECTIVES, RecentHistory
from coldaisle.gateway.web.moves import gpu_moves, kept_now
from coldaisle.models.slowdown import SLOWDOWN_TEXT, Slowdown
from coldaisle.models.snapshot import Holder, Quality
from coldaisle.safety.alarms import Alarm
from coldaisle.safety.verdict import Verdict

View = dict[str, Any]
READINGS = "gpus", "sensors", "actuators", "serving"
_NAMES_SHOWN = 5
_NEAR_TRIP_K = 1.0
_BUDGETS_SPENT = 4
"""This and the last are the thresholds of deploy/alerts.yml."""
_LEAST_LATE = 10
"""Fewer late requests than this may be chance."""
_ALARMS = {
    Alarm.REFUSED: ("critical", "the last write did not read back"),
    Alarm.GUARD: ("critical", "cut by the thermal guard"),
    Alarm.CEILING_IGNORED: ("critical", "faster than the clock ceiling"),
    Alarm.DEW_POINT: ("critical", "no allowed value clears the dew point"),
    Alarm.CONDENSATION: ("critical", "too near the dew point"),
    Alarm.BUDGET_EXCEEDED: ("critical", "the meter reads over the limit"),
    Alarm.BUDGET_UNREACHABLE: ("critical", "the lowest caps may exceed the limit"),
    Alarm.OTHER_WRITER: ("warning", "set by an operator or another program"),
    Alarm.NO_POWER: ("warning", "no power reading"),
    Alarm.UNWRITABLE: ("warning", "no route for a write"),
    Alarm.WRITE_BUDGET: ("warning", "the day's writes are spent"),
    Alarm.UNATTENDED: ("warning", "the heartbeat is not armed"),
    Alarm.BUDGET_LIMITED: ("warning", "a lowered limit is in force"),
}


def standing_view(board: LiveState) -> View:
    controls = board.controls
    standing = controls.standing if controls else Standing()
    view = {"mode": board.mode, **standing.view(), "kept": controls.left_kept if controls else []}
    if controls and standing.holds:
        left = controls.not_handed_back
        view["hold"] = view["hold"] | {"handing_back": left is None, "not_handed_back": left or []}
        if board.active and board.latest and not standing.gives_everything:
            view["kept"] += board.once("kept", kept_now)
    return view


def status_view(board: LiveState) -> View:
    """Small, and of this instant. What rests on the last step is built once, under "step"."""
    now_s, frame, standing = board.clock(), board.latest, standing_view(board)
    step = board.once("step", _step_view) if frame else None
    concerns = _own_concerns(board, standing)
    if frame:
        concerns += board.once("concerns", _concerns)
        concerns += board.once("lateness", lambda frame: _lateness(frame, board.history))
    concerns.sort(key=lambda concern: concern["level"])
    condition = concerns[0]["level"] if concerns else "ok"
    return {
        "site": board.site.name,
        "demo": board.is_demo,
        **standing,
        "active": board.active,
        "leader": board.standby or None,
        "condition": "unknown" if board.is_stale else condition,
        "concerns": concerns,
        "now_s": now_s,
        "age_s": round(now_s - frame.time_s, 3) if frame else None,
        "stale": board.is_stale,
        "stale_after_s": board.stale_after_s,
        "period_s": board.site.control.period_s,
        "started_s": board.started_s,
        "steps": board.steps,
        "layout": board.layouts,
        "step": step,
    }


def fail_safe_zones(frame: Frame) -> list[str]:
    zones = zip(frame.layout.zones, frame.interlock.zones.fail_safe, strict=True)
    return [name for name, fail_safe in zones if fail_safe]


def slowed_counts(frame: Frame) -> dict[str, int]:
    counts = np.bincount(frame.decision.slowdown, minlength=len(Slowdown)).tolist()
    return {cause.name.lower(): counts[cause] for cause in Slowdown if cause}


def _step_view(frame: Frame) -> View:
    screened, thermal, plan = frame.decision.screened, frame.decision.thermal, frame.plan
    trusted = ~np.isnan(frame.margin_k)
    readings = {}
    for kind in READINGS:
        part = getattr(screened, kind)
        read = part.age_s[np.isfinite(part.age_s)]
        readings[kind] = {
            "count": len(part.quality),
            "trusted": (part.quality == Quality.GOOD).sum(),
            "oldest_s": read.max() if len(read) else None,
        }
    return {
        "time_s": frame.time_s,
        "fail_safe": fail_safe_zones(frame),
        "unguarded": _unguarded(frame),
        "unmet_failures": [f.key for f in failures_of(frame.layout) if f.verdict == "not_met"],
        "least_ride_through_s": np.fmin.reduce(
            frame.controller.ride_through.seconds, initial=np.nan
        ),
        "readings": readings,
        "least_margin_k": np.fmin.reduce(frame.margin_k, initial=np.nan),
        "hottest_inlet_c": np.fmax.reduce(frame.inlet_c, initial=np.nan),
        "gpu_power_w": frame.gpu_power_w,
        "throttling": (thermal.throttling & trusted).sum(),
        "slowed": slowed_counts(frame),
        "ours": {
            kind: (getattr(screened, kind).holder == Holder.OURS).sum()
            for kind in ("gpus", "actuators", "steering")
        },
        "plan": plan and {"time_s": plan.time_s, "solve_ms": plan.solve_ms},
        "gpus_by_reason": gpu_moves(frame.decision),
    }


def _concern(level: str, text: str) -> View:
    return {"level": level, "text": text}


def _some(names: list[str]) -> str:
    return first_few(names, _NAMES_SHOWN)


def _own_concerns(board: LiveState, standing: View) -> list[View]:
    found = []
    if standing["trips"]:
        found.append(_concern("critical", f"tripped: {_some(list(standing['trips']))}"))
    if hold := standing["hold"]:
        if hold["not_handed_back"]:
            found.append(_concern("critical", f"not handed back: {_some(hold['not_handed_back'])}"))
        is_bare = any(each["everything"] for each in standing["holds"])
        if is_bare and board.latest and (names := board.once("step", _step_view)["unguarded"]):
            text = f"all is given back, so only breakers guard these power limits: {_some(names)}"
            found.append(_concern("warning", text))
    if board.controls and (kept := board.controls.left_kept):
        found.append(_concern("warning", f"still kept by an earlier run: {_some(kept)}"))
    if board.controls:
        found += (_concern("warning", fault) for fault in board.controls.faults)
    if board.journal_fault:
        found.append(_concern("warning", f"the journal is paused: {board.journal_fault}"))
    if board.election_fault:
        found.append(_concern("warning", f"leader election: {board.election_fault}"))
    return found


def _lateness(frame: Frame, history: RecentHistory) -> list[View]:
    pools, found = frame.layout.site.pools, []
    latency = {objective: history.latency(objective, frame.time_s) for objective in OBJECTIVES}
    for objective, figures in latency.items():
        names = []
        for p, (name, pool) in enumerate(pools.items()):
            late = figures["late_least"][p]
            missed = late > _BUDGETS_SPENT * pool.violation_budget
            # An engine's histogram also counts the long prompts that are excused.
            if objective == "ttft" and pool.ttft_prefill_multiple:
                missed = figures["mean_s"][p] > pool.ttft_s
            if missed and late * figures["count"][p] >= _LEAST_LATE:
                names.append(f"pools.{name}")
        if names:
            what = "first tokens" if objective == "ttft" else "later tokens"
            found.append(_concern("warning", f"{what} miss the latency objective: {_some(names)}"))
    return found


def _unguarded(frame: Frame) -> list[str]:
    """The budgets that cannot carry their servers flat out."""
    layout = frame.layout
    over = layout.worst_draw_w(layout.gpu_max_w) > frame.budget_limit_w
    return [f"budgets.{layout.budgets[i]}" for i in np.flatnonzero(over)]


def _concerns(frame: Frame) -> list[View]:
    layout, decision, alarms = frame.layout, frame.decision, frame.interlock.alarms
    trusted, thermal = ~np.isnan(frame.margin_k), decision.thermal
    zones = [f"zones.{name}" for name in layout.zones]
    envelopes = [envelope_of(zone) for zone in layout.site.zones.values()]
    warm = frame.inlet_c > np.array([envelope.inlet_max_c for envelope in envelopes])
    trips_c = np.array([envelope.inlet_trip_c for envelope in envelopes])
    hot = warm & (frame.inlet_c > trips_c - _NEAR_TRIP_K)
    budgets = [f"budgets.{name}" for name in layout.budgets]
    unmetered_over = np.isnan(frame.meter_w) & (frame.budget_w > frame.budget_limit_w)
    plant = frame.interlock.plant
    refused = [*(~frame.interlock.zones.permitted).tolist(), not plant.permitted]
    found = []

    def add(level: str, text: str, among: Any, names: list[str] | None = None) -> None:
        """Without names, they are GPUs."""
        if len(which := np.flatnonzero(among)):
            shown = _some([names[i] for i in which]) if names else _gpus(layout, which)
            found.append(_concern(level, f"{text}: {shown}"))

    add("critical", "in fail-safe", frame.interlock.zones.fail_safe.tolist(), zones)
    add("critical", "the cooling is lost", frame.interlock.loss.lost, zones)
    feeds, outage = [f"feeds.{name}" for name in layout.feeds.names], frame.interlock.feeds.outage
    add("critical", "a feed is lost", outage.lost, feeds)
    add("critical", "a phase is over its amps", frame.interlock.feeds.overloaded, feeds)
    add("critical", "a UPS module is lost", outage.modules_lost, feeds)
    add("warning", "handed back, since its readings are not trusted", [plant.blind], ["plant"])
    add("critical", "throttling", thermal.throttling & trusted)
    for level, cause in (("critical", Slowdown.POWER_BRAKE), ("warning", Slowdown.HARDWARE)):
        add(level, SLOWDOWN_TEXT[cause], decision.slowdown == cause)
    add("critical", "the inlet is near or over its trip", hot, zones)
    add("critical", "over the limit by estimate, with no meter read", unmetered_over, budgets)
    add("warning", "close to throttling", thermal.warning & ~thermal.throttling & trusted)
    add("warning", "the inlet is over its aim", warm & ~hot, zones)
    add("warning", "handed back, since the BMS does not permit control", refused, [*zones, "plant"])
    add("warning", "cooled worse than before", thermal.degrading)
    add("warning", "held back by a power budget", frame.gpu_verdict == Verdict.BUDGET)
    pools = [f"pools.{name}" for name in layout.pools]
    add(
        "warning",
        "over its miss budget",
        frame.controller.account.short,
        pools,
    )
    # From the readings, not the alarms: those wait out the start, and show one cause of several.
    screened, unread = decision.screened, "no trusted reading"
    sensors = [sensor.key for sensor in layout.sensors]
    actuators = [actuator.key for actuator in layout.actuators]
    instances = [instance.name for instance in layout.instances]
    steered = layout.instance_route_enabled | layout.instance_batch_enabled
    add("warning", unread, screened.gpus.quality)
    add("warning", unread, screened.sensors.quality, sensors)
    add("warning", unread, screened.actuators.quality, actuators)
    add("warning", f"{unread} from the engine", screened.serving.quality, instances)
    add("warning", f"{unread} from the router", screened.steering.quality * steered, instances)
    named: list[tuple[Codes, list[str] | None]] = [
        (alarms.gpus, None),
        (alarms.sensors, sensors),
        (alarms.actuators, actuators),
        (alarms.budgets, budgets),
        (alarms.instances, instances),
    ]
    for codes, names in named:
        if codes.any():
            for alarm, (level, text) in _ALARMS.items():
                add(level, text, codes == alarm, names)
    if decision.proposal.hand_back:
        found.append(_concern("critical", "handed back: the controller distrusts its own model"))
    if frame.controller.tracker.failing:
        found.append(_concern("warning", "the planner is failing"))
    return found


def gpu_name(layout: Layout, slot: int) -> str:
    server = layout.servers[layout.gpu_server[slot]]
    return f"{server.name}/{slot - server.slots.start}"


def _gpus(layout: Layout, slots: Any) -> str:
    shown = ", ".join(gpu_name(layout, slot) for slot in slots[:_NAMES_SHOWN])
    return shown if len(slots) <= _NAMES_SHOWN else f"{len(slots):,} GPUs, such as {shown}"

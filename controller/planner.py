"""The half-hour plan: setpoints, fans and clocks for the least total energy.

    minimise    mean of (GPUs + rest of the servers + cooling) + a price on each move
    over        each team's setpoint, each zone's fan speed and each group's clock, at each step
    subject to  the room's dynamics, the levers' bounds, and these, all soft:
                inlet aim, inlet limit, dew point, airflow, latency, GPU temperature, power budgets

Costs are in percent of the hall's rated heat, so that the weights fit any size of hall.
"""

import time
from typing import Any

import casadi as ca
import numpy as np

from coldaisle.config.arrays import Bools, group_sum
from coldaisle.config.layout import Layout
from coldaisle.controller.groups import Groups
from coldaisle.controller.plan import STARTS_S, STEPS_S, Plan, PlanRequest, Range
from coldaisle.controller.program import Program, Solution
from coldaisle.models.commands import Why
from coldaisle.models.room import soft_max

# The order matters more than the values. A tenth of the clock saves about 6% of power and a kelvin
# about 0.7%, so latency outbids energy and the inlet aim, and the hard limits outbid latency.
_INLET_AIM_PER_K = 3.0
_GPU_HEAT_PER_K = 3.0
_LATENCY_PER_CLOCK = 2000.0
_INLET_LIMIT_PER_K = 1000.0
_DEW_POINT_PER_K = 100.0
_BUDGET_PER_PERCENT = 500.0
_AIR_SHORTAGE_PER_PERCENT = 0.5
# Above the energy that is in doubt, and below every limit.
_TRIAL_PER_K = 1.0
_SETPOINT_MOVE_PER_K = 0.03
_FAN_MOVE_PER_SHARE = 0.3

# Supplied over drawn air: a burst may top the recent peak, and hot servers draw more.
_AIR_SPARE = 1.15
_IMMINENT_S = 240.0
_HURRY_K = 0.5
_MAX_ITERATIONS = 200
# A dual below this is the interior-point method's residue, not a limit that binds.
_BINDING_PRICE = 1e-3


class Planner:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._groups = Groups.of(layout)
        self._program: Program[PlanRequest] | None = None

    def solve(self, request: PlanRequest) -> Plan:
        """The first call also builds the program."""
        if self._program is None:
            self._program = _formulate(self._groups, request)
        started_s = time.perf_counter()
        solution = self._program.solve(request)
        solve_ms = (time.perf_counter() - started_s) * 1e3
        if not solution.solved:
            return Plan.failed(request.time_s, solution.status, solve_ms)
        values = solution.values
        # GPU heat and budgets are left to the allocator, which sees each GPU. A far-off shortage
        # of cooling rests on a trend, which may well turn: it is no reason to slow work now.
        imminent = solution.prices["inlet_limit"][:, STARTS_S < _IMMINENT_S]
        short_of_cooling = np.append(imminent.max(axis=1) > _BINDING_PRICE, False)
        slowed = values["latency_excess"][:, 0] > 0.005
        return Plan(
            time_s=request.time_s,
            solved=True,
            status=solution.status,
            solve_ms=solve_ms,
            setpoint_c=values["setpoint"][self._groups.zone_team],
            fan=values["fan"],
            inlet_c=values["inlet"],
            zone_reason=tuple(
                self._reason(zone, request, solution) for zone in range(len(self._layout.zones))
            ),
            unhurried=self._unhurried(request, solution),
            clock=values["clock"],
            power_w=values["power"],
            group_why=np.where(
                slowed & short_of_cooling[self._groups.zone], Why.COOLING, Why.UNTOUCHED
            ).astype(np.uint8),
        )

    def _unhurried(self, request: PlanRequest, solution: Solution) -> Bools:
        prices, zones, team = solution.prices, request.zones, self._groups.zone_team
        price = (prices["inlet_aim"] + prices["inlet_limit"]).sum(axis=1)
        price += group_sum(prices["gpu_heat"].sum(axis=1), self._groups.zone, len(team))
        over_k = zones.supply_c + zones.rise_k - zones.inlet_aim_c
        return ~np.isin(team, team[(price > _BINDING_PRICE) | (over_k > _HURRY_K)])

    def _budgets_of(self, zone: int) -> Any:
        return self._groups.in_budget[:, self._groups.zone == zone].any(axis=1)

    def _reason(self, zone: int, request: PlanRequest, solution: Solution) -> str:
        """The limit that costs most, in words."""
        prices, zones = solution.prices, request.zones
        last_c = solution.values["setpoint"][self._groups.zone_team[zone], -1]
        if zones.trial_side[zone] and abs(last_c - zones.trial_c[zone]) < 0.25:
            side = "warmer" if zones.trial_side[zone] > 0 else "colder"
            return f"trying {last_c:.1f} °C for a while, to learn whether {side} air is cheaper"
        inlet_c, aim_c = solution.values["inlet"][zone].max(), zones.inlet_aim_c[zone]
        inlet = f"as warm as the inlet limit allows: the hottest will reach {inlet_c:.1f} °C"
        if inlet_c > aim_c + 0.2:
            inlet = f"the hottest inlet would reach {inlet_c:.1f} °C, over the aim of {aim_c:g} °C"
        reasons = {
            inlet: prices["inlet_aim"][zone].sum() + prices["inlet_limit"][zone].sum(),
            "the hottest GPUs need this air to stay under their throttle point": (
                prices["gpu_heat"][self._groups.zone == zone].sum()
            ),
            "colder servers draw less, which leaves more of the power budget for GPUs": (
                prices["budget"][self._budgets_of(zone)].sum() if "budget" in prices else 0
            ),
            "the supply must stay above the dew point": prices["dew_point"][zone].sum(),
            "least total power for servers and cooling together": _BINDING_PRICE,
        }
        return max(reasons, key=lambda reason: reasons[reason])


def _formulate(groups: Groups, example: PlanRequest) -> Program[PlanRequest]:
    program = Program(example)
    given = program.inputs
    room, zones, outlook = given.room, given.zones, given.groups
    zone_count, steps = len(groups.zone_team), len(STEPS_S)
    in_zone = ca.sparsify(ca.DM((np.arange(zone_count)[:, None] == groups.zone).astype(float)))
    in_budget = ca.sparsify(ca.DM(groups.in_budget)) if groups.in_budget.size else None
    percent_per_w = 100 / ca.sum1(room.capacity_w)
    # Each limit is priced by the share of the hall and of the horizon that it covers.
    time_share = ca.DM(STEPS_S / STEPS_S.sum()).T
    zone_share = ca.mtimes(room.capacity_w * percent_per_w / 100, time_share)
    group_share = ca.mtimes(ca.DM(groups.size / max(groups.size.sum(), 1)), time_share)

    setpoint = _lever(program, "setpoint", given.setpoint, _SETPOINT_MOVE_PER_K, 0.1)
    fan = _lever(program, "fan", given.fan, _FAN_MOVE_PER_SHARE, 0.01)
    clock = program.variable(
        "clock", (groups.count, steps), outlook.needed_clock, given.curve.knee_clock, 1
    )
    supply = program.variable("supply", (zone_count, steps), zones.supply_c, -np.inf, np.inf)

    inlets, powers, shortages = [], [], []
    for k, step_s in enumerate(STEPS_S):
        cold_gpu_w = outlook.top_draw_w[:, k] * given.curve.share_above_knee(clock[:, k])
        # Most servers breathe air nearer the supply than the hottest does.
        growth = room.server_growth(supply[:, k] + zones.rise_k / 2)
        heat_w = (ca.mtimes(in_zone, cold_gpu_w) + zones.rest_w) * growth
        target_c = setpoint[groups.zone_team.tolist(), k] + zones.offset_k
        target_c -= zones.on_return * room.coil_drop_k(heat_w, fan[:, k])
        before_c = supply[:, k - 1] if k else zones.supply_c
        program.equal(supply[:, k], room.next_supply_c(before_c, target_c, heat_w, step_s))

        cooling_w = room.cooling_power_w(heat_w, supply[:, k], zones.outside_c, fan[:, k])
        program.cost += time_share[k] * ca.sum1(heat_w + cooling_w) * percent_per_w
        # A unit that holds its return air warms its supply as soon as the load drops.
        lull_k = room.coil_drop_k(soft_max(heat_w - zones.low_heat_w, 0, 100.0), fan[:, k])
        rise_k = zones.rise_k + room.starved_rise_k(heat_w, fan[:, k]) + zones.on_return * lull_k
        inlets.append(supply[:, k] + rise_k)
        powers.append(cold_gpu_w * (1 + ca.mtimes(in_zone.T, growth - 1)))
        # A burst of load arrives faster than a fan may be rewritten.
        drawn_m3_s = soft_max(heat_w, zones.peak_heat_w, 100.0) * room.server_m3_per_j
        shortages.append(100 * (_AIR_SPARE * drawn_m3_s / room.airflow_m3_s - fan[:, k]))
    inlet, power_w = ca.horzcat(*inlets), ca.horzcat(*powers)
    program.output("inlet", inlet)
    program.output("power", power_w)

    astray_k = setpoint[groups.zone_team.tolist(), :] - zones.trial_c
    astray_k = soft_max(astray_k, -astray_k, 0.1) * zones.trial_side**2
    program.cost += _TRIAL_PER_K * ca.dot(zone_share, astray_k)

    hot_rise_k = ca.mtimes(in_zone.T, inlet) + outlook.hot_k_per_w * power_w
    limit = program.soft_limit
    limit("inlet_aim", inlet - zones.inlet_aim_c, _INLET_AIM_PER_K * zone_share)
    limit("inlet_limit", inlet - zones.inlet_limit_c, _INLET_LIMIT_PER_K * zone_share)
    limit("dew_point", zones.supply_floor_c - supply, _DEW_POINT_PER_K * zone_share)
    limit("airflow", ca.horzcat(*shortages), _AIR_SHORTAGE_PER_PERCENT * zone_share)
    limit("latency", outlook.needed_clock - clock, _LATENCY_PER_CLOCK * group_share)
    limit("gpu_heat", hot_rise_k - outlook.hot_headroom_k, _GPU_HEAT_PER_K * group_share)
    if in_budget is not None:
        over = (ca.mtimes(in_budget, power_w) - given.budget_w) * percent_per_w
        limit("budget", over, _BUDGET_PER_PERCENT * ca.repmat(time_share, over.shape[0]))
    program.build(_MAX_ITERATIONS)
    return program


def _lever(
    program: Program[PlanRequest], name: str, span: Range, move_price: float, rounding: float
) -> Any:
    """Moves are priced by their size, not its square: a few large ones spare the flash."""
    value = program.variable(name, span.low.shape, span.now, span.low, span.high)
    moves = value - ca.horzcat(span.now, value[:, :-1])
    size = ca.sum2(soft_max(moves, -moves, rounding))
    program.cost += move_price * ca.dot(span.move_price, size) / value.shape[0]
    return value

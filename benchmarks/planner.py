"""The planner beside do-mpc on the same hall, and the planner alone on larger ones.

python -m benchmarks.planner [--gpus 1024] [--plans 8]
    [--scenario day] [--seed 0] [--times 1 10 100]

The requests come from the simulated hall in closed loop, a minute apart. do-mpc gets the same
equations with choices for every server, as one problem. Times are CPU time on one core.
"""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from unittest.mock import patch

import casadi as ca
import numpy as np

from benchmarks.verdict import end, scaling
from coldaisle.base.arrays import group_mean
from coldaisle.config.layout import Layout
from coldaisle.controller.mpc.groups import Groups
from coldaisle.controller.mpc.plan import STEPS_S
from coldaisle.controller.mpc.planner import Division, Planner
from coldaisle.controller.mpc.problem import IslandShape, figures, formulate
from coldaisle.controller.mpc.solver import IPOPT_OPTIONS

SETTLE_S = 300.0
HEAT_UNIT_W = 1e4

LEAST_SPEED_UP, MOST_EXCESS = 10, 0.01
MOST_PLAN_S = {10_240: 3.0, 102_400: 30.0}
# They speed IPOPT up on a problem as large as do-mpc's.
LARGE_OPTIONS = {"min_refinement_steps": 0, "mumps_scaling": 0, "mumps_permuting_scaling": 0}


def situations(layout, scenario, seed, count):
    """What the controller knew each time that it asked for a plan."""
    from coldaisle.controller import policy
    from coldaisle.drivers.sim.hall import Hall
    from coldaisle.studies.offline import OfflineLoop

    hall, loop, requests, known = Hall(layout, scenario, seed, 1.0), OfflineLoop(layout), [], []
    ours, each_server = Groups.of(layout), Groups.of(layout, layout.gpu_server)
    with patch.object(policy, "plan_request", wraps=policy.plan_request) as spy:
        while len(requests) < count:
            decision = loop.step(hall.read())
            if decision.request and hall.time_s >= SETTLE_S:
                situation = replace(spy.call_args.args[2], added_w=0.0)
                situation = replace(situation, demand=alike(situation.demand, layout))
                requests.append(policy.plan_request(layout, ours, situation))
                known.append(policy.plan_request(layout, each_server, situation))
            hall.apply(decision.approved)
            hall.advance(layout.site.control.period_s)
    return requests, known


def alike(value, layout):
    """Each instance as its pool's mean. The fast loop answers for how they differ."""
    if is_dataclass(value):
        return type(value)(*(alike(part, layout) for part in vars(value).values()))
    pool = layout.instance_pool
    if np.shape(value) == pool.shape and value.dtype == float:
        return group_mean(value, pool, len(layout.pools))[pool]
    return value


class Explicit:
    """A stage as do-mpc takes it. Its state is setpoints, fans, who serves, and supplies."""

    def __init__(self, shape, example):
        stage, zones = formulate(shape, example), len(shape.zone_team)
        count = stage.chosen.shape[0]
        levers, free = count - zones - 4 * len(shape.size), list(range(count - zones))
        kept, supply = [*range(levers), *range(count - zones, count)], stage.chosen[-zones:]
        next_supply = ca.substitute(-stage.imbalance, supply, 0 * supply)
        self.given, self.before, self.choices = stage.given, stage.before[kept], stage.chosen[free]
        self.resolved = lambda value: ca.substitute(value, supply, next_supply)
        excess, price = (ca.vertcat(*each) for each in zip(*stage.limits.values(), strict=True))
        self.after, self.cost, self.excess = map(
            self.resolved, (stage.chosen[kept], stage.cost, excess)
        )
        self.price, self.share = price, stage.given[-1] / STEPS_S.sum()
        facts = [stage.now[kept], stage.now[free], stage.low[free], stage.high[free], price]
        self.facts = ca.Function("facts", [stage.given], facts)

    def function(self, results, *more):
        symbols = [self.before, self.choices, self.given, *more]
        return ca.Function("step", symbols, results, {"cse": True})


class WholeHall:
    """The problem with nothing merged and nothing split: every server, zone and budget at once."""

    def __init__(self, layout, example):
        self.groups = Groups.of(layout, layout.gpu_server)
        self._division = Division(self.groups, np.zeros(len(layout.zones), int))
        (self.island,) = self._division.islands
        stage = Explicit(self.island.shape, self.part(example))
        over = ca.dot(stage.price, ca.fmax(stage.excess, 0))
        self._step = stage.function([stage.after, stage.share * (stage.cost + over)])
        self.facts = stage.facts

    def part(self, request):
        return self.island.part(request, self._division.portion_w(request))

    def given(self, request):
        """A row for each step."""
        return figures(self.part(request)).T

    def cost(self, request, choices):
        given, total = self.given(request), 0.0
        state = self.facts(given[0])[0]
        for facts, chosen in zip(given, choices, strict=True):
            state, cost = self._step(state, chosen, facts)
            total += float(cost)
        return total


@dataclass(frozen=True)
class Lifted(IslandShape):
    """Each zone's heat is a variable. Otherwise all its servers would meet in the Hessian."""

    heats: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    def heat_w(self, servers_w):
        heat = ca.SX.sym("heat", len(self.zone_team))
        self.heats.append(heat)
        self.errors.append(heat - super().heat_w(servers_w) / HEAT_UNIT_W)
        return heat * HEAT_UNIT_W


class DoMpc:
    """With the IPOPT options that were tuned for this problem, and so a full warm start."""

    def __init__(self, hall, example):
        with warnings.catch_warnings(action="ignore"):  # Of optional parts that are not installed.
            import do_mpc

        self._hall, model = hall, do_mpc.model.Model("discrete")
        shape = Lifted(**vars(hall.island.shape))
        stage = Explicit(shape, hall.part(example))
        heat, heat_error = ca.vertcat(*shape.heats), stage.resolved(ca.vertcat(*shape.errors))
        names = {"_x": stage.before, "_u": stage.choices, "_tvp": stage.given, "_z": heat}
        symbols = [model.set_variable(kind, kind[1:], own.shape) for kind, own in names.items()]
        # The cost is scaled so that each zone's is as large as in our planner.
        scale, steps = len(hall.groups.zone_team), len(STEPS_S)
        parts = [scale * stage.share * stage.cost, steps * stage.share * stage.excess]
        step = stage.function([stage.after, heat_error, *parts], heat)
        after, error, *_ = step(*symbols)
        model.set_rhs("x", after)
        model.set_alg("heat", error)
        model.setup()

        self._mpc = mpc = do_mpc.controller.MPC(model)
        options = {f"ipopt.{key}": value for key, value in (IPOPT_OPTIONS | LARGE_OPTIONS).items()}
        options |= {"print_time": False, "calc_lam_p": False}
        mpc.set_param(n_horizon=steps, t_step=60.0, store_lagr_multiplier=False)
        mpc.set_param(store_solver_stats=[], nlpsol_opts=options)
        given = hall.given(example)
        now, guess, _, _, price = (value.full() for value in hall.facts(given[0]))
        *_, cost, excess = step(model.x["x"], model.u["u"], model.tvp["tvp"], model.z["z"])
        mpc.set_objective(lterm=cost, mterm=ca.DM(0))
        mpc.set_rterm(u=0)
        penalty = ca.DM(price * scale / steps)
        mpc.set_nl_cons("limits", excess, 0, soft_constraint=True, penalty_term_cons=penalty)
        self._tvp = mpc.get_tvp_template()
        mpc.set_tvp_fun(lambda _: self._tvp)
        mpc.setup()
        mpc.x0, mpc.u0 = now, guess
        mpc.z0 = np.tile(example.zones.peak_heat_w / HEAT_UNIT_W, 2)
        mpc.set_initial_guess()

    def solve(self, request):
        """The choices, and the CPU time of do-mpc's own step."""
        mpc, given = self._mpc, self._hall.given(request)
        for k, facts in enumerate(given):
            self._tvp["_tvp", k] = facts
            _, _, mpc.lb_opt_x["_u", k, 0], mpc.ub_opt_x["_u", k, 0], _ = self._hall.facts(facts)
        _, spent_s = timed(mpc.make_step, self._hall.facts(given[0])[0])
        if not mpc.solver_stats["success"]:
            raise SystemExit(f"do-mpc did not solve: {mpc.solver_stats['return_status']}")
        choices = np.hstack([mpc.opt_x_num["_u", k, 0].full() for k in range(len(given))]).T
        return choices, spent_s


def for_each_server(layout, values, detailed):
    """Our plan as the whole hall's choices."""
    group = Groups.of(layout).of_gpu[Groups.of(layout, layout.gpu_server).first_gpu]
    serving, clock, warm = (values[name][group] for name in ("serving", "clock", "warm"))
    caution = values["caution"][group] + detailed.serving.reserve.caution[:, None]
    chosen = serving, clock, warm, np.log(values["batch"][group]), caution
    return np.vstack((values["setpoint"], values["fan"], *chosen)).T


def timed(function, *arguments):
    started_s = time.process_time()
    return function(*arguments), time.process_time() - started_s


def compare(layout, requests, detailed):
    hall, planner, twin = WholeHall(layout, detailed[0]), Planner(layout), Planner(layout)
    rival, build_s = timed(DoMpc, hall, detailed[0])
    print(f"{layout.gpu_count:,} GPUs. do-mpc is built in {build_s:.1f} s; our first plan builds.")
    print(
        "| Plan | Ours, ms | do-mpc, ms | Our cost | Its cost | Ours over its |",
        "|---" * 6 + "|",
        sep="\n",
    )
    times_s, excess = [], []
    for number, (request, each) in enumerate(zip(requests, detailed, strict=True), 1):
        _, ours_s = timed(planner.solve, request)
        choices, theirs_s = rival.solve(each)
        ours = hall.cost(each, for_each_server(layout, twin.values(request), each))
        theirs = hall.cost(each, choices)
        times_s.append((ours_s, theirs_s))
        excess.append(ours / theirs - 1)
        print(
            f"| {number} | {ours_s * 1e3:,.1f} | {theirs_s * 1e3:,.0f} "
            f"| {ours:.3f} | {theirs:.3f} | {excess[-1]:+.2%} |",
            flush=True,
        )
    met = {"the cost": max(excess) <= MOST_EXCESS}
    for name, middle in ("medians", np.median), ("means", np.mean):
        ours_s, theirs_s = middle(times_s[1:], axis=0)
        print(f"After the first: {theirs_s / ours_s:,.0f} times faster by the {name}.")
        met[f"the speed-up of the {name}"] = theirs_s / ours_s >= LEAST_SPEED_UP
    print(f"At worst {max(excess):+.2%} in cost.\n")
    return met


def repeated(value, times):
    """A request for a hall that has each row so many times."""
    if is_dataclass(value):
        parts = (each.name for each in fields(value) if each.name != "energy_weight")
        return replace(value, **{name: repeated(getattr(value, name), times) for name in parts})
    return np.concatenate([value] * times) if isinstance(value, np.ndarray) else value


def alone(site, requests, times):
    """Run in a process of its own, as the gateway runs it."""
    planner, spent_s = timed(lambda: Planner(Layout(site)))
    times_s = []
    for request in requests:
        plan, solve_s = timed(planner.solve, repeated(request, times))
        if not plan.solved:
            raise SystemExit(plan.status)
        times_s.append(solve_s)
    peak_kb = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    first_s, later_s = spent_s + times_s[0], times_s[1:]
    return first_s, np.median(later_s), max(later_s), int(peak_kb) / 1e3


def main():
    from coldaisle.drivers.sim.reference import reference_site

    ca.GlobalOptions.setNumpyMode(-1)  # do-mpc gives CasADi's values to NumPy.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1024, help="a multiple of 256")
    parser.add_argument("--plans", type=int, default=8)
    parser.add_argument("--scenario", default="day")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--times", type=int, nargs="*", default=[1, 10, 100])
    parser.add_argument("--alone", action="store_true", help="leave out do-mpc")
    flags = parser.parse_args()
    layout = Layout(reference_site(flags.gpus, flags.scenario))
    requests, detailed = situations(layout, flags.scenario, flags.seed, flags.plans)
    met, medians_s = {} if flags.alone else compare(layout, requests, detailed), {}
    print("| GPUs | Build and first plan, s | Median plan, s | Slowest, s | Memory, MB |")
    print("|---" * 5 + "|")
    for times in flags.times:
        site = reference_site(flags.gpus * times, flags.scenario)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(alone, site, requests, times).result()
        gpus = flags.gpus * times
        print("| {:,} | {:.2f} | {:.3f} | {:.3f} | {:.0f} |".format(gpus, *row), flush=True)
        _, medians_s[gpus], slowest_s, _ = row
        if gpus in MOST_PLAN_S:
            met[f"a plan at {gpus:,} GPUs"] = slowest_s <= MOST_PLAN_S[gpus]
    end(met | scaling(medians_s))


if __name__ == "__main__":
    main()

"""Chains the steps of `problem.py` into one program, and has IPOPT solve it."""

from typing import Any

import casadi as ca
import numpy as np

from coldaisle.base.arrays import Floats
from coldaisle.controller.mpc.plan import STEPS_S, PlanRequest
from coldaisle.controller.mpc.problem import IslandShape, figures, formulate

IPOPT_OPTIONS = {
    # Nothing may reach stdout, and no ipopt.opt in the working directory may change a plan.
    "print_level": 0,
    "sb": "yes",
    "option_file_name": "",
    # A count, never a time, so that a plan repeats exactly. A total loss of cooling takes hundreds.
    "max_iter": 1000,
    "tol": 1e-4,
    "honor_original_bounds": "yes",
    # Each solve starts from the last, which is nearly right: keep the barrier from undoing that.
    "mu_init": 1e-5,
    "warm_start_init_point": "yes",
    "warm_start_bound_push": 1e-6,
    "warm_start_slack_bound_push": 1e-6,
    "warm_start_mult_bound_push": 1e-6,
    # The problem is scaled by hand.
    "nlp_scaling_method": "none",
}


class UnsolvedError(Exception):
    """Its message is the solver's status."""


class Problem:
    """Built once for a shape of island, and solved for each island that has that shape.

    Each soft limit has a slack at each step, which is paid for. So a solution always exists.
    """

    def __init__(self, shape: IslandShape, example: PlanRequest) -> None:
        stage = formulate(shape, example)
        excess, price = (ca.vertcat(*each) for each in zip(*stage.limits.values(), strict=True))
        # From here on, each matrix has a column for each step.
        given, chosen, slack = (
            ca.SX.sym("steps", column.shape[0], len(STEPS_S))
            for column in (stage.given, stage.chosen, excess)
        )
        now = ca.substitute(stage.now, stage.given, given[:, 0])
        columns = [stage.cost, stage.imbalance, excess, price, stage.low, stage.high]
        symbols = [stage.given, stage.before, stage.chosen]
        step = ca.Function("step", symbols, [*columns, *stage.outputs.values()], {"cse": True})
        cost, imbalance, excess, price, low, high, *outputs = step(
            given, ca.horzcat(now, chosen[:, :-1]), chosen
        )
        x, p, g = ca.veccat(chosen, slack), ca.vec(given), ca.veccat(excess - slack, imbalance)
        mean_cost = (cost + ca.sum1(price * slack)) @ (STEPS_S / STEPS_S.sum())
        options = dict.fromkeys(("print_time", "show_eval_warnings", "calc_lam_p"), False)
        program = {"x": x, "p": p, "f": mean_cost, "g": g}
        self._solver = ca.nlpsol("plan", "ipopt", program, options | {"ipopt": IPOPT_OPTIONS})

        # With no earlier solution, it starts from leaving all as it is.
        held = ca.fmin(ca.fmax(ca.repmat(now, 1, len(STEPS_S)), low), high)
        zero, infinite = ca.DM.zeros(slack.shape), ca.DM.inf(slack.shape)
        arguments = {
            "x0": ca.veccat(held, ca.fmax(ca.substitute(excess, chosen, held), 0)),
            "lbx": ca.veccat(low, zero),
            "ubx": ca.veccat(high, infinite),
            "lbg": ca.veccat(-infinite, ca.DM.zeros(imbalance.shape)),
        }
        self._arguments = ca.Function("arguments", {"p": p} | arguments, ["p"], [*arguments])
        self._last: dict[int, dict[str, Any]] = {}

        lam_g = ca.SX.sym("lam_g", g.shape[0])
        duals = ca.reshape(lam_g[: slack.numel()], slack.shape)
        ends = np.cumsum([0, *(rows.shape[0] for rows, _ in stage.limits.values())]).tolist()
        self._names = [*stage.outputs, *stage.limits]
        self._read = ca.Function("read", [p, x, lam_g], [*outputs, *ca.vertsplit(duals, ends)])

    def solve(self, island: int, request: PlanRequest) -> dict[str, Floats]:
        """Each output, and for each limit what one more unit of room would be worth.

        Here and in `request`, a row is a zone, team, group or budget, and a column is a step.
        """
        given = figures(request)
        if not np.isfinite(given).all():
            raise UnsolvedError("an input is not a number")
        p = ca.DM(given.ravel("F"))
        fresh = self._arguments(p=p) | {"p": p, "ubg": 0}
        # After a sudden change, the last solution can be a worse start than none.
        last = self._last.pop(island, None)
        for arguments in (fresh | last, fresh) if last else (fresh,):
            found, stats = self._solver(**arguments), self._solver.stats()
            if stats["success"]:
                break
        else:
            raise UnsolvedError(stats["return_status"])
        self._last[island] = {f"{key}0": found[key] for key in ("x", "lam_x", "lam_g")}
        results = self._read(p, found["x"], found["lam_g"])
        return {name: rows.full() for name, rows in zip(self._names, results, strict=True)}

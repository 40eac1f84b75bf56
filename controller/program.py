"""A nonlinear program whose variables and soft limits have names, built once and warm-started."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Generic, TypeVar

import casadi as ca
import numpy as np

from coldaisle.config.arrays import Floats

Inputs = TypeVar("Inputs")

_IPOPT = {
    "print_level": 0,
    "sb": "yes",
    "tol": 1e-4,
    # Each solve starts from the last, which is nearly right: keep the barrier from undoing that.
    "mu_init": 1e-5,
    "warm_start_init_point": "yes",
    "warm_start_bound_push": 1e-6,
    "warm_start_slack_bound_push": 1e-6,
    "warm_start_mult_bound_push": 1e-6,
    # The program is scaled by hand, and small.
    "nlp_scaling_method": "none",
    "min_refinement_steps": 0,
    "mumps_scaling": 0,
    "mumps_permuting_scaling": 0,
    "mumps_mem_percent": 100,
}


@dataclass(frozen=True)
class Solution:
    solved: bool
    status: str
    values: dict[str, Floats]
    prices: dict[str, Floats]
    """For each soft limit: what one more unit of room would be worth."""


class Program(Generic[Inputs]):
    """`example` is a dataclass of arrays, and `inputs` its twin with a symbol for each array."""

    def __init__(self, example: Inputs) -> None:
        self.inputs: Inputs = _with_symbols(example)
        self.cost: Any = ca.SX(0)
        self._variables: list[tuple[Any, Any, Any, Any]] = []
        self._rows: list[tuple[str, Any, float]] = []
        self._outputs: dict[str, Any] = {}
        self._warm: dict[str, Any] = {}

    def variable(self, name: str, shape: tuple[int, int], guess: Any, low: Any, high: Any) -> Any:
        """The guess and the bounds may depend on the inputs."""
        symbol = ca.SX.sym(name, *shape)
        everywhere = ca.SX.zeros(*shape)
        self._variables.append((symbol, everywhere + guess, everywhere + low, everywhere + high))
        self._outputs[name] = symbol
        return symbol

    def equal(self, left: Any, right: Any) -> None:
        self._rows.append(("", left - right, 0.0))

    def soft_limit(self, name: str, excess: Any, price: Any) -> None:
        """Asks for excess ≤ 0, at `price` for each unit over. It can always be met."""
        slack = self.variable(f"{name}_excess", excess.shape, 0, 0, np.inf)
        self._rows.append((name, excess - slack, -np.inf))
        self.cost += ca.sum1(ca.sum2(price * slack))

    def output(self, name: str, value: Any) -> None:
        self._outputs[name] = value

    def build(self, max_iterations: int) -> None:
        x, guess, low, high = (ca.veccat(*column) for column in zip(*self._variables, strict=True))
        p = ca.veccat(*_arrays(self.inputs))
        g = ca.veccat(*(row for _, row, _ in self._rows))
        self._low_g = ca.veccat(*(ca.DM.ones(row.numel()) * low for _, row, low in self._rows))
        self._start = ca.Function("start", [p], [guess, low, high])
        self._read = ca.Function("read", [x, p], list(self._outputs.values()))
        options = {
            "ipopt": _IPOPT | {"max_iter": max_iterations},
            "print_time": False,
            "show_eval_warnings": False,
            "calc_lam_p": False,
        }
        self._solver = ca.nlpsol("plan", "ipopt", {"x": x, "p": p, "f": self.cost, "g": g}, options)

    def solve(self, inputs: Inputs) -> Solution:
        p = np.concatenate([array.ravel("F") for array in _arrays(inputs)])
        if not np.isfinite(p).all():
            return Solution(False, "an input is not a number", {}, {})
        p = ca.DM(p)
        guess, low, high = self._start(p)
        start, self._warm = {"x0": guess} | self._warm, {}
        try:
            result = self._solver(**start, p=p, lbx=low, ubx=high, lbg=self._low_g, ubg=0)
        except RuntimeError as error:
            return Solution(False, str(error).splitlines()[-1], {}, {})
        stats = self._solver.stats()
        if stats["success"]:
            self._warm = {f"{key}0": result[key] for key in ("x", "lam_x", "lam_g")}
        values = (value.full() for value in self._read(result["x"], p))
        duals, prices = result["lam_g"].full().ravel(), {}
        for name, row, _ in self._rows:
            prices[name] = duals[: row.numel()].reshape(row.shape, order="F")
            duals = duals[row.numel() :]
        named = dict(zip(self._outputs, values, strict=True))
        return Solution(stats["success"], stats["return_status"], named, prices)


def _with_symbols(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: _with_symbols(getattr(value, f.name)) for f in fields(value)}
        )
    return ca.SX.sym("p", *value.shape) if isinstance(value, np.ndarray) else value


def _arrays(value: Any) -> Iterator[Any]:
    if is_dataclass(value):
        for field in fields(value):
            yield from _arrays(getattr(value, field.name))
    elif isinstance(value, np.ndarray | ca.SX):
        yield value

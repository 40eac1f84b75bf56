"""The controllers that can be put on the simulated hall."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from coldaisle.drivers.sim.hall import Hall
from coldaisle.loop import Decision
from coldaisle.offline import OfflineLoop


@dataclass
class Timings:
    step_ms: list[float] = field(default_factory=list)
    plan_ms: list[float] = field(default_factory=list)


class Contender(Protocol):
    timings: Timings

    def act(self) -> Decision | None:
        """Read the hall and command it, once."""


class Static:
    """Leaves the hall as it was found: cold air, full airflow, default clocks and caps."""

    def __init__(self, hall: Hall) -> None:
        self.timings = Timings()

    def act(self) -> None:
        return None


class Coldaisle:
    def __init__(self, hall: Hall) -> None:
        self.timings = Timings()
        self._hall = hall
        self._offline = OfflineLoop(hall.layout)
        self.loop = self._offline.loop

    def act(self) -> Decision:
        offline, snapshot = self._offline, self._hall.read()
        started_s = time.perf_counter()
        decision = offline.loop.step(snapshot, offline.plan)
        self.timings.step_ms.append((time.perf_counter() - started_s) * 1e3)
        offline.answer(decision)
        if offline.plan:
            self.timings.plan_ms.append(offline.plan.solve_ms)
        self._hall.apply(decision.approved)
        return decision


CONTROLLERS: dict[str, Callable[[Hall], Contender]] = {"coldaisle": Coldaisle, "static": Static}

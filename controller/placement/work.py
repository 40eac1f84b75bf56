"""A job or VM that is to be placed."""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.config.errors import InputError
from coldaisle.config.layout import Layout

HOURS = 24
MAX_NAME = 400


@dataclass(frozen=True)
class Work:
    tenant: str = ""
    steerable: bool = False
    """It shows latency metrics, so it can be slowed or routed around. Other work is opaque."""
    servers: int = 1
    gpus_per_server: int | None = None
    """None for whole servers."""
    hours: float | None = None
    """None if nobody knows how long it will run."""
    load: tuple[float, ...] = ()
    """Shares of its GPUs' full power: one, or one for each hour of the day in UTC. Without any,
    the tenant's history, or else full power."""

    def check(self) -> None:
        """Raises InputError, naming the field."""
        if len(self.tenant) > MAX_NAME:
            raise InputError(f"tenant: it is longer than {MAX_NAME} characters")
        if self.hours is not None and not 0 < self.hours < math.inf:
            raise InputError(f"hours: {self.hours:g} is not a number above 0")
        if self.load:
            check_load("load", self.load)

    def check_size(self, layout: Layout) -> None:
        if not 1 <= self.servers <= len(layout.servers):
            raise InputError(
                f"servers: {self.servers} is not from 1 to the hall's {len(layout.servers)}"
            )
        most = int(np.bincount(layout.gpu_server).max())
        if self.gpus_per_server is not None and not 1 <= self.gpus_per_server <= most:
            raise InputError(
                f"gpus_per_server: {self.gpus_per_server} is not from 1 to {most}, "
                "the most that a server has"
            )


def check_load(field: str, load: tuple[float | None, ...]) -> None:
    if len(load) not in (1, HOURS):
        raise InputError(f"{field}: give one figure or {HOURS}, not {len(load)}")
    for share in load:
        if share is not None and not 0 <= share <= 1:
            raise InputError(f"{field}: {share:g} is not a share of full power, from 0 to 1")


def hour_of_day(time_s: float) -> int:
    return int(time_s // 3600 % HOURS)

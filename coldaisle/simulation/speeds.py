"""What each serving engine would do at each clock, found by trying it on a copy of the plant."""

from typing import NamedTuple

import numpy as np

from coldaisle.config.arrays import Floats, group_sum
from coldaisle.drivers.sim.hall import Hall
from coldaisle.drivers.sim.servers import set_pace


class Speeds(NamedTuple):
    """A row for each clock and a column for each engine, with the present caps and leakage."""

    prefill_slow: Floats
    decode_slow: Floats
    prefill_w: Floats
    decode_w: Floats
    """To be multiplied by the batch's `DECODE_DRAW`."""
    rest_w: Floats


def speeds_at(hall: Hall, clock_mhz: Floats) -> Speeds:
    """`clock_mhz` has a row for each clock, and a column for each GPU."""
    machinery, layout = hall.machinery, hall.layout
    gpus, servers = machinery.gpus.copy(), machinery.servers.copy()
    engines = machinery.fleet.engines.copy()
    rows = []
    for mhz in clock_mhz:
        gpus["ceiling"], gpus["thermal_ceiling"] = mhz / layout.gpu_max_mhz, 1.0
        set_pace(gpus, servers, engines)
        watts = (
            group_sum(gpus[name], layout.gpu_instance, len(engines))
            for name in ("prefill_w", "decode_w_per_draw", "rest_w")
        )
        rows.append((engines["prefill_slow"].copy(), engines["decode_slow"].copy(), *watts))
    return Speeds(*np.ascontiguousarray(np.swapaxes(rows, 0, 1)))

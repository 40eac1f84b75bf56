import dataclasses

import numpy as np

from coldaisle.models.commands import Orders, Proposal
from coldaisle.models.snapshot import Holder
from coldaisle.safety.interlock import Interlock


def approval(hall, **values):
    """A real approval that asks for nothing, with these fields replaced."""
    layout = hall.layout
    count, nothing = len(layout.actuators), np.full(layout.gpu_count, np.nan)
    why = np.zeros(layout.gpu_count, np.uint8)
    proposal = Proposal(np.full(count, np.nan), ("",) * count, nothing, nothing, why)
    approved = Interlock(layout).review(hall.read(), proposal, Orders())
    idle = {"setting": np.nan, "cap_w": np.nan, "clock_mhz": np.nan, "heartbeat": False}
    fields = {k: np.full_like(getattr(approved, k), v) for k, v in (idle | values).items()}
    return dataclasses.replace(approved, sequence=7, lease_s=30, **fields)


def test_a_repeated_setting_is_one_write_and_release_restores_what_was_found(hall_for):
    hall = hall_for(gpus=8)
    for _ in range(3):
        hall.apply(approval(hall, setting=[21, np.nan, np.nan, 70]))
    shown = hall.read().actuators
    assert shown.value.tolist() == [21, 100, 18, 70]
    assert shown.writes_last_day.tolist() == [1, 0, 0, 1]
    assert shown.holder.tolist() == [Holder.OURS, Holder.NOBODY, Holder.NOBODY, Holder.OURS]
    hall.apply(approval(hall, release=True))
    assert hall.read().actuators.value.tolist() == [18, 100, 18, 100]
    assert hall.totals().setpoint_writes == 2
    hall.cooling.lapse(86_399)
    assert hall.read().actuators.writes_last_day.tolist() == [2, 0, 0, 2]
    hall.cooling.lapse(86_400)
    assert not hall.read().actuators.writes_last_day.any()


def test_only_a_unit_whose_heartbeat_stops_falls_back(hall_for):
    hall = hall_for(gpus=8)
    hall.apply(approval(hall, setting=[24, 60, 24, 60]))
    for expected in ([24, 60, 24, 60], [24, 60, 18, 100]):
        hall.apply(approval(hall, heartbeat=[True, False]))
        hall.advance(40)
        assert hall.read().actuators.value.tolist() == expected


def test_an_expired_lease_falls_to_its_share_and_never_rises_above_it(hall_for):
    hall = hall_for(gpus=8)
    caps_w, shares_w = [600, 300, 300] + [np.nan] * 5, [500, 500] + [700] * 6
    hall.apply(approval(hall, cap_w=caps_w, share_w=shares_w, clock_mhz=1200))
    hall.advance(25)
    gpus = hall.read().gpus
    assert gpus.cap_w[:4].tolist() == [600, 300, 300, 700]
    assert (set(gpus.ceiling_mhz), set(gpus.applied_sequence)) == ({1200}, {7})
    assert (hall.truth().gpu_power_w <= gpus.cap_w + 1e-6).all()
    hall.advance(10)
    assert hall.read().gpus.cap_w[:4].tolist() == [500, 300, 300, 700]
    assert np.isnan(hall.read().gpus.ceiling_mhz).all()
    hall.advance(30)
    assert hall.read().gpus.cap_w[:4].tolist() == [500, 500, 700, 700]
    hall.apply(approval(hall, cap_w=300, gpu_release=True))
    assert (set(hall.read().gpus.cap_w), set(hall.read().gpus.holder)) == ({700}, {Holder.NOBODY})

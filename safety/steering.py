"""The rules for each serving instance's weight, limit on concurrency and variant.

A router never expires a setting, so whatever is approved here must be safe to leave for good.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Codes, Floats, fill, missing
from coldaisle.config.layout import Layout
from coldaisle.models.snapshot import Holder, Snapshot, SteeringReadings
from coldaisle.safety.approved import SteeringWrites
from coldaisle.safety.pools import Pools
from coldaisle.safety.verdict import Verdict

LATE_S = 5.0
"""A write reaches the router within this long, or never. An earlier read-back proves nothing."""
_RAMP_S = 30.0
"""After a switch, an instance has this long to return to its full weight."""
_MOST_CONCURRENCY = 1e6


@dataclass(frozen=True)
class SteeringState:
    weight: Floats
    """As last approved. NaN until the instance has been read."""
    concurrency: Floats
    variant: Floats
    open_s: Floats
    """When a weight above 0 was last approved."""
    lowered_s: Floats
    """The same for a weight under 1."""
    closed_s: Floats
    """The same for a weight of 0."""
    asked_s: Floats
    """When a change of variant was last approved."""
    switching_s: Floats
    """When it last counted as switching."""
    switching: Bools


class SteeringRules:
    def __init__(self, layout: Layout) -> None:
        self._count = count = len(layout.instances)
        self._first_gpu = layout.instance_first_gpu
        self._pools = Pools(layout)
        self._route, self._batch = layout.instance_route_enabled, layout.instance_batch_enabled
        self._switchable = layout.instance_variant_enabled
        self._no_levers = ~(self._route | self._batch)
        disabled = np.full(count, Verdict.DISABLED, np.uint8)
        nothing = SteeringWrites(*(missing(count),) * 3, self._no_levers, disabled)
        self._unsteered = nothing if self._no_levers.all() else None

    def start(self) -> SteeringState:
        unknown, never = missing(self._count), np.full(self._count, -np.inf)
        no = np.zeros(self._count, bool)
        return SteeringState(unknown, unknown, unknown, never, never, never, never, never, no)

    def review(
        self,
        state: SteeringState,
        screened: Snapshot,
        proposed: tuple[object, object, object],
        gpu_imposed: Codes,
        gpu_held: Bools,
    ) -> tuple[SteeringState, SteeringWrites]:
        """An instance shares its GPUs' fate: a hand-back, or a hold in fail-safe or a trip."""
        if self._unsteered:
            return state, self._unsteered
        read, now_s, pools = screened.steering, screened.time_s, self._pools
        imposed = gpu_imposed[self._first_gpu]
        released = imposed >= Verdict.NOT_PERMITTED.value
        held = gpu_held[self._first_gpu] & ~released
        other = read.holder == Holder.OTHER.value
        usable = (read.quality == 0) & ~other
        proven_s = now_s - LATE_S - read.age_s
        present = np.where(read.switching == 0, read.variant, np.nan)
        # A switch that was withdrawn may have run all the same, and a late write would undo it.
        astray = state.switching & (np.abs(present - state.variant) > 0)
        switching = (read.switching > 0) | astray | (usable & (state.asked_s > proven_s))
        switching |= state.switching & np.isnan(read.switching)

        last = np.where(self._route, fill(state.weight, np.minimum(read.weight, 1.0)), 1.0)
        # A variant that cannot be read is where we last sent it.
        standing = fill(present, fill(state.variant, read.variant))
        (weight, concurrency, variant), verdict = self._bounded(
            state, read, proposed, last, present
        )
        # Going back to the usual model takes a drain, like any other switch.
        homing = (present > 0) & (released | ~pools.allows(present)) & self._switchable
        variant[homing] = 0.0
        changing = np.abs(variant - present) > 0
        load = read.sessions + screened.serving.running
        leaving = changing & (load >= 0)
        if released.any() or homing.any():
            weight[released], concurrency[released] = 1.0, np.inf
            in_turn = homing & leaving & usable & (read.holder <= Holder.OURS.value)
            weight[pools.admit(in_turn, switching)] = 0.0
            leaving &= homing | ~released
            verdict[homing] = Verdict.BOUND.value
            verdict[released] = imposed[released]
        rising = held & (weight > last)
        verdict[rising] = np.where(imposed, imposed, Verdict.FAIL_SAFE.value)[rising]
        weight[rising] = last[rising]
        verdict[switching & (weight > 0)] = Verdict.SWITCHING.value
        weight[switching] = 0.0
        weight[~self._route] = 1.0

        unkept = pools.any(usable & (read.kept != 1))
        excused = switching | (leaving & (weight == 0)) | (state.switching_s > now_s - _RAMP_S)
        able = usable & ~switching
        reluctance = held * 2 + excused + (read.holder > Holder.OTHER.value) * 4
        if unkept.any():
            needed = unkept * pools.peak(switching | ~other, excused & (weight < 1))
            full = able & (read.weight >= 1) & (state.lowered_s <= proven_s)
            kept_full = pools.keep(needed, able, full, weight >= 1, last >= 1, reluctance - weight)
            least = np.where(unkept, pools.peak_concurrency, 0.0)
            verdict[kept_full | (concurrency < least)] = Verdict.RESERVE.value
            weight[kept_full], concurrency = 1.0, np.maximum(concurrency, least)
        serving = able & (read.weight > 0) & (state.closed_s <= proven_s)
        kept_open = pools.keep(1, able, serving, weight > 0, last > 0, reluctance - last)
        weight[kept_open] = np.where(last > 0, last, 1.0)[kept_open]
        verdict[kept_open] = Verdict.LAST_IN_SERVICE.value

        asked = leaving & usable
        if asked.any():
            drained = (read.weight + weight + load == 0) & ~(screened.serving.waiting > 0)
            asked &= drained & (state.open_s <= proven_s) & pools.any(serving)
            asked = pools.admit(asked, switching)
        verdict[changing & ~asked & (verdict == 0)] = Verdict.UNDRAINED.value
        variant = np.where(asked, variant, standing)

        if not usable.all():
            weight = np.where(usable, weight, state.weight)
            concurrency = np.where(usable, concurrency, state.concurrency)
            variant = np.where(usable, variant, state.variant)
            verdict[~usable] = Verdict.NO_READ_BACK.value
            verdict[other] = Verdict.OTHER_WRITER.value
        verdict[self._no_levers] = Verdict.DISABLED.value
        switching |= asked
        after = SteeringState(
            weight,
            concurrency,
            variant,
            open_s=np.where(weight > 0, now_s, state.open_s),
            lowered_s=np.where(weight < 1, now_s, state.lowered_s),
            closed_s=np.where(weight == 0, now_s, state.closed_s),
            asked_s=np.where(asked | astray, now_s, state.asked_s),
            switching_s=np.where(switching, now_s, state.switching_s),
            switching=switching,
        )
        return after, self._writes(after, released, usable, verdict)

    def _bounded(
        self,
        state: SteeringState,
        read: SteeringReadings,
        proposed: tuple[object, object, object],
        last: Floats,
        present: Floats,
    ) -> tuple[tuple[Floats, Floats, Floats], Codes]:
        """The proposal within its hard bounds, with what is in force wherever it says nothing."""
        weight, concurrency, variant = (_numbers(values, self._count) for values in proposed)
        verdict = np.zeros(self._count, np.uint8)
        verdict[np.isnan(np.fmax(np.fmax(weight, concurrency), variant))] = (
            Verdict.NOT_PROPOSED.value
        )
        allowed = self._pools.allows(variant)
        wild = (weight < 0) | (weight > 1) | (concurrency < 1) | ~(allowed | np.isnan(variant))
        verdict[wild] = Verdict.BOUND.value

        ours = np.where(read.holder == Holder.NOBODY.value, np.inf, read.concurrency)
        concurrency = np.maximum(np.floor(fill(concurrency, fill(state.concurrency, ours))), 1.0)
        return (
            np.minimum(np.maximum(fill(weight, last), 0.0), 1.0),
            np.where(self._batch & (concurrency <= _MOST_CONCURRENCY), concurrency, np.inf),
            np.where(self._switchable & allowed, variant, present),
        ), verdict

    def _writes(
        self, state: SteeringState, released: Bools, usable: Bools, verdict: Codes
    ) -> SteeringWrites:
        routed, limited = state.weight < 1, state.concurrency < np.inf
        switched = self._switchable & (state.variant > 0)
        # A writer that cannot see an instance can still hand it back, unless that takes a switch.
        busy = switched | (self._route & state.switching) | (usable & (routed | limited))
        release = self._no_levers | (released & ~busy)
        return SteeringWrites(
            np.where(routed & ~release, state.weight, np.nan),
            np.where(limited & ~release, state.concurrency, np.nan),
            np.where(switched, state.variant, np.nan),
            release,
            verdict,
        )


def _numbers(values: object, count: int) -> Floats:
    """Whatever is not an array of numbers of the right shape was not proposed."""
    if isinstance(values, np.ndarray) and values.shape == (count,) and values.dtype.kind in "fiu":
        return values.astype(float, copy=False)
    return missing(count)

"""Arbitrary steering, through a router that loses, delays and reorders writes."""

import warnings

import numpy as np
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from coldaisle.models.commands import Proposal, Steering
from coldaisle.models.snapshot import Holder
from coldaisle.safety.steering import LATE_S
from tests.safety.router import COUNT, FAST, POOL, RouterRig
from tests.safety.test_interlock_property import NASTY, wild

QUICK = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)


def proposals(rng):
    """Mostly drains and switches, each held long enough to take effect."""
    while True:
        weight = rng.choice([0, 0.3, 1], COUNT, p=rng.dirichlet([2, 0.5, 0.5]))
        steady = weight, rng.uniform(0, 40, COUNT), rng.integers(0, 4, COUNT)
        hand_back = rng.random() < 0.1
        for _ in range(rng.choice([1, 1, 2, 8])):
            values = (wild(rng, COUNT, -1, 3) if rng.random() < 0.1 else v for v in steady)
            yield Proposal(None, (), None, None, None, hand_back, Steering(*values, None))


def review(rig, snapshot, proposal):
    with warnings.catch_warnings(action="error"):
        screened = rig.screen.apply(snapshot)
        writes = rig.interlock.review(screened, proposal).steering
    assert not ((writes.weight < 0) | (writes.weight >= 1)).any()
    limits = writes.concurrency[~np.isnan(writes.concurrency)]
    assert (limits >= 1).all() and (limits % 1 == 0).all()
    return screened, writes


@QUICK
@given(seed=st.integers(0, 2**32), loss=st.sampled_from([0, 0.3, 0.7]), kept=st.booleans())
@example(seed=71, loss=0.7, kept=False)
def test_no_lost_or_late_write_drains_a_pool_or_switches_a_busy_instance(seed, loss, kept):
    rig = RouterRig({"pools.chat": POOL | {"peak_instances": 5, "peak_concurrency": 20}})
    rng, router, posted = np.random.default_rng(seed), rig.router, []
    router.kept[:] = kept
    seen = [rig.snapshot()]
    for proposal, _ in zip(proposals(rng), range(120), strict=False):
        router.sessions[:] = (router.weight > 0) | (router.sessions * rng.random(COUNT) > 0.5)
        seen = [*seen[-2:], rig.snapshot()]
        snapshot = seen[-1]
        if rng.random() < loss:
            for name, values in vars(seen[0].steering).items():
                getattr(snapshot.steering, name)[:] = values
            snapshot.steering.age_s[:] += snapshot.time_s - seen[0].time_s
        _, writes = review(rig, snapshot, proposal)
        assert set(writes.variant[writes.variant > 0]) <= {FAST}
        for i in np.flatnonzero(rng.random(COUNT) >= loss):
            posted.append((rig.time_s + rng.uniform(0, LATE_S) * (loss > 0), i, writes))
        posted.sort(key=lambda write: write[0])
        while posted and posted[0][0] < rig.time_s + 2:
            _, i, late = posted.pop(0)
            before, busy = router.switching[i], router.sessions[i] + router.weight[i]
            rig.land(late, np.arange(COUNT) == i)
            assert not (router.switching[i] > before and busy)
            serving = router.switching == 0
            assert router.weight[serving].any() and not router.weight[~serving].any()
            assert kept or ((router.weight == 1).sum() >= 3 and (router.concurrency >= 20).all())


@QUICK
@given(seed=st.integers(0, 2**32), fault_rate=st.sampled_from([0.01, 0.05, 0.3]))
def test_no_reading_gets_unsafe_steering_through(seed, fault_rate):
    rig, rng, before = RouterRig(), np.random.default_rng(seed), np.zeros(COUNT)
    for proposal, _ in zip(proposals(rng), range(40), strict=False):
        snapshot = rig.snapshot()
        for values in *vars(snapshot.steering).values(), snapshot.serving.running:
            junk = rng.choice(NASTY, COUNT) if values.dtype.kind == "f" else rng.integers(5)
            values[:] = np.where(rng.random(COUNT) < fault_rate, junk, values)
        screened, writes = review(rig, snapshot, proposal)
        read, variant = screened.steering, np.fmax(writes.variant, 0)
        usable = (read.quality == 0) & (read.holder != Holder.OTHER)
        begun = (variant != before) & (variant != read.variant)
        work = read.weight + read.sessions + screened.serving.running + writes.weight
        assert (work[begun] == 0).all() and usable[begun].all() and (variant[begun] <= FAST).all()
        assert (writes.weight[usable & (read.switching > 0)] == 0).all()
        closed = usable & (writes.weight == 0)
        if (closed & ~rig.interlock.state.steering.switching).any():
            assert (usable & ~closed).any()
        rig.land(writes, usable)
        before = variant

import numpy as np
import pytest

from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.fleet import Fleet
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.drivers.sim.servers import build_gpus, build_servers, heat, set_pace


class Bench:
    """Servers in still air, kept busy with one kind of work."""

    def __init__(self, gpus=8, inlet_c=22.0):
        layout = Layout(reference_site(gpus))
        self.gpus = build_gpus(layout, np.random.default_rng(0), 1.0)
        self.servers = build_servers(layout)
        self.engines = Fleet(list(layout.site.pools.values()), layout.instance_pool).engines
        self.servers["inlet_c"] = inlet_c

    def run(self, work, seconds=1):
        engines = self.engines
        for _ in range(seconds):
            set_pace(self.gpus, self.servers, engines)
            engines["prefill_done_s"] = (work == "prefill") / engines["prefill_slow"]
            engines["decode_done_s"] = (work == "decode") / engines["decode_slow"]
            engines["decode_draw_s"] = engines["decode_done_s"] * engines["decode_draw"]
            heat(self.gpus, self.servers, engines)

    def once_at_60_c(self, work, **settings):
        """Where leakage is as it was measured. Returns the draw, and the engine."""
        for name, value in {"core_c": 60.0, **settings}.items():
            self.gpus[name] = value
        self.run(work)
        return self.gpus["power_w"][0], self.engines[0]


@pytest.mark.parametrize(
    ("clock", "draw", "decode_slow"),
    [(1, 1, 1), (0.65, 0.70, 1.02), (0.52, 0.61, 1.12), (0.42, 0.52, 1.31), (0.21, 0.52, 2.62)],
)
def test_power_and_pace_follow_the_clock(clock, draw, decode_slow):
    watts, engine = Bench().once_at_60_c("prefill", ceiling=clock)
    assert (watts, engine["prefill_slow"]) == pytest.approx((700 * draw, 1 / clock))
    watts, engine = Bench().once_at_60_c("decode", ceiling=clock)
    assert (watts, engine["decode_slow"]) == pytest.approx((486 * draw, decode_slow))
    assert Bench().once_at_60_c("nothing", ceiling=clock)[0] == pytest.approx(120)


def test_a_cap_lowers_the_clock_and_then_duty_cycles():
    watts, engine = Bench().once_at_60_c("prefill", cap_w=490)
    assert (watts, 1 / engine["prefill_slow"]) == pytest.approx((490, 0.65), rel=0.005)
    assert engine["decode_slow"] == 1
    watts, engine = Bench().once_at_60_c("prefill", cap_w=242)
    assert (watts, 1 / engine["prefill_slow"]) == pytest.approx((242, 0.42 / 2))


def test_the_slowest_gpu_sets_the_pace():
    _, engine = Bench().once_at_60_c("prefill", ceiling=[1] * 7 + [0.5])
    assert engine["prefill_slow"] == 2


def test_each_gpu_has_its_own_two_poles_within_the_measured_ranges():
    gpus = Bench(1024).gpus
    fast, slow = gpus["fast_k_per_w"], gpus["slow_k_per_w"]
    tau_s = slow * gpus["sink_j_per_k"]
    for values, low, high in ((fast, 0.020, 0.030), (slow, 0.027, 0.049), (tau_s, 18, 43)):
        assert low <= values.min() and values.max() <= high
        assert np.ptp(values) > 0.9 * (high - low)
    assert 11 < np.ptp(((fast + slow) * 700).reshape(-1, 8), axis=1).max() <= 14

    bench = Bench()
    bench.run("decode", 400)
    gpus = bench.gpus
    rise_k = (gpus["fast_k_per_w"] + gpus["slow_k_per_w"]) * gpus["power_w"]
    assert gpus["core_c"] == pytest.approx(22 + rise_k, abs=0.05)
    assert gpus["memory_c"] - gpus["core_c"] == pytest.approx(gpus["memory_offset_k"] + 3)


def test_server_power_rises_with_the_inlet_at_the_measured_slope_and_faster_above():
    power_w = {}
    for inlet_c in (23, 30, 37):
        bench = Bench(64, inlet_c)
        bench.run("decode", 400)
        power_w[inlet_c] = bench.servers["power_w"].mean()
    slope = (power_w[30] / power_w[23] - 1) / 7
    assert 0.0035 < slope < 0.005
    assert (power_w[37] / power_w[30] - 1) / 7 > slope


@pytest.mark.parametrize(
    ("core_c", "low", "high"), [(86.9, 1, 1), (87.5, 0.9, 0.99), (89, 0.5, 0.5), (95, 0, 1e-5)]
)
def test_a_gpu_slows_itself_then_halves_its_clock_then_stops(core_c, low, high):
    bench = Bench()
    _, engine = bench.once_at_60_c("prefill", margin_k=87 - core_c)
    assert low <= 1 / engine["prefill_slow"] <= high
    assert bench.gpus["throttle_s"].sum() == 8 * (core_c >= 87)


def test_a_throttled_gpu_holds_its_limit_and_recovers():
    bench = Bench(inlet_c=55)
    bench.run("prefill", 400)
    hot = bench.gpus["throttle_s"] > 100
    assert hot.any() and np.abs(bench.gpus["margin_k"][hot]).max() < 2
    assert bench.servers["power_w"][0] - bench.gpus["power_w"].sum() == pytest.approx(2400)
    bench.servers["inlet_c"] = 20
    bench.run("prefill", 120)
    assert not bench.gpus["throttling"].any()

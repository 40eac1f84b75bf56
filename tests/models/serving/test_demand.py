from dataclasses import replace

import numpy as np
import pytest

from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.models.serving.batch_limit import BatchLimit
from coldaisle.models.serving.counters import Counters
from coldaisle.models.serving.demand import Arrivals, Tally
from coldaisle.models.snapshot import ServingReadings, Snapshot

LAYOUT = Layout(reference_site(8))


def counters(requests, age_s=0.0, over_1_s=0.0, over_2_5_s=0.0, slow=0.0, prompt=300, **others):
    readings = ServingReadings.blank(1)
    values = {"running": 0, "waiting": 0, "requests": requests, "ttft_count": requests}
    values |= {"prompt_tokens": prompt * requests, "output_tokens": 50 * requests}
    values |= {"ttft_lower_s": 1, "ttft_over_lower": over_1_s}
    values |= {"ttft_upper_s": 2.5, "ttft_over_upper": over_2_5_s}
    values |= {"tpot_count": requests, "tpot_sum_s": 0.05 * requests}
    values |= {"tpot_lower_s": 0.1, "tpot_upper_s": 0.1}
    values |= {"tpot_over_lower": slow, "tpot_over_upper": slow}
    readings.age_s[:] = age_s
    for name, value in (values | others).items():
        readings.measured()[name][:] = value
    return readings


def tallied(*readings, step_s=60.0):
    """The tally, and what was served before the last reading."""
    tally = Tally(LAYOUT)
    for step, serving in enumerate(readings):
        _, served = tally.update(replace(Snapshot.blank(LAYOUT, step * step_s), serving=serving))
    return tally, served


def test_rates_use_the_time_of_the_reading_and_survive_a_restart():
    arrivals, read = Arrivals(LAYOUT), Counters(1)

    def rate(time_s, serving):
        arrivals.update(read.update(time_s, serving), serving, serving.waiting, np.ones(1))
        return arrivals.trend.rate

    rate(0, counters(1000))
    assert rate(15, counters(1020, age_s=5)) == pytest.approx(2)
    assert rate(20, counters(1020, age_s=10)) == pytest.approx(2)
    assert rate(25, counters(3)) == pytest.approx(2)
    assert rate(30, counters(13)) == pytest.approx(2)
    assert rate(35, counters(13, waiting=50)) == pytest.approx(10)


def test_misses_between_two_edges_follow_an_exponential_tail():
    # A tail that falls tenfold in each half second has 100 requests over 2 s.
    tally, served = tallied(counters(0), counters(1e5, over_1_s=10_000, over_2_5_s=10, slow=7))
    assert served.pool_misses == pytest.approx(107, rel=0.05)
    assert tally.state.mix.prompt_tokens == pytest.approx(300, rel=0.01)
    assert tally.state.mix.output_tokens == pytest.approx(50, rel=0.01)


@pytest.mark.parametrize(("mean_s", "least", "most"), [(0.04, 0, 10), (0.13, 950, 1000)])
def test_a_few_long_gaps_make_no_request_late_but_a_slow_mean_does(mean_s, least, most):
    gaps = {"tpot_count": 49_000, "tpot_sum_s": 49_000 * mean_s}
    _, served = tallied(counters(0), counters(1000, slow=2500, **gaps))
    assert least <= served.pool_misses[0] <= most


def test_cache_hits_are_not_work():
    hits = counters(1000, prompt=14_000, cached_tokens=1000 * 13_000)
    tally, served = tallied(counters(0, cached_tokens=0), hits)
    assert served.computed_tokens == 1000 * 1000
    assert tally.state.mix.prompt_tokens == pytest.approx(1000, rel=0.01)
    assert tally.state.mix.with_hits_lost(1).prompt_tokens == pytest.approx(14_000, rel=0.01)


def test_lost_hits_show_within_seconds():
    cached = [*range(0, 100 * 18_000, 18_000), *[100 * 18_000] * 5]
    steps = (counters(20 * i, prompt=1000, cached_tokens=n) for i, n in enumerate(cached))
    assert tallied(*steps, step_s=2.0)[0].state.mix.prompt_tokens > 600


@pytest.mark.parametrize(("waited", "least", "most"), [(0, 0, 5), (300, 250, 320)])
def test_a_long_prompt_is_late_only_if_it_waited(waited, least, most):
    """Each takes 4 s to prefill, and is allowed several times that."""

    def reading(requests, waits):
        queue = {"queue_count": requests, "queue_sum_s": 600 * waits}
        queue |= {"queue_lower_s": 1, "queue_upper_s": 2}
        queue |= {"queue_over_lower": waits, "queue_over_upper": waits}
        lengths = {"prompt_lengths_count": requests, "prompt_lengths_tokens": 1e5 * requests}
        lengths |= {"prompt_lengths_squares": 1.1e10 * requests}
        return counters(requests, 0, requests, requests, prompt=1e5, **queue, **lengths)

    assert least <= tallied(reading(0, 0), reading(1000, waited))[1].pool_misses[0] <= most


def test_tokens_that_count_at_the_end_are_taken_from_the_gaps_as_they_come():
    def reading(gaps):
        return counters(10, running=10, output_tokens=0, counts_at_end=1, tpot_count=gaps)

    assert tallied(reading(1000), reading(5000))[1].output_tokens == 4000


@pytest.mark.parametrize(
    ("gauges", "most"),
    [
        ({"running": 40, "waiting": 0}, 256),
        ({"running": 40, "waiting": 9}, 40),
        ({"running": 2, "waiting": 1}, 256),
        ({"running": 300, "waiting": 0}, 512),
        ({"running": 20, "waiting": 0, "kv_usage": 0.475}, 40),
    ],
    ids=["unknown", "it stops", "a long prompt", "more than was thought", "its cache fills"],
)
def test_how_many_requests_an_engine_can_run(gauges, most):
    limit, read = BatchLimit(LAYOUT), Counters(1)
    for step in range(8):
        serving = counters(100 * step, **gauges)
        limit.update(read.update(2.0 * step, serving), serving)
    assert limit.most() == pytest.approx(most)

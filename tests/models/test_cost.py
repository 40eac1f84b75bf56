from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from coldaisle.config.economics import Economics
from coldaisle.config.load import load_site, site_to_toml
from coldaisle.models.cost import Operation, Tariff, figures
from tests.support.site_files import EXAMPLES, edited, mistakes_in

BERLIN = {
    "timezone": "Europe/Berlin",
    "price_usd_per_kwh": 0.1,
    "carbon_kg_per_kwh": 0.4,
    "periods": [
        {"days": ["Monday", "fri"], "start": "8:00", "end": "20:30", "price_usd_per_kwh": 0.3},
        {"days": ["sun"], "start": "22:00", "end": "09:00", "price_usd_per_kwh": 0},
        {"start": "11:00", "end": "15:00", "carbon_kg_per_kwh": 0.1},
    ],
}


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo("Europe/Berlin")).timestamp()


@pytest.mark.parametrize(
    ("moment", "usd", "kg"),
    [
        ("2026-01-09 07:59", 0.1, 0.4),
        ("2026-01-09 08:00", 0.3, 0.4),
        ("2026-07-10 08:00", 0.3, 0.4),  # Summer time.
        ("2026-07-10 12:00", 0.3, 0.1),
        ("2026-07-10 20:30", 0.1, 0.4),
        ("2026-07-11 12:00", 0.1, 0.1),
        ("2026-07-13 08:30", 0.0, 0.4),  # Sunday's night runs on, over Monday's own period.
        ("2026-07-13 09:00", 0.3, 0.4),
    ],
)
def test_a_schedule_follows_the_local_clock(moment, usd, kg):
    tariff = Tariff(Economics(**BERLIN))
    assert (tariff.usd_per_kwh(at(moment)), tariff.kg_per_kwh(at(moment))) == (usd, kg)


def test_the_planner_is_given_the_rate_of_its_aim_and_never_zero():
    times_s = [at("2026-07-10 09:00"), at("2026-07-11 12:00"), at("2026-07-13 01:00")]
    dear, usual, free = Tariff(Economics(**BERLIN)).weight(times_s)
    assert (dear / usual, free) == (pytest.approx(3), 0.1)
    carbon = Tariff(Economics(**BERLIN, minimize="carbon")).weight(times_s)
    assert carbon == pytest.approx(np.array([0.4, 0.1, 0.4]) / 0.35)
    for flat in (Economics(), Economics(**BERLIN, minimize="energy")):
        assert (Tariff(flat).weight(times_s).tolist(), Tariff(flat).varies) == ([1, 1, 1], False)


def test_tokens_bear_only_the_cost_of_the_gpus_that_serve_them():
    economics = Economics(capex_usd_per_gpu=8760, life_years=1)
    hall = Operation(10, 5, 8000, 2000, 0.5, np.nan, 1000, 0.9, 0.4, 0.2)
    result = figures(economics, hall, hours=2)
    assert result.total_usd == pytest.approx((10 + 5) * 2)
    assert result.usd_per_gpu_hour == pytest.approx((10 + 5) / 5)
    assert result.usd_per_million_tokens == pytest.approx((4 + 1) / 3.6)
    assert (result.tokens_per_joule, result.pue, result.energy_usd) == (0.5, 1.25, 10)
    assert result.goodput_tokens_per_s_per_mw == pytest.approx(900 / 0.002)
    assert result.carbon_kg is result.break_even_utilization is None


def test_a_schedule_survives_being_written_and_read(tmp_path):
    path = edited(EXAMPLES / "one-box.toml", tmp_path, {"economics": BERLIN})
    site = load_site(path)
    path.write_text(site_to_toml(site))
    assert load_site(path).economics == site.economics == Economics(**BERLIN)


@pytest.mark.parametrize(
    ("table", "key", "words"),
    [
        ({"timezone": "Berlin"}, "timezone", "Europe/Berlin"),
        ({"carbon_kg_per_kwh": 400}, "carbon_kg_per_kwh", "less than"),
        ({"minimize": "cost"}, "", "needs price_usd_per_kwh"),
        ({"periods": [{"price_usd_per_kwh": 1}]}, "", "hours outside its periods"),
        ({"periods": [{"start": "08:00"}]}, "periods[0]", "needs price"),
        ({"periods": [{"end": "25:00"}]}, "periods[0].end", "time of day"),
        *(({"periods": [{"end": t}]}, "periods[0].end", "time of day") for t in ("9:5", "16:0")),
        ({"periods": [{"start": 16}]}, "periods[0].start", "time of day"),
        ({"periods": [{"days": ["weekdays"]}]}, "periods[0].days[0]", "'mon'"),
        ({"periods": [{"strat": "08:00"}]}, "periods[0].strat", "start"),
    ],
)
def test_a_mistake_is_named_by_its_key(tmp_path, table, key, words):
    path = edited(EXAMPLES / "one-box.toml", tmp_path, {"economics": table})
    assert words in mistakes_in(path)[f"economics.{key}".rstrip(".")]

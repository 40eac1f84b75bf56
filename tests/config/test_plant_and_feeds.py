"""The plant's and the feeds' tables, and what `check` says of each single failure."""

import json

import pytest

from coldaisle.config.layout import Layout
from coldaisle.config.load import load_site
from coldaisle.config.redundancy import single_failures
from tests.support.processes import invoke
from tests.support.site_files import EXAMPLES, edited, mistakes_in

SITE = EXAMPLES / "plant-hall.toml"
NO_VALVES = {"units.crah-1.valve": None, "units.crah-2.valve": None}


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"plant.safe_chilled_c": None}, "plant.safe_chilled_c", "to move chilled_setpoint"),
        ({"plant.safe_chilled_c": 13}, "plant.safe_chilled_c", "above unattended"),
        ({"plant.safe_pressure_kpa": 100}, "plant.unattended_pressure_min_kpa", "above safe"),
        ({"plant.wet_bulb": None}, "plant.wet_bulb", "to move condenser_setpoint"),
        ({"plant.chillers_running": []}, "plant.chillers_running", "is required"),
        ({"plant.pressure.unit": "kW"}, "plant.pressure.unit", "kPa or bar or psi"),
        ({"plant.supply_water": None}, "plant.supply_water", "required"),
        ({"plant.capacity_kw": "big"}, "plant.capacity_kw", "number"),
        (NO_VALVES, "plant", "serves no zone"),
        ({"plant": None}, "units.crah-2.valve", "needs a [plant]"),
        (
            {"plant.condenser_setpoint.object": "analog-value,41"},
            "plant.condenser_setpoint",
            "same",
        ),
        ({"budgets.row.feeds": ["a", "B"]}, "budgets.row.feeds", "did you mean 'b'"),
        ({"budgets.row.feeds": ["a", "a"]}, "budgets.row.feeds", "twice"),
        ({"feeds.a.volts": None}, "feeds.a.volts", "with limit_a"),
        ({"feeds.a.volts": 400}, "feeds.a.volts", "did you mean 231"),
        ({"feeds.a.parent": None}, "feeds.ups-a", "nothing hangs on it"),
        ({"feeds.a.phases": 1}, "feeds.a.currents", "3 points, for 1"),
        ({"feeds.ups-a.limit_kw": None}, "feeds.ups-a", "give limit_kw"),
        ({"feeds.ups-a.module_kw": None}, "feeds.ups-a.module_kw", "with modules"),
        ({"feeds.ups-a.parent": "ups-a"}, "feeds.ups-a.parent", "cycle"),
        ({"feeds.b": 5}, "feeds.b", "table"),
    ],
)
def test_each_mistake_is_told_once_by_its_key(tmp_path, changes, key, words):
    mistakes = mistakes_in(edited(SITE, tmp_path, changes))
    assert list(mistakes) == [key] and words in mistakes[key]


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({}, "met", "to 83.9 kW from 128.0 kW within 5 s"),
        ({"feeds.b.limit_a": 200}, "carried", "whole load"),
        ({"feeds.b.limit_a": 90}, "not_met", "may draw 64.0 kW at the lowest caps"),
        ({"control.levers": ["clock"]}, "not_met", "may draw 128.0 kW"),
        ({"devices.pdu-a.poll_s": 10}, "not_met", "only within 13 s"),
        ({"feeds.a.currents": []}, "not_met", "would not be seen"),
        (
            {"budgets.row.feeds": ["a"], "feeds.b": None},
            "not_met",
            "nothing else feeds budgets.row",
        ),
    ],
)
def test_it_says_beforehand_whether_the_loss_of_a_feed_can_be_met(
    tmp_path, changes, verdict, words
):
    failure = single_failures(Layout(load_site(edited(SITE, tmp_path, changes))))[0]
    assert (failure.key, failure.verdict) == ("feeds.a", verdict) and words in failure.text


def test_check_lists_every_single_failure():
    failures = json.loads(invoke("check", SITE, "--json").stdout)["single_failures"]
    keys = ["feeds.a", "feeds.b", "feeds.ups-a", "feeds.ups-a.modules"]
    assert [failure["key"] for failure in failures] == keys
    assert all(f"{key}: met: " in invoke("check", SITE).stdout for key in keys)

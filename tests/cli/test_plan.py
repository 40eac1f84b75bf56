import json
from datetime import datetime, timedelta

import pytest

from coldaisle.base.errors import InputError, RunError
from coldaisle.config.load import site_to_toml
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.journal.learned.model import Model, model_text
from tests.support.closed_loop import NO_RESERVE, changed
from tests.support.processes import invoke
from tests.support.site_files import EXAMPLES, edited

BOX = EXAMPLES / "one-box.toml"


def plan(text, *more):
    done = invoke("plan", "--json", *text.split(), *more)
    assert done.stdout, done.exception
    found = json.loads(done.stdout)
    assert done.exception is None if found["fits"] else isinstance(done.exception, RunError)
    return found


def test_a_box_with_no_cooling_points_gets_a_clock_and_its_margins():
    found = plan("--gpus 8 --duration 90m --config", BOX)
    assert (found["clock_mhz"], found["setpoint_c"], found["zones"]) == (1980, None, {})
    assert found["energy_kwh"] == pytest.approx(8 * (0.7 - 0.7 / 6) * 1.5, rel=0.01)
    assert found["margins"]["thermal_k"] == pytest.approx(87 - 25 - 42 - 7)


def test_the_clock_of_least_energy_is_not_the_slowest_allowed():
    tight, loose = (
        plan(f"--gpus 8 --duration 1h --max-slowdown {most} --config", BOX) for most in (0.05, 2)
    )
    assert tight["duration_s"] <= 3600 * 1.05
    assert 0.42 * 1980 + 100 < loose["clock_mhz"] < tight["clock_mhz"] < 1980
    assert loose["energy_kwh"] < tight["energy_kwh"] < tight["energy_at_defaults_kwh"]


def test_serving_gets_the_slowest_clock_that_keeps_its_objective():
    usual, strict, hopeless = (
        plan(f"--gpus 128 --duration 4h --rate 180 {more}")
        for more in ("", "--tpot 0.08", "--tpot 0.01")
    )
    assert usual["clock_mhz"] < strict["clock_mhz"] < hopeless["clock_mhz"] == 1980
    assert 0 <= usual["margins"]["latency"] < 0.03
    assert usual["most_requests_per_s"] == pytest.approx(180, rel=0.05)
    assert "ride through 180 s" in usual["zones"]["zone-1"]["reason"]
    assert (strict["fits"], hopeless["fits"]) == (True, False)


def test_gpus_that_need_colder_air_get_a_time_to_start_cooling(tmp_path):
    model = tmp_path / "model.json"
    model.write_text(model_text(Model(gpu_types={"h100": {"slow_k_per_w": 0.052}})))
    start = (datetime.now().astimezone() + timedelta(days=1)).replace(microsecond=0)
    site = tmp_path / "site.toml"
    site.write_text(site_to_toml(changed(reference_site(), NO_RESERVE)))
    found = plan(
        f"--gpus 256 --duration 1h --start {start.isoformat()} --model", model, "--config", site
    )
    zone = found["zones"]["zone-1"]
    fall_k = zone["setpoint_before_c"] - zone["setpoint_c"]
    assert fall_k >= 2
    assert "GPUs need this air" in zone["reason"]
    assert 2 <= found["margins"]["thermal_k"] < 2.7
    assert fall_k * 180 < found["precool_lead_s"] < fall_k * 180 + 900
    lead = start - datetime.fromisoformat(found["precool_at"])
    assert lead.total_seconds() == found["precool_lead_s"]


def test_a_job_that_overruns_a_budget_says_which(tmp_path):
    site = edited(BOX, tmp_path, {"budgets.circuit.limit_kw": 6.0})
    done = invoke("plan", "--gpus", 8, "--duration", 60, "--config", site)
    assert done.stdout.startswith("The job does not fit")
    assert "kW short" in done.stdout
    assert isinstance(done.exception, RunError)


@pytest.mark.parametrize(
    "text",
    [
        *("--gpus 257", "--gpus 0", "--gpus -8", "--gpus 12 --rate 1", "--zone attic"),
        *("--duration nan", "--duration -1", "--duration 0", "--duration 999d", "--start soon"),
        *("--start 2001-01-01T00:00", "--load nan", "--load 0", "--load 90", "--load 1 --rate 1"),
        *("--rate nan", "--rate -1", "--rate 0", "--pool x --rate 1", "--pool chat", "--ttft 1"),
        *("--tpot nan --rate 1", "--output-tokens 0 --rate 1", "--max-slowdown -1"),
        *("--other-load 2", "--outside nan", "--announce train"),
        *("--start 14", "--duration 1h30"),
    ],
)
def test_impossible_input_names_its_flag(text):
    error = invoke("plan", "--gpus", 8, "--duration", "1h", *text.split()).exception
    assert isinstance(error, InputError)
    assert str(error).startswith(text.split()[0])


def test_announcing_needs_a_running_gateway(tmp_path):
    site = edited(BOX, tmp_path, {"state_dir": str(tmp_path)})
    done = invoke("plan", "--gpus", 8, "--duration", 60, "--config", site, "--announce", "train")
    assert isinstance(done.exception, RunError)
    assert "nothing was announced" in str(done.exception)


def test_a_rate_past_the_engines_throughput_never_fits():
    found = plan("--gpus 8 --duration 1h --rate 8 --tpot 3600 --ttft 3600 --prompt-tokens 100")
    assert found["fits"]
    found = plan("--gpus 8 --duration 1h --rate 80 --tpot 3600 --ttft 3600 --prompt-tokens 100")
    assert found["most_requests_per_s"] < 80
    assert not found["fits"]


def test_a_rate_is_never_planned_as_other_work(tmp_path):
    site = edited(BOX, tmp_path, dict.fromkeys(("pools", "servers.0.pool", "servers.0.metrics")))
    error = invoke("plan", "--gpus", 8, "--duration", 60, "--rate", 0, "--config", site).exception
    assert str(error).startswith("--rate: the site has no serving pool")


def test_a_time_to_cool_that_has_passed_is_said_to_have():
    done = invoke("plan", "--gpus", 256, "--duration", "1h", "--start", "1s")
    assert "which is already past" in done.stdout

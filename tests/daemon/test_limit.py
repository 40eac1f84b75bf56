"""`coldaisle limit` against a real gateway and the simulated plant."""

import signal

import pytest

from tests.support.plant import running_plant
from tests.support.processes import Gateway, invoke


def limit(site, *arguments):
    done = invoke("limit", "--config", site, *arguments)
    return done.stdout.strip() + (f" ! {done.exception}" if done.exception else "")


def test_a_limit_cuts_caps_and_survives_a_reload_and_a_crash(tmp_path):
    with running_plant(tmp_path, gpus=16) as plant:
        site, key = plant.site_file, f"budgets.{next(iter(plant.site.budgets))}"
        assert limit(site) == "No limit is set."
        assert "no gateway is running" in limit(site, key, 10)
        with Gateway(site, "--active") as gateway:
            gateway.step()
            assert f"no such budget or zone; nearest: {key}" in limit(site, key + "x", 10)
            assert "no limit is set on" in limit(site, key, "--lift")
            assert limit(site, key, 1).endswith("the limit is set, but cannot be met")
            plant.wait_for(lambda state: sum(k.endswith(".cap") for k in state["held_keys"]) == 16)
            listed = f"{key}: limited to 12.5 kW by an operator"
            assert limit(site, key, 12.5) == listed
            assert gateway.reload()
            gateway.step()
            assert limit(site) == listed
            gateway.stop(signal.SIGKILL)

        assert limit(site) == f"{listed}, once a gateway runs"
        with Gateway(site) as gateway:
            gateway.step()
            assert limit(site) == listed
            assert limit(site, key, "--lift") == "No limit is set."
            assert "runs in shadow" in limit(site, key, 12.5)
            gateway.stop(signal.SIGKILL)
        assert limit(site, key, "--lift") == limit(site) == "No limit is set."


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["k"], "give KEY KW"),
        (["--lift"], "give KEY KW"),
        (["k", 5, "--lift"], "give KEY KW"),
        (["k", "nan"], "not between"),
        (["k", "inf"], "not between"),
        (["k", "--", -5], "not between"),
    ],
)
def test_a_malformed_order_is_refused(tmp_path, arguments, cause):
    assert cause in limit(tmp_path / "site.toml", *arguments)

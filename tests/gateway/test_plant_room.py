"""The plant room and a held part, over the real protocols."""

import json
import signal

import pytest
from pymodbus.client import ModbusTcpClient

from tests.support.plant import running_plant
from tests.support.processes import Gateway, invoke
from tests.support.site_files import edited

WATER = {"plant.chilled_setpoint", "plant.pressure_setpoint"}
BRISK = {"control.period_s": 0.5, "control.plan_period_s": 1}


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    with running_plant(tmp_path_factory.mktemp("plant"), scenario="chilled-water") as plant:
        edited(plant.site_file, plant.folder, BRISK)
        yield plant


def held(plant, taken=frozenset(), free=frozenset()):
    plant.wait_for(lambda s: taken <= set(s["held_keys"]) and not free & set(s["held_keys"]))


def test_a_probe_names_each_wrong_plant_point_and_writes_nothing(plant, tmp_path):
    room = plant.site.plant
    changes = {
        "plant.supply_water.object": room.return_water.object,
        "plant.return_water.object": room.supply_water.object,
        "plant.wet_bulb.object": "analog-input,999",
        "plant.pressure.unit": "bar",
    }
    writes = plant.state()["writes"]
    done = invoke("check", edited(plant.site_file, tmp_path, changes), "--probe", "--json")
    bad = {each["key"]: each["note"] for each in json.loads(done.stdout)["probe"] if not each["ok"]}
    assert bad.keys() == {"plant.return_water", "plant.wet_bulb", "plant.pressure"}
    assert "swapped" in bad["plant.return_water"] and 'unit = "kPa"' in bad["plant.pressure"]
    assert plant.state()["writes"] == writes


def test_enable_a_part_hold_and_a_stop_each_hand_back(plant):
    site, order = plant.site, ("--config", plant.site_file, "--json")
    unit, rest = {"units.ahu-1.fan"}, {"units.ahu-3.fan"}
    with Gateway(plant.site_file, "--active") as gateway:
        held(plant, WATER | unit | rest)
        with ModbusTcpClient("127.0.0.1", port=site.devices["modbus"].port) as bms:
            bms.write_coil(site.plant.enable.address, False)
            held(plant, rest, free=WATER)
            bms.write_coil(site.plant.enable.address, True)
        gateway.event("resumed", subject="plant")

        assert "nearest: units.ahu-1" in str(invoke("hold", "unit.ahu-1", *order).exception)
        assert invoke("hold", "units.ahu-1", "--why", "belts", *order).exit_code == 0
        held(plant, rest, free=unit)
        gateway.stop(signal.SIGKILL)

    with Gateway(plant.site_file, "--active") as gateway:
        gateway.step(2)
        assert "units.ahu-1: held since" in gateway.page()
        answer = json.loads(invoke("hold", "plant", "--until", "2s", *order).stdout)
        assert answer["mode"] == "active" and answer["hold"] is None
        gateway.event("hold_ended", subject="plant")
        assert not unit & set(plant.state()["held_keys"])
        assert json.loads(invoke("resume", "units.ahu-1", *order).stdout)["part_holds"] == []
        assert gateway.stop() == 0
    plant.wait_for(lambda state: state["held"] == 0)

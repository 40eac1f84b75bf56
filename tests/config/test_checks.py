import pytest

from tests.support.site_files import EXAMPLES, edited, mistakes_in

REGISTER = {"device": "crah-a1", "number": 40001}
DEEP = {f"budgets.b{i}": {"limit_kw": 999, "parent": f"b{i + 1}"} for i in range(8)}

CASES = [
    ({"control.lease_s": 5}, "control.lease_s", "under 4 times period_s"),
    ({"screening.gpu_stale_after_s": 1}, "screening.gpu_stale_after_s", "below control.period_s"),
    ({"control.thermal_margin_k": 0.5}, "control.thermal_margin_k", "gpu_guard_k"),
    ({"devices.prometheus.url": "host:9090"}, "devices.prometheus.url", "should be a URL"),
    ({"zones.a.dew_point.device": "bms"}, "zones.a.dew_point", "bms"),
    ({"zones.a.dew_point.unit": "kW"}, "zones.a.dew_point.unit", "takes C or F or K, not kW"),
    ({"zones.a.fire.unit": "C"}, "zones.a.fire.unit", "takes no unit"),
    ({"zones.a.dew_point.true_values": [1]}, "zones.a.dew_point.true_values", "is for flags"),
    ({"units.crah-a1.fan.number": 30005}, "units.crah-a1.fan", "input"),
    ({"units.crah-a1.fan": REGISTER}, "units.crah-a1.fan", "same point as units.crah-a1.setpoint"),
    ({"units.crah-a1.setpoint.type": "float32"}, "units.crah-a1.fan", "same point"),
    ({"devices.crah-a2.host": "crah-a1.example"}, "units.crah-a2.fan", "same point"),
    ({"units.crah-b2.setpoint.object": "analog-value,21"}, "units.crah-b2.setpoint", "same point"),
    ({"units.crah-a2.setpoint_from": "x"}, "units.crah-a2.setpoint_from", "no 'x' in [units]"),
    ({"units.crah-a2.setpoint_from": "crah-a2"}, "units.crah-a2.setpoint_from", "no setpoint"),
    ({"units.crah-b2.setpoint_from": "crah-b1"}, "units.crah-b2.setpoint_from", "not both"),
    (
        {"units.crah-a2.setpoint_from": "crah-b1", "zones.a.safe_setpoint_c": 20}
        | {"zones.a.setpoint_min_c": 19},
        "units.crah-a2.setpoint_from",
        "would share a setpoint",
    ),
    ({"units.crah-b2.controls": "return"}, "units.crah-b2.controls", "'crah-b1' in the same zone"),
    ({"zones.a.unattended_max_c": 26}, "zones.a.unattended_max_c", "above setpoint_max_c (25)"),
    ({"zones.a.unattended_max_c": 17}, "zones.a.safe_setpoint_c", "above unattended_max_c (17)"),
    ({"zones.a.unattended_fan_min_pct": 40}, "zones.a.fan_min_pct", "50 is above"),
    ({"zones.a.inlet_trip_c": 26}, "zones.a.inlet_trip_c", "inlet_max_c (27) must be below"),
    ({"zones.a.inlet_max_c": 17}, "zones.a.safe_setpoint_c", "above the zone's inlet_max_c (17)"),
    (
        {"zones.a.envelope": "H1", "zones.a.unattended_max_c": 25},
        "zones.a.unattended_max_c",
        "not below the zone's inlet_trip_c (25)",
    ),
    (
        {"zones.b.inlets": None}
        | {f"units.crah-b{i}.{air}_air": None for i in (1, 2) for air in ("supply", "return")},
        "zones.b.inlets",
        "moved blind",
    ),
    ({"budgets.hall.parent": "hall"}, "budgets.hall.parent", "cycle: hall -> hall"),
    (DEEP | {"budgets.b8.limit_kw": 999}, "budgets.b0.parent", "at most 8 deep"),
    ({"budgets.row-a.limit_kw": 63}, "budgets.row-a.limit_kw", "come to 64.0"),
    ({"budgets.row-a.margin_kw": 2000}, "budgets.row-a.margin_kw", "leaves nothing"),
    ({"budgets.hall.limit_kw": 100}, "budgets.hall.limit_kw", "come to 134.0"),
    ({"gpu_types.h100-sxm.min_clock_mhz": 2000}, "gpu_types.h100-sxm.min_clock_mhz", "above"),
    (
        {"servers.1.names": "gpu[16-20]"},
        "servers[1].names",
        "gpu16 is already listed in servers[0]",
    ),
    ({"servers.1.names": "gpu[20-17]"}, "servers[1].names", "not a rising range"),
    ({"servers.1.rest_power_w": 2500}, "servers[1].rest_power_w", "above rest_max_power_w"),
    ({"servers.1.gpu_type": "H100-SXM"}, "servers[1].gpu_type", "did you mean 'h100-sxm'?"),
    ({"servers.1.agent": None}, "servers[1]", "exactly one of"),
    ({"servers.1.prometheus": "prometheus"}, "servers[1]", "not agent and prometheus"),
    ({"servers.1.agent": None, "servers.1.prometheus": "bms"}, "servers[1].prometheus", "bacnet"),
    ({"servers.1.adopt": "gpu*"}, "servers[1].adopt", "needs prometheus"),
    ({"servers.1.agent": "local"}, "servers[1].agent", "names lists 16"),
    ({"servers.1.agent": "https://one.example"}, "servers[1].agent", "has no {name}"),
    ({"servers.1.agent": "http://{name}.example"}, "servers[1].agent", "over https"),
    ({"servers.1.metrics": ["{name}:8000"]}, "servers[1].metrics[0]", "should be a URL"),
    ({"servers.1.metrics": ["http://{host}"]}, "servers[1].metrics[0]", "should be a URL"),
    ({"agents.key_file": None}, "agents.key_file", "is required"),
    ({"servers.1.pool": None}, "servers[1].pool", "is required with metrics"),
    ({"servers.1.metrics": ["http://{name}"] * 2}, "servers[1].metrics", "twice"),
    (
        {"servers.1.metrics": [f"http://{{name}}:{port}" for port in (1, 2, 3)]},
        "servers[1].metrics",
        "3 instances cannot share 8 GPUs",
    ),
]


@pytest.mark.parametrize(("changes", "key", "complaint"), CASES, ids=[case[1] for case in CASES])
def test_mistake(tmp_path, changes, key, complaint):
    found = mistakes_in(edited(EXAMPLES / "air-hall.toml", tmp_path, changes))
    assert list(found) == [key]
    assert complaint in found[key]


@pytest.mark.parametrize(
    "changes",
    [
        {"servers": None},
        {"servers.1.agent": "http://127.0.0.1:9000/{name}"},
        {"servers.1.names": "127.0.0.[2-9]", "servers.1.agent": "http://{name}:9000"},
        {f"units.crah-b{i}.controls": "return" for i in (1, 2)}
        | {
            f"zones.b.{key}": 33
            for key in ("safe_setpoint_c", "unattended_max_c", "setpoint_max_c")
        },
    ],
    ids=["cooling alone", "loopback", "loopback by name", "return air above the envelope"],
)
def test_no_mistake(tmp_path, changes):
    assert mistakes_in(edited(EXAMPLES / "air-hall.toml", tmp_path, changes)) == {}

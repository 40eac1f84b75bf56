import copy
import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coldaisle.config.layout import Layout
from coldaisle.config.load import MAX_FILE_BYTES, SiteError, load_site, site_to_toml, state_dir_of
from tests.support.site_files import EXAMPLES, edited, mistakes_in

HALL = EXAMPLES / "air-hall.toml"


@pytest.mark.parametrize(("name", "gpus", "actuators"), [("air-hall", 256, 5), ("one-box", 8, 0)])
def test_examples_load(name, gpus, actuators):
    layout = Layout(load_site(EXAMPLES / f"{name}.toml"))
    assert (layout.gpu_count, len(layout.actuators)) == (gpus, actuators)


def test_a_written_site_loads_as_itself(tmp_path):
    site = load_site(HALL)
    (tmp_path / "site.toml").write_text(site_to_toml(site))
    assert load_site(tmp_path / "site.toml") == site


def test_as_windows_saves_it(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text(HALL.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_site(path) == load_site(HALL)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"name = 'a'\n# 20 \xb0C\n", "line 2 is not UTF-8"),
        (b"[control]\nperiod_s = 2,5\n", "line 2"),
        ("\nname =\xa0'a'".encode(), "line 2, column 7.: it has a NO-BREAK SPACE there"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (MAX_FILE_BYTES + 1), "at most 16 MiB"),
        (b"", "the site is empty"),
    ],
    ids=["encoding", "syntax", "pasted", "nesting", "size", "empty"],
)
def test_a_file_that_is_no_site(tmp_path, content, complaint):
    (tmp_path / "site.toml").write_bytes(content)
    with pytest.raises(SiteError, match=complaint):
        load_site(tmp_path / "site.toml")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SiteError, match=r"nowhere\.toml: cannot read it"):
        load_site(tmp_path / "nowhere.toml")


def test_relative_paths_start_at_the_file(tmp_path):
    changes = {"state_dir": "state", "devices.prometheus.token_file": "secrets/token"}
    site = load_site(edited(HALL, tmp_path, changes))
    assert site.state_dir == tmp_path / "state"
    assert site.devices["prometheus"].token_file == tmp_path / "secrets/token"
    assert site.agents.ca_file == Path("/etc/coldaisle/tls/ca.crt")


def test_the_state_folder_of_an_invalid_site_is_still_known(tmp_path):
    path = edited(HALL, tmp_path, {"state_dir": "state", "zones": 3})
    assert state_dir_of(path) == tmp_path / "state"


def test_the_environment_overrides_the_file(tmp_path, monkeypatch):
    path = tmp_path / "site.toml"
    path.write_text(
        HALL.read_text().replace("zones.a]", "zones.East]").replace('e = "a"', 'e = "East"')
    )
    monkeypatch.setenv("COLDAISLE_NAME", "Other")
    monkeypatch.setenv("COLDAISLE_CONTROL__PERIOD_S", "5")
    monkeypatch.setenv("COLDAISLE_LIMITS__GPU_GUARD_K", "2")
    monkeypatch.setenv("COLDAISLE_ZONES__EAST__SETPOINT_MAX_C", "23")
    monkeypatch.setenv("COLDAISLE_ZONES__B__LEVERS", '["cap"]')
    monkeypatch.setenv("COLDAISLE_BUDGETS__ROW_A__LIMIT_KW", "100")
    monkeypatch.setenv("COLDAISLE_DEVICES__CRAH_A1__PORT", "1502")
    monkeypatch.setenv("COLDAISLE_SERVERS__1__PRIORITY", "7")
    site = load_site(path)
    assert (site.name, site.control.period_s, site.control.lease_s) == ("Other", 5, 30)
    assert site.limits.gpu_guard_k == 2
    assert (site.zones["East"].setpoint_max_c, site.zones["b"].levers) == (23, ("cap",))
    assert (site.budgets["row-a"].limit_kw, site.devices["crah-a1"].port) == (100, 1502)
    assert [group.priority for group in site.servers] == [0, 7]


def test_a_bad_variable_is_blamed(monkeypatch):
    monkeypatch.setenv("COLDAISLE_CONTROL__PERIOD_S", "fast")
    monkeypatch.setenv("COLDAISLE_CONTORL__LEASE_S", "9")
    assert mistakes_in(HALL) == {
        "COLDAISLE_CONTORL__LEASE_S": "unknown key; did you mean control?",
        "control.period_s": "should be a plain number, with no unit, not 'fast' "
        "(set by COLDAISLE_CONTROL__PERIOD_S)",
    }


def test_every_kind_of_mistake_is_reported_in_one_run(tmp_path):
    changes = {
        "zones.a.setpoint_max_c": "25 C",
        "zones.a.setpoint_min_c": 19,
        "zones.b.Envelope": "A2",
        "units.crah-a1.capacity_kw": None,
        "units.crah-a1.zone": "A",
        "units.crah-b1.setpoint.scael": 2,
        "units.crah-b1.setpoint.device": "bsm",
        "devices.crah-a2.protocol": "modbus",
        "devices.bms.priority": 8,
        "servers.0.gpus": 0,
        "servers.0.budget": "row-c",
    }
    found = mistakes_in(edited(HALL, tmp_path, changes))
    assert found.pop("devices.crah-a2.protocol").startswith("should be one of 'modbus-tcp'")
    assert found.pop("servers[0].budget").startswith("there is no 'row-c' in [budgets]")
    assert found == {
        "zones.a.setpoint_max_c": "should be a plain number, with no unit, not '25 C'",
        "zones.a.setpoint_min_c": "19 is above safe_setpoint_c (18)",
        "zones.b.Envelope": "unknown key; did you mean envelope?",
        "units.crah-a1.capacity_kw": "is required",
        "units.crah-a1.zone": "there is no 'A' in [zones]; did you mean 'a'?",
        "units.crah-b1.setpoint.scael": "unknown key; did you mean scale?",
        "units.crah-b1.setpoint.device": "there is no 'bsm' in [devices]; did you mean 'bms'?",
        "devices.bms.priority": "should be greater than or equal to 9, not 8",
        "servers[0].gpus": "should be greater than or equal to 1, not 0",
    }


def _places(value, place=()):
    parts = {dict: dict.items, list: enumerate}.get(type(value), lambda _: ())(value)
    for name, part in parts:
        yield (*place, name)
        yield from _places(part, (*place, name))


TABLE = tomllib.loads(HALL.read_text())
PLACES = list(_places(TABLE))


def test_one_bad_value_is_one_mistake(tmp_path):
    for place in PLACES:
        key = ".".join(map(str, place))
        found = mistakes_in(edited(HALL, tmp_path, {key: tomllib.loads("a = 10:00:00")["a"]}))
        assert [k.replace("[", ".").replace("]", "") for k in found] == [key]


JUNK = st.sampled_from([0, -1, 1e300, True, "", "a", "bms", "{", "[", [], [1], [{}], {}, {"a": 1}])


@settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.sampled_from(PLACES), JUNK), min_size=1, max_size=4))
def test_any_file_gives_mistakes_or_a_site_that_can_be_laid_out(tmp_path, edits):
    table = copy.deepcopy(TABLE)
    for place, junk in sorted(edits, key=lambda edit: -len(edit[0])):
        owner = table
        for part in place[:-1]:
            owner = owner[part]
        owner[place[-1]] = junk
    (tmp_path / "site.toml").write_text(tomli_w.dumps(table))
    try:
        site = load_site(tmp_path / "site.toml")
    except SiteError as error:
        assert all(key and message for key, message in error.mistakes)
    else:
        assert all(a.low <= a.safe <= a.high for a in Layout(site).actuators)

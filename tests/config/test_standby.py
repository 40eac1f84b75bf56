import pytest

from coldaisle.config.checks.standby import lead_s
from coldaisle.config.load import load_site
from tests.support.etcd import SMALLEST_SITE
from tests.support.site_files import edited, mistakes_in


@pytest.fixture
def site_with(tmp_path):
    source = tmp_path / "source.toml"
    standby = '[standby]\ngroup = "hall"\netcd = ["http://127.0.0.1:2379"]'
    source.write_text(SMALLEST_SITE.format(port=9477) + standby)
    return lambda changes: edited(source, tmp_path, changes)


@pytest.mark.parametrize(
    ("changes", "expected_s"), [({}, 6), ({"control.lease_s": 12}, 3), ({"standby.lead_s": 20}, 20)]
)
def test_the_lead_fits_inside_a_lease(site_with, changes, expected_s):
    assert lead_s(load_site(site_with(changes))) == expected_s


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"standby.group": None}, "standby.group", "required"),
        ({"standby.group": "a/b"}, "standby.group", "letters, digits"),
        ({"standby.etcd": []}, "standby.etcd", "1 to 9 members"),
        ({"standby.etcd": ["https://a:1,https://b:1"]}, "standby.etcd[0]", "one URL"),
        ({"standby.etcd": ["etcd1:2379"]}, "standby.etcd[0]", "such as https://"),
        ({"standby.etcd": ["http://127.0.0.1:port"]}, "standby.etcd[0]", "Port"),
        ({"standby.etcd": ["http://etcd1:2379"]}, "standby.etcd[0]", "needs https"),
        ({"standby.etcd": ["https://etcd1:2379"]}, "standby", "or password_file"),
        ({"standby.cert_file": "a.crt"}, "standby", "go together"),
        ({"standby.lead_s": 1}, "standby.lead_s", "2"),
        ({"standby.lead_s": 25}, "control.lease_s", "needs 33.5"),
        ({"control.lease_s": 8}, "control.lease_s", "needs 10.5"),
        ({"routers.lb.socket": "/run/haproxy.sock"}, "routers.lb.socket", "coldaisle keeper"),
        (
            {"devices.d": {"protocol": "modbus-rtu", "serial_port": "/dev/ttyUSB0"}},
            "devices.d.serial_port",
            "share a serial line",
        ),
        ({"servers.0.agent": "local"}, "servers[0].agent", "coldaisle agent"),
    ],
)
def test_a_mistake_is_named(site_with, changes, key, words):
    mistakes = mistakes_in(site_with(changes))
    assert words in mistakes[key]
    assert key == "standby.etcd" or "standby.etcd" not in mistakes

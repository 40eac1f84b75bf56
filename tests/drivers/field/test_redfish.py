"""The Redfish driver against a strict service on loopback, written apart from the plant's."""

import base64
import contextlib
import json
import ssl

import pytest
from aiohttp import web

from coldaisle.config.layout import Layout
from coldaisle.drivers.agents.certificates import make_certificates
from coldaisle.drivers.field import probe_field, release_field
from coldaisle.drivers.field.buses import Buses
from coldaisle.drivers.field.ledger import Ledger
from coldaisle.drivers.field.release import write_cell
from coldaisle.drivers.wire import NoAnswerError
from coldaisle.models.snapshot import Holder, Quality
from coldaisle.safety.record import Record
from tests.support.etcd import Lead
from tests.support.field_rig import Rig, held, site_with, until

ROOT = "/redfish/v1/ThermalEquipment/CDUs/1"
CONTROL = "SupplyTemperatureControlCelsius"


def point(field, resource="Connectors/1", **keys):
    return {"device": "cdu", "resource": resource, "field": field, **keys}


SETPOINT, SUPPLY = point(f"{CONTROL}/SetPoint"), point("Supply/Reading")


class Cdu:
    def __init__(self):
        self.control = {"SetPoint": 18, "ControlMode": "Automatic"}
        self.resource = {CONTROL: self.control, "Supply": {"Reading": 21.5}}
        self.patches, self.peers, self.version = [], set(), 0
        self.login = self.reply = self.refusal = None
        self.most_c = 99
        self.hangs_up = False

    async def handle(self, request):
        self.peers.add(request.transport.get_extra_info("peername"))
        if request.headers.get("Authorization") != self.login:
            return web.Response(status=401)
        if request.method == "GET":
            body = self.reply or json.dumps(self.resource)
            response = web.Response(text=body, headers={"ETag": f'W/"{self.version}"'})
            if self.hangs_up:
                response.force_close()
            return response
        assert request.content_type == "application/json"
        self.patches.append(await request.json())
        if request.headers.get("If-Match") != f'W/"{self.version}"':
            return web.Response(status=412)
        if self.refusal:
            error = {"@Message.ExtendedInfo": [{"Message": self.refusal}]}
            return web.json_response({"error": error}, status=400)
        self.control["SetPoint"] = min(self.patches[-1][CONTROL]["SetPoint"], self.most_c)
        self.version += 1
        return web.Response(status=204)

    def site(self, inlets=(), setpoint=SETPOINT, **keys):
        device = {"protocol": "redfish", "url": self.url, "settle_s": 0.05} | keys
        return site_with({"cdu": device}, inlets, setpoint=setpoint, supply_air=SUPPLY)


@contextlib.asynccontextmanager
async def serving(tls=None):
    cdu, app = Cdu(), web.Application()
    app.router.add_route("*", f"{ROOT}/Connectors/1", cdu.handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    cdu.url = f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}{ROOT}"
    try:
        yield cdu
    finally:
        await runner.cleanup()


@pytest.fixture
async def cdu():
    async with serving() as cdu:
        yield cdu


async def probed(site):
    return await probe_field(Layout(site))


async def test_a_write_reads_back_and_a_fresh_process_hands_it_back(cdu, tmp_path):
    async with Rig(cdu.site(), tmp_path / "record") as rig:
        await rig.take(21.5)
        await rig.insist(21.5)
        assert rig.sensors.value[0] == 21.5
    assert cdu.patches == [{CONTROL: {"SetPoint": 21.5}}] and len(cdu.peers) <= 3
    with contextlib.closing(Record(tmp_path / "record")) as record:
        assert await release_field(None, record) == [] and not held(record)
    assert cdu.control == {"SetPoint": 18, "ControlMode": "Automatic"}


@pytest.mark.parametrize("fault", [{"most_c": 20}, {"refusal": "Out of range."}])
async def test_a_write_that_is_clamped_or_refused_does_not_count(cdu, tmp_path, fault):
    vars(cdu).update(fault)
    async with Rig(cdu.site(), tmp_path / "record") as rig:
        await rig.drive(lambda: rig.holder == Holder.REFUSED, 22)
        assert await rig.writer.release() == []
    assert cdu.control["SetPoint"] == 18


@pytest.mark.parametrize("change", [{"ControlMode": "Manual"}, {"SetPoint": 16}])
async def test_an_operator_wins(cdu, tmp_path, change):
    async with Rig(cdu.site(), tmp_path / "record") as rig:
        await rig.take(21)
        cdu.control |= change
        await rig.drive(lambda: rig.holder == Holder.OTHER, 21)
        await rig.insist(22)
    assert len(cdu.patches) == 1


async def test_a_reading_that_the_device_disowns_is_a_fault(cdu):
    async with Rig(cdu.site()) as rig:
        await rig.all_read()
        cdu.resource["Status"] = {"State": "UnavailableOffline"}
        await until(lambda: rig.sensors.quality[0] == Quality.FAULT)
        cdu.resource["Status"] = {"State": "Enabled", "Health": "Critical"}
        await until(lambda: rig.sensors.quality[0] == Quality.GOOD)


async def test_the_probe_names_each_mistake_and_writes_nothing(cdu):
    cdu.resource |= {"Null": None, "Huge": 10**400, "Leak": "Critical", "Lost": "Unavailable"}
    cdu.resource |= {"Racks": [{"Reading": 77.0}]}
    cdu.resource["Off"] = {"DetectorState": "OK", "Status": {"State": "Disabled"}}
    cdu.resource["Muted"] = {"DetectorState": "OK", "Enabled": False}
    cdu.control["ControlMode"] = "Disabled"
    notes = {
        "Suply/Reading": "did you mean 'Supply'",
        "Supply": "add /Reading",
        "Supply/Reading/Deeper": "has no Deeper",
        "Null": "no reading",
        "Huge": "no reading",
        "Leak": "1 °C is outside",
        "Lost": "neither true_states nor false_states",
        "Off/DetectorState": "it is disabled",
        "Muted/DetectorState": "it is disabled",
        "Off/Status/State": "0 °C is outside",
        "Racks/0/Reading": 'unit = "F" would give 25',
    }
    inlets = [*map(point, notes), point("Supply/Reading", "/redfish/v1/Nowhere")]
    *wrong, supply, setpoint = await probed(cdu.site(inlets))
    for result, note in zip(wrong, [*notes.values(), "404"], strict=True):
        assert not result.ok and note in result.note
    assert (supply.ok, supply.value) == (True, 21.5)
    assert not setpoint.ok and "Disabled" in setpoint.note and not cdu.patches


@pytest.mark.parametrize(
    ("reply", "note"),
    [("<html>", "not a Redfish"), ("[" * 100_000, "not a Redfish"), (" " * 1_100_000, "larger")],
    ids=["a page", "nested", "large"],
)
async def test_a_reply_that_is_no_resource(cdu, reply, note):
    cdu.reply = reply
    assert [note in result.note for result in await probed(cdu.site())] == [True, True]


@pytest.fixture
def tls(tmp_path):
    make_certificates(tmp_path, ["127.0.0.1"], 1)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "agents/127.0.0.1.crt", tmp_path / "agents/127.0.0.1.key")
    return tls


async def test_a_lead_that_ends_while_a_write_connects_stops_it(tls, tmp_path):
    lead = Lead()
    async with serving(tls) as cdu:
        # The first connection reads the ETag, and the second is for the write.
        cdu.hangs_up, tls.sni_callback = True, lambda *_: setattr(lead, "is_held", not cdu.peers)
        site = cdu.site(ca_file=tmp_path / "ca.crt")
        device, setpoint = site.devices["cdu"], site.units["u"].setpoint
        with Record(tmp_path / "record") as record, Buses(site.bacnet) as buses:
            record.mirror = lead
            with pytest.raises(NoAnswerError, match="no longer leads"):
                await write_cell(buses, Ledger(record, 0), device, setpoint, 22)
    assert cdu.patches == []


async def test_it_signs_in_only_to_a_certificate_that_it_trusts(tls, tmp_path):
    (tmp_path / "login").write_text("coldaisle:hunter2\n")
    login, trust = {"basic_auth_file": tmp_path / "login"}, {"ca_file": tmp_path / "ca.crt"}
    async with serving(tls) as cdu:
        cdu.login = f"Basic {base64.b64encode(b'coldaisle:hunter2').decode()}"
        assert "check ca_file" in (await probed(cdu.site(**login)))[0].note and not cdu.peers
        assert "basic_auth_file" in (await probed(cdu.site(**trust)))[0].note
        async with Rig(cdu.site(**login, **trust), tmp_path / "record") as rig:
            await rig.take(20)
            assert held(rig.record) and "hunter2" not in str(rig.record.entries)
        with contextlib.closing(Record(tmp_path / "record")) as record:
            assert await release_field(None, record) == []
    assert cdu.control["SetPoint"] == 18

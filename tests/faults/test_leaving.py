"""Real gateways that stop, crash, are held, renamed or robbed of their state, on a hall at risk."""

import asyncio
import json
import shutil
import signal

from tests.faults.rig import FOUND_C, FOUND_W, SAFE_C, SHARE_W, TAKEN_C, logged
from tests.support.processes import Gateway, coldaisle

AT_SHARES = [SHARE_W] * 16


async def command(rig, *arguments, status=0):
    done = await asyncio.to_thread(coldaisle, *arguments, "--config", rig.site_file)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr * bool(status)


def ceilings(rig):
    return [mhz for server in rig.servers for mhz in server.gpus.ceilings_mhz if mhz]


async def test_a_budget_is_kept_and_named_through_a_hold_a_stop_a_crash_and_a_release(rig):
    cooler = await rig.zone("a")
    await rig.two_servers()
    rig.start()
    await rig.borrowing()
    budget = rig.spawn(rig.keep_budget())
    named = f"first: 8 GPUs at up to {SHARE_W} W, for budgets.row"

    assert f"kept: {named}" in await command(rig, "hold")
    assert (ceilings(rig), cooler.setpoint_c) == ([], FOUND_C)
    # The lender's caps rise only once the borrower's are read back low.
    await rig.until(lambda: rig.caps_w == AT_SHARES)
    await command(rig, "limit", "budgets.row", 6.8)
    await rig.until(lambda: rig.caps_w == [300] * 16)
    await command(rig, "limit", "budgets.row", "--lift")
    await rig.until(lambda: rig.caps_w == AT_SHARES)
    await command(rig, "resume")
    await rig.borrowing()
    assert not logged(rig.gateway, "other_writer")

    assert await rig.stop(rig.gateway) == 0
    assert (rig.caps_w, ceilings(rig)) == (AT_SHARES, [])
    assert logged(rig.gateway, "stopped", named)
    assert "not handed back" not in (status := await command(rig, "status", status=1))
    assert f"kept: {named}" in status

    with Gateway(rig.site_file) as shadow:
        await rig.log("left_held", "--everything", of=shadow)
        assert f"still kept by an earlier run: {named}" in await command(rig, "status")

    rig.start()
    await rig.borrowing()
    await rig.stop(rig.gateway, signal.SIGKILL)
    assert f"kept: {named}" in await command(rig, "release")
    assert (rig.caps_w, ceilings(rig)) == (AT_SHARES, [])

    budget.cancel()
    shutil.rmtree(rig.folder / "state")
    assert "Nothing is held now" in await command(rig, "release", "--everything")
    assert rig.caps_w == [FOUND_W] * 16


async def test_a_trip_and_a_limit_outlive_a_stop_and_a_rename_and_only_one_flag_undoes_them(rig):
    cooler = await rig.zone("a")
    await rig.two_servers()
    for server in rig.site["servers"]:
        server["zone"] = "a"
    rig.start()
    await rig.borrowing()
    await command(rig, "limit", "budgets.row", 6.8)
    cooler.leak()
    await rig.log("trip")
    await rig.until(lambda: cooler.setpoint_c == SAFE_C and sum(rig.caps_w) <= 4800)
    assert await rig.stop(rig.gateway) == 0
    held_w = rig.caps_w
    assert (cooler.setpoint_c, len(ceilings(rig)), sum(held_w) <= 4800) == (SAFE_C, 16, True)
    assert logged(rig.gateway, "stopped", "units.a.setpoint: 17 °C, for the trip in zones.a")

    cooler.dry()
    rig.site["zones"]["hall"], rig.site["budgets"]["feed"] = (
        rig.site["zones"].pop("a"),
        rig.site["budgets"].pop("row"),
    )
    rig.site["units"]["a"]["zone"] = "hall"
    for server in rig.site["servers"]:
        server |= {"zone": "hall", "budget": "feed"}
    rig.start()
    await rig.log("renamed", count=2)
    await rig.steps(4)
    status = json.loads(await command(rig, "status", "--json"))
    assert status["trips"] == ["zones.hall.leak"]
    assert status["limits"] == [{"key": "budgets.feed", "watts": 6800}]
    assert cooler.written_c[-1] == SAFE_C and FOUND_C not in cooler.written_c
    assert all(now_w <= was_w for now_w, was_w in zip(rig.caps_w, held_w, strict=True))

    assert "kept" not in await command(rig, "hold", "--everything")
    await rig.steps(2)
    assert (cooler.setpoint_c, rig.caps_w, ceilings(rig)) == (FOUND_C, [FOUND_W] * 16, [])
    assert "only breakers guard" in await command(rig, "status")


async def test_the_bms_limit_outlives_a_crash_while_its_point_is_unread(rig):
    cooler = await rig.zone("a")
    await rig.two_servers()
    rig.site["budgets"]["row"]["limit"] = cooler.signal_limit("a", 6800)
    rig.start()
    await rig.until(lambda: sum(rig.caps_w) <= 4800 and cooler.setpoint_c == TAKEN_C)
    await rig.steps(2)
    await rig.stop(rig.gateway, signal.SIGKILL)
    cooler.lose_limit()
    rig.start()
    await rig.steps(6)
    assert sum(rig.caps_w) <= 4800
    assert "limited to 6.8 kW by the BMS" in await command(rig, "status")


async def test_state_that_is_deleted_restored_or_unwritable_leaves_the_gateway_in_charge(rig):
    await rig.two_servers()
    state, backup = rig.folder / "state", rig.folder / "backup"
    rig.start()
    await rig.borrowing()
    rig.spawn(rig.keep_budget())
    shutil.copytree(state, backup, ignore=shutil.ignore_patterns("*.sock", "journal*"))
    await command(rig, "limit", "budgets.row", 9)
    shutil.rmtree(state, ignore_errors=True)
    await rig.log("record_restored", "gateway.json")
    await rig.until((state / "operator.token").exists)
    assert (state / "operator.token").read_text() == (backup / "operator.token").read_text()
    assert "limited to 9 kW" in await command(rig, "status")
    await command(rig, "run", "--active", status=1)
    assert await asyncio.to_thread(rig.gateway.reload)
    await rig.steps(2)
    assert await rig.stop(rig.gateway) == 0

    shutil.rmtree(state)
    backup.rename(state)
    for name in "operator.token", "gateway.json", "learned.json":
        (state / name).write_text("{")
    # Room for the log, which is a file too, but not for a record and its padding.
    rig.start(launcher=["prlimit", "--fsize=30000"])
    await rig.borrowing()
    assert "hand-back.json cannot be written" in await command(rig, "status")
    assert await rig.stop(rig.gateway) == 0
    assert (rig.caps_w, ceilings(rig)) == (AT_SHARES, [])


async def test_a_limit_that_silent_agents_put_out_of_reach_is_not_reported_as_kept(rig):
    first, _ = await rig.two_servers()
    rig.start()
    await rig.borrowing()
    first.link.partitioned = True
    await rig.log("unwritable", "'first'")
    assert "take no command" in await command(rig, "limit", "budgets.row", 7, status=1)

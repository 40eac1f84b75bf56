"""The whole loop in shadow, on GPU readings as an exporter gives them: late, and seldom."""

from dataclasses import replace

import numpy as np

from coldaisle.config.layout import Layout
from coldaisle.drivers.metrics.exporters import EXPORTERS
from coldaisle.drivers.metrics.gpu_table import ExportedGpu, GpuTable
from coldaisle.drivers.sim.hall import Hall
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.models.snapshot import GpuReadings, Quality
from coldaisle.studies.offline import OfflineLoop
from tests.support.closed_loop import NO_RESERVE, changed

STEP_S, LAG_S, COLLECTED_EVERY_S, FREEZES_AT_S = 5, 40, 30, 600


def export(table, layout, old, now_s):
    for server in layout.servers:
        gpus = {}
        for index, slot in enumerate(range(layout.gpu_count)[server.slots]):
            names = ("temp_c", "memory_c", "power_w", "clock_mhz", "utilization")
            values = {name: getattr(old.gpus, name)[slot] for name in names}
            gpus[old.gpus.uuid[slot]] = ExportedGpu(EXPORTERS[0], index, LAG_S, values)
        table.update(server, gpus, now_s)


def test_old_readings_are_trusted_and_frozen_ones_are_not():
    layout = Layout(changed(reference_site(16), NO_RESERVE))
    hall, table = Hall(layout, "day", seed=1, hours=1), GpuTable(layout, layout.servers)
    on_fresh, on_old, history, pairs = OfflineLoop(layout), OfflineLoop(layout), {}, {}
    for now_s in range(0, FREEZES_AT_S + 60, STEP_S):
        history[now_s] = fresh = hall.read()
        if now_s >= LAG_S:
            collected_s = (
                (min(now_s, FREEZES_AT_S) - LAG_S) // COLLECTED_EVERY_S * COLLECTED_EVERY_S
            )
            export(table, layout, history[collected_s], now_s)
            old = replace(fresh, gpus=GpuReadings.blank(layout.gpu_count))
            table.fill(old)
            pairs[now_s] = on_fresh.step(fresh), on_old.step(old)
        hall.advance(STEP_S)

    working = [pair for now_s, pair in pairs.items() if now_s <= FREEZES_AT_S]
    assert all((old.screened.gpus.quality == Quality.GOOD).all() for _, old in working)
    assert [e for _, old in working for e in old.events if e.level != "info"] == []
    for lever in ("setting", "cap_w", "clock_mhz"):
        values = np.array([[getattr(d.proposal, lever) for d in pair] for pair in working])
        fresh_travel, old_travel = np.nansum(abs(np.diff(values, axis=0)), axis=(0, 2))
        assert old_travel <= 1.5 * fresh_travel + 10, lever
    assert (pairs[max(pairs)][1].screened.gpus.quality == Quality.STALE).all()

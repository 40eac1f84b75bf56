import numpy as np
import pytest

from coldaisle.config.wiring import Role


def test_static_throttles_in_the_hot_hall_whatever_its_setpoint(hall_for):
    hall = hall_for("hot-hall", gpus=64, hours=2)
    supply_c = [hall.truth().supply_c[0]]
    for _ in range(2):
        hall.advance(3600)
        supply_c.append(hall.truth().supply_c[0])
    assert supply_c == pytest.approx([35, 48, 35], abs=1.5)
    totals = hall.totals()
    assert totals.throttle_gpu_s > 1000 and totals.over_inlet_s == 0


def test_the_heat_wave_removes_85_percent_of_statics_heat_in_the_middle(hall_for):
    wave, usual = hall_for("heat-wave", hours=2), hall_for("day", hours=2)
    for hall in (wave, usual):
        hall.advance(1800)
    before_j = usual.machinery.room.zones["heat_j"].sum()
    for hall in (wave, usual):
        hall.advance(3595)
    static_w = (usual.machinery.room.zones["heat_j"].sum() - before_j) / 3595
    assert wave.machinery.room.zones["removed_w"].sum() == pytest.approx(0.85 * static_w, rel=1e-3)
    assert wave.truth().outside_c == 45 and wave.truth().supply_c.min() > 22
    wave.advance(1800)
    assert wave.truth().supply_c == pytest.approx(18, abs=0.1)


def test_return_air_units_share_a_setpoint_and_rotate_a_standby(hall_for):
    hall = hall_for("return-air", hours=2)
    setpoints = [a.lever == "setpoint" for a in hall.layout.actuators]
    assert sum(setpoints) == 1
    hall.force(np.where(setpoints, 29.3, np.nan))
    for resting in ([0, 1, 1], [1, 0, 1]):
        hall.advance(3000)
        value = hall.read().sensors.value
        assert value[hall.layout.sensors_with(Role.RUNNING)[0]].tolist() == resting * 2
        assert set(value[hall.layout.sensors_with(Role.RETURN)[0]]) == {29}


def test_drift_clogs_filters_fouls_one_gpu_and_changes_the_model(hall_for):
    hall = hall_for("drift")
    start = hall.read().serving
    hall.advance(1000)
    assert hall.totals().throttle_gpu_s == 0
    assert (start.tpot.sum_s / start.tpot.count).min() > 1.3 * 0.0295
    hall.advance(2600)
    assert (hall.machinery.gpus["throttle_s"] > 0).sum() == 1
    assert hall.machinery.room.zones["airflow_m3_s"][0] == pytest.approx(0.75 * 1.35, rel=1e-3)
    assert hall.machinery.fleet.engines["prefill_scale"] == pytest.approx(1.3 * 1.2)


def test_bad_sensors_lag_honestly_while_read_backs_stay_prompt(hall_for):
    hall = hall_for("bad-sensors")
    for _ in range(20):
        hall.read()
        hall.advance(5)
    hall.force(clock_mhz=1200)
    for second in range(0, 60, 5):
        gpus = hall.read().gpus
        assert set(gpus.ceiling_mhz) == {1200} and np.median(gpus.age_s) == 40
        assert np.median(gpus.clock_mhz) == (1980 if second <= 40 else 1200)
        hall.advance(5)


def test_bad_sensors_drop_out_freeze_and_spike(hall_for):
    hall, snapshots = hall_for("bad-sensors", hours=6), []
    while hall.time_s < hall.duration_s:
        snapshots.append(hall.read())
        hall.advance(10)
    meters = hall.layout.sensors_with(Role.UNIT_POWER)[0]
    inlets = hall.layout.sensors_with(Role.INLET)[0]
    for value, age_s in (
        zip(*((s.gpus.power_w, s.gpus.age_s) for s in snapshots), strict=True),
        zip(*((s.sensors.value[meters], s.sensors.age_s[meters]) for s in snapshots), strict=True),
    ):
        same, age_s = np.diff(value, axis=0) == 0, np.array(age_s)[1:]
        assert (age_s > 40).any() and same[age_s > 40].all()
        assert (same[1:] & same[:-1] & (age_s[1:] == 40)).any()
    assert max(s.gpus.temp_c.max() for s in snapshots) > 300
    assert max(np.abs(s.sensors.value[inlets] - 20).max() for s in snapshots) > 20
    assert 0 < np.mean([s.serving.age_s > 0 for s in snapshots]) < 0.05
    assert hall.totals().max_gpu_temp_c < 80

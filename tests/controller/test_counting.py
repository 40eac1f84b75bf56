"""The saving and the objective must not depend on how an engine counts, or on its cache."""

import pytest

from tests.support.counting import CHANGING, totals_under


@pytest.mark.parametrize(("scenario", "most_late"), [(CHANGING, 0.01), ("agents", 0.005)])
def test_the_same_work_costs_the_same_as_vllm_and_as_sglang(scenario, most_late):
    vllm, sglang = (totals_under(scenario, 3, counts, 32, 0.5) for counts in (False, True))
    assert sglang.total_energy_kwh == pytest.approx(vllm.total_energy_kwh, rel=0.03)
    assert max(vllm.slo_violation_rate, sglang.slo_violation_rate) <= most_late

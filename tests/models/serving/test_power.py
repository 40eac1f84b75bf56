import numpy as np
import pytest

from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.models.serving.latency import Engine, Mix, Pacing
from coldaisle.models.serving.power import ServingPower


@pytest.mark.parametrize("prefill_share", [0.1, 0.4, 0.8])
def test_an_engine_that_only_prefills_draws_for_every_prompt_however_small_its_batch(prefill_share):
    layout = Layout(reference_site(8))
    power, one = ServingPower.prior(layout), np.ones(1)
    pacing = Pacing.at(Engine.prior(layout), Mix(20_000 * one, one), one)
    batch = pacing.steady_batch(prefill_share / pacing.prompt_s)
    drawn = prefill_share * power.prefill(1) + (1 - prefill_share) * power.idle(1)
    assert power.mean(pacing, batch) == pytest.approx(drawn, rel=0.02)

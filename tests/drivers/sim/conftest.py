import pytest

from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.hall import Hall
from coldaisle.drivers.sim.reference import reference_site


@pytest.fixture
def hall_for():
    def build(scenario="day", gpus=32, seed=0, hours=1.0, **files):
        return Hall(Layout(reference_site(gpus, scenario)), scenario, seed, hours, **files)

    return build

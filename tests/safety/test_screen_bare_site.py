from dataclasses import replace

import numpy as np

from coldaisle.models.snapshot import Quality, Snapshot
from coldaisle.safety.screen import Screen
from tests.support.heat import gpu_layout, readings


def test_gpus_are_screened_on_a_site_with_nothing_else():
    layout = gpu_layout(2)
    gpus = replace(readings([60, 600], 300), quality=np.zeros(2, np.uint8))
    screened = Screen(layout).apply(replace(Snapshot.blank(layout, 0.0), gpus=gpus))
    assert screened.gpus.quality.tolist() == [Quality.GOOD, Quality.IMPLAUSIBLE]
    assert not len(screened.sensors.value)

"""Divides a limited number of watts among GPUs, by priority."""

from collections.abc import Sequence

import numpy as np

from coldaisle.config.arrays import Bools, Floats, Ints, group_sum, spread


def share_watts(
    limit_w: Floats, owner: Ints, ranks: Sequence[Bools], steps_w: Sequence[Floats]
) -> Floats:
    """Each GPU's part of its owner's limit.

    `steps_w` rises from what a GPU must have to what it would like. Every GPU gets the first step.
    Each further step is filled for one of `ranks` after another, and in proportion within a rank.
    """
    granted = steps_w[0]
    left_w = np.maximum(limit_w - group_sum(granted, owner, len(limit_w)), 0)
    for step_w in steps_w[1:]:
        for rank in ranks:
            asked = np.maximum(step_w - granted, 0) * rank
            asked_w = group_sum(asked, owner, len(limit_w))
            given_w = np.minimum(asked_w, left_w)
            granted = granted + asked * spread(given_w / np.maximum(asked_w, 1e-9), owner, 1.0)
            left_w = left_w - given_w
    return granted

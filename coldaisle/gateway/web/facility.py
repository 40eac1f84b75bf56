"""The plant room and the feeds, as data for a page."""

from functools import lru_cache
from typing import Any

import numpy as np

from coldaisle.config.actuators import PLANT_KINDS
from coldaisle.config.layout import Layout
from coldaisle.config.redundancy import SingleFailure, single_failures
from coldaisle.gateway.frame import Frame
from coldaisle.gateway.web.moves import HOLDERS, setting_reason
from coldaisle.models.snapshot import Holder
from coldaisle.safety.verdict import Verdict

View = dict[str, Any]
_SHOWN = (
    *("chilled_c", "return_c", "condenser_c", "wet_bulb_c", "pressure_kpa"),
    *("chillers_w", "towers_w", "pumps_w"),
)


@lru_cache(maxsize=1)
def failures_of(layout: Layout) -> list[SingleFailure]:
    return single_failures(layout)


def actuator_view(frame: Frame, i: int) -> View:
    decision, actuator = frame.decision, frame.layout.actuators[i]
    return {
        "key": actuator.key,
        "lever": actuator.lever,
        "unit_symbol": actuator.kind.measure.symbol,
        "value": decision.screened.actuators.value[i],
        "holder": HOLDERS[Holder(decision.screened.actuators.holder[i])],
        "proposed": decision.proposal.setting[i],
        "approved": decision.approved.setting[i],
        "reason": setting_reason(decision, i),
        "interlock": Verdict(decision.approved.setting_verdict[i]).text,
    }


def plant_view(frame: Frame) -> View | None:
    layout, water, rules = frame.layout, frame.controller.adapter.water.water, frame.interlock.plant
    if not (plant := layout.site.plant):
        return None
    figures = {name: each.item() for name, each in vars(water).items() if name != "valve"}
    return {
        **{name: figures[name] for name in _SHOWN},
        "chillers": len(rules.running),
        "chillers_running": rules.running.sum() if len(rules.running) else None,
        "economising": figures["economising"] > 0.5 if plant.economising else None,
        "most_open_valve": np.fmax.reduce(water.valve, initial=np.nan),
        "valve_limit": plant.valve_max_pct / 100,
        "unread": rules.blind,
        "permitted": rules.permitted,
        "actuators": [
            actuator_view(frame, i) for i, a in enumerate(layout.actuators) if a.kind in PLANT_KINDS
        ],
    }


def feeds_view(frame: Frame) -> list[View]:
    layout, state = frame.layout, frame.interlock.feeds
    # Each verdict counts on all the rest being sound.
    sound = not (state.outage.lost.any() or state.outage.modules_lost.any())
    failures = {failure.key: vars(failure) for failure in failures_of(layout) if sound}
    keys = [(f"feeds.{name}", f"feeds.{name}.modules") for name in layout.feeds.names]
    return [
        {
            "name": name,
            "lost": bool(state.outage.lost[f]),
            "modules_lost": int(state.outage.modules_lost[f]),
            "silent": bool(state.silent[f] or state.modules_silent[f]),
            "power_w": frame.feed_w[f],
            "limit_w": frame.feed_limit_w[f],
            "if_lost": [failures[key] for key in keys[f] if key in failures],
        }
        for f, name in enumerate(layout.feeds.names)
    ]

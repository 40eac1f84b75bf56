"""The learning adapter: what the controller believes now, and whether to go on believing it."""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.base.arrays import Bools, Floats
from coldaisle.config.layout import Layout
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.commands import Event
from coldaisle.models.gpu.throttle import ThermalEstimate
from coldaisle.models.parameters import Parameters
from coldaisle.models.room.air import ZoneAir
from coldaisle.models.room.learning import CoolingLearner, CoolingLearnerState
from coldaisle.models.room.water import WaterLearner, WaterState
from coldaisle.models.serving.demand import Served
from coldaisle.models.serving.learning import ServingLearner, ServingLearnerState
from coldaisle.models.snapshot import Snapshot

# Everything is handed back once most GPUs have defied the thermal model for this long, and taken
# up again once they have obeyed it for as long.
_WRONG_AFTER_S = 600.0


@dataclass(frozen=True)
class Trust:
    wrong: bool
    doubted_s: float
    """How long the evidence has run against the present value of `wrong`."""


@dataclass(frozen=True)
class AdapterState:
    serving: ServingLearnerState
    cooling: CoolingLearnerState
    water: WaterState
    trust: Trust


class Adapter:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._prior = layout, Beliefs.prior(layout)
        self._learning = layout.site.control.learning
        self._serving = ServingLearner(layout, self._prior)
        self.cooling = CoolingLearner(layout, self._prior.room)
        self.plant = WaterLearner(layout)
        self._trust = Trust(False, 0.0)
        self.refresh()

    @property
    def state(self) -> AdapterState:
        return AdapterState(self._serving.state, self.cooling.state, self.plant.state, self._trust)

    @state.setter
    def state(self, state: AdapterState) -> None:
        self._serving.state, self._trust = state.serving, state.trust
        self.cooling.state, self.plant.state = state.cooling, state.water
        self.refresh()

    @property
    def parameters(self) -> dict[str, Parameters]:
        """All that is learned here, to save or to seed. Call `refresh` after seeding."""
        return {
            "latency": self._serving.latency,
            "power": self._serving.power,
            "cooling": self.cooling.cooling,
            "growth": self.cooling.growth,
            "plant": self.plant.parameters,
        }

    @property
    def latency_wrong(self) -> Bools:
        """For each instance: its latency follows no parameters of the model."""
        return self._serving.wrong

    @property
    def trial_clock(self) -> Floats:
        """For each instance: a faster clock to try for now, or 0."""
        return self._serving.trial_clock * self._learning

    @property
    def wrong(self) -> bool:
        return self._trust.wrong

    def refresh(self) -> None:
        room, plant = self.cooling.room(), self.plant.curves()
        self.beliefs = replace(self._serving.apply(self._prior), room=room, plant=plant)

    def watch(self, snapshot: Snapshot, served: Served) -> None:
        if self._learning:
            self._serving.watch(snapshot, served)

    def review(
        self,
        span_s: float,
        snapshot: Snapshot,
        thermal: ThermalEstimate,
        served: Served | None,
        air: ZoneAir | None,
    ) -> tuple[Event, ...]:
        events = self._judge(span_s, thermal)
        if self._learning and served:
            was_wrong = self._serving.wrong
            self._serving.review(span_s, served, ~(snapshot.steering.variant > 0))
            changed = np.flatnonzero(was_wrong ^ self._serving.wrong).tolist()
            events += tuple(map(self._latency_event, changed))
        if self._learning and air:
            self.cooling.review(span_s, snapshot, air)
        if air:
            self.plant.review(span_s, snapshot, self.beliefs.room, air, self._learning)
        self.refresh()
        return events

    def _latency_event(self, instance: int) -> Event:
        name = self._layout.instances[instance].name
        if self._serving.wrong[instance]:
            message = "its latency does not follow the model, so its clock ceiling is lifted"
            return Event("warning", "latency_model_wrong", name, message)
        return Event(
            "info", "latency_model_wrong_ended", name, "its latency follows the model again"
        )

    def _judge(self, span_s: float, thermal: ThermalEstimate) -> tuple[Event, ...]:
        poor = np.count_nonzero(thermal.model_poor)
        wrong = poor > 0 and 2 * poor > np.count_nonzero(np.isfinite(thermal.base_headroom_k))
        doubted_s = 0.0 if wrong == self._trust.wrong else self._trust.doubted_s + span_s
        if doubted_s < _WRONG_AFTER_S:
            self._trust = Trust(self._trust.wrong, doubted_s)
            return ()
        self._trust = Trust(bool(wrong), 0.0)
        if wrong:
            message = "most GPUs' temperatures do not follow the model, so all is handed back"
            return (Event("error", "model_wrong", "controller", message),)
        return (Event("info", "model_wrong_ended", "controller", "the model fits again"),)

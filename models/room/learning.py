"""Learns how each zone's total power answers its setpoint: the cooling's part, and the servers'.

Cooling    P = Q / COP + P_fan v³ (see `Room`), fitted to the cooling meters.
Servers    Δ ln P = trend Δt + Δ ln growth(inlet), fitted to the budget meters. Load swamps the
           effect of the air, so only the change across a setpoint move counts as evidence.
"""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.base.arrays import Bools, Floats, fill, group_sum, missing, smooth
from coldaisle.config.actuators import MOVERS
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.hall_power import ZoneMeters
from coldaisle.models.parameters import Parameter, Parameters, ParameterState
from coldaisle.models.room.air import ZoneAir
from coldaisle.models.room.physics import RATED_OUTSIDE_C, RATED_SUPPLY_C, Room, fan_warmth_k
from coldaisle.models.snapshot import Snapshot

_WINDOW_S = 300.0
# The air has settled once it should be this near its setpoint, and the room once it stores or
# gives up less than this share of the heat.
_SETTLED_K, _SETTLED_SHARE = 0.25, 0.05
_LONGEST_GAP_S = 5400.0
_MOVED_K = 0.2
_STANDS_OUT_SD = 2.0
# Shares of the power: the least error of the cooling model, and the least wander of the load.
_COOLING_ERROR, _LOAD_WANDER = 0.02, 0.002
_FIRST_ERROR = 0.1
_SCATTER_KEEP, _SURPRISE = 0.92, 4.0
# The inlet margin starts to grow at the first error, and is widest at the second.
_POOR_SCATTER, _WIDEST_MARGIN_K = (0.1, 0.3), 1.0
# Of the prior growth. A GPU's leakage is inside its own reading, so no meter tells it from load.
_LEAKAGE_SHARE = 0.25

# Rows of a window's sums.
_COUNT, _SETPOINT, _INLET, _IT, _UNEXPLAINED = range(5)
_COOLING, _HEAT, _REMOVED, _SUPPLY, _OUTSIDE, _FAN_CUBED = range(5, 11)
_POWERS = [_IT, _COOLING, _HEAT, _REMOVED]


@dataclass(frozen=True)
class Evidence:
    window: Floats
    opened_s: float
    return_c: Floats
    """As the room model has it, which tells how much heat the room is storing."""
    steady: Floats
    """The means of the last window in which the air had settled."""
    steady_s: Floats
    ready: Bools
    """The last window trained the cooling model."""
    cooling_scatter: Floats
    """The recent error, as a share of the power. So is `load_scatter`, over one window."""
    load_scatter: Floats


@dataclass(frozen=True)
class CoolingLearnerState:
    cooling: ParameterState
    growth: ParameterState
    evidence: Evidence


@dataclass(frozen=True)
class SetpointProspect:
    """What another setpoint would cost each zone. NaN where a trial could not be judged now."""

    total_w: Floats
    extra_w: Floats
    doubt_w: Floats
    """One deviation of `extra_w`: only the part that a trial could remove."""


class CoolingLearner:
    """An untrusted reading is NaN, which spoils its zone's window: it trains nothing."""

    def __init__(self, layout: Layout, prior: Room) -> None:
        self._prior, self._meters = prior, ZoneMeters(layout)
        # A plant room has curves of its own, so its zones learn only their fans here.
        self._on_water = layout.zone_on_water
        count = len(layout.zones)
        zero = np.zeros(count)
        self.cooling = Parameters(
            layout.zones,
            [
                Parameter("log_cop", np.log(prior.cop), 0.5, 0.1, np.log(20)),
                Parameter("cop_gain_per_k", prior.cop_gain_per_k, 0.03, 0.004, 0.12),
                Parameter("cop_loss_per_outside_k", prior.cop_loss_per_outside_k, 0.02, 0.005, 0.1),
                Parameter("log_fan_w", np.log(prior.fan_w + 1), 0.5, 0.05, np.log(20)),
            ],
        )
        # Less is known of equipment that the site file does not list.
        slope_sd = 0.01 if self._meters.has_servers.all() else 0.025
        self.growth = Parameters(
            layout.zones,
            [
                Parameter("server_slope_per_k", prior.server_slope_per_k, slope_sd, 0.001, 0.15),
                Parameter("server_power_per_k", prior.server_power_per_k, 0.002, 0.0002, 0.02),
                Parameter("load_trend_per_h", zero, 0.1, 0.2, 1.0),
            ],
        )
        self._gpu_zone = self._meters.server_zone[layout.gpu_server]
        # The heat in the air can stand in for a budget's meter, but only where we set the airflow.
        fanned = np.isin(range(count), layout.reach(MOVERS.values())[1])
        self._by_air = fanned & ~self._meters.has_it & ~self._meters.has_servers
        self._outside = layout.sensors_with(Role.OUTSIDE)[0]
        rows, never = np.zeros((11, count)), zero - np.inf
        self._evidence = Evidence(
            rows, -np.inf, missing(count), rows + np.nan, never, zero > 0, zero, zero + 0.01
        )

    @property
    def state(self) -> CoolingLearnerState:
        return CoolingLearnerState(self.cooling.state, self.growth.state, self._evidence)

    @state.setter
    def state(self, state: CoolingLearnerState) -> None:
        self.cooling.state, self.growth.state = state.cooling, state.growth
        self._evidence = state.evidence

    @property
    def inlet_margin_k(self) -> Floats:
        """Kept free under the inlet aim, in a room that the model describes poorly."""
        return np.interp(self._evidence.cooling_scatter, _POOR_SCATTER, (0, _WIDEST_MARGIN_K))

    def room(self) -> Room:
        log_cop, gain, loss, log_fan_w = self.cooling.state.mean.T
        slope, per_k, _ = self.growth.state.mean.T
        # A change of load during a move mimics a slope, and few servers have one: it is believed
        # only as far as it stands out of its own doubt. None draws less for being warmer.
        shift = slope - self._prior.server_slope_per_k
        doubt = _STANDS_OUT_SD**2 * self.growth.state.covariance[:, 0, 0]
        slope = slope - shift * doubt / np.maximum(shift**2, doubt + 1e-12)
        return replace(
            self._prior,
            cop=np.exp(log_cop),
            cop_gain_per_k=gain,
            cop_loss_per_outside_k=loss,
            fan_w=np.exp(log_fan_w),
            server_slope_per_k=np.maximum(slope, 0),
            server_power_per_k=np.maximum(per_k, 0),
        )

    def review(self, span_s: float, snapshot: Snapshot, air: ZoneAir) -> None:
        was, time_s = self._evidence, snapshot.time_s
        heat_w, supply_c = air.measured_heat_w, air.supply_c
        flow = air.fan * air.running_share
        k_per_w = self._prior.coil_drop_k(1.0, flow)
        keep = np.exp(-span_s * flow / self._prior.return_tau_s)
        return_c = smooth(was.return_c, supply_c + air.heat_w * k_per_w, keep)

        sensors = snapshot.sensors.value
        it_w = np.where(self._by_air, heat_w, self._meters.it_w(sensors))
        gpus_w = group_sum(snapshot.gpus.power_w, self._gpu_zone, len(heat_w))
        moving = np.abs(air.setpoint_c - air.expected_c) > _SETTLED_K
        sample = (
            np.where(moving | air.saturated | air.supply_lost, np.nan, 1.0),
            air.setpoint_c,
            supply_c + air.rise_k / 2,
            it_w,
            it_w - gpus_w,
            np.where(
                self._on_water,
                self._meters.units_w(sensors),
                self._meters.cooling_w(sensors, heat_w),
            ),
            heat_w,
            (return_c - supply_c) / k_per_w,
            supply_c,
            air.outside_c + 0 * sensors[self._outside].sum(),
            air.fan**3 * air.running_share,
        )
        self._evidence = replace(was, window=was.window + np.array(sample), return_c=return_c)
        # The first window is one reading long: the hall as found, before anything is moved.
        if time_s - was.opened_s >= _WINDOW_S:
            self._learn(time_s, min(time_s - was.opened_s, _LONGEST_GAP_S))

    def prospect(self, shift_k: Floats, trial_k: float) -> SetpointProspect:
        """Of a lasting shift from the last steady state, and a trial of `trial_k` toward it."""
        evidence, room = self._evidence, self.room()
        mean = np.where(evidence.ready, evidence.steady, np.nan)
        heat_w, inlet_c, zero = mean[_HEAT], mean[_INLET], np.zeros_like(shift_k)
        cooling_w = room.compressor_w(heat_w, mean[_SUPPLY], mean[_OUTSIDE])
        shifted_w = heat_w * room.server_growth(inlet_c + shift_k) / room.server_growth(inlet_c)
        shifted_w += room.compressor_w(shifted_w, mean[_SUPPLY] + shift_k, mean[_OUTSIDE])

        def removable(sd_per_k: Floats, noise: Floats) -> Floats:
            seen = sd_per_k * trial_k
            return np.abs(shift_k) * sd_per_k * seen / np.hypot(seen, noise)

        gain_sd = np.sqrt(self.cooling.state.covariance[:, 1, 1])
        warmth = fan_warmth_k(inlet_c + 0.5) - fan_warmth_k(inlet_c - 0.5)
        slope_sd = self.growth.sd_along(np.array((zero + 1, warmth, zero)).T)
        doubt_w = np.hypot(
            cooling_w * removable(gain_sd, _COOLING_ERROR + evidence.cooling_scatter),
            fill(mean[_IT] * removable(slope_sd, _LOAD_WANDER + evidence.load_scatter), 0.0),
        )
        return SetpointProspect(heat_w + cooling_w, shifted_w - heat_w - cooling_w, doubt_w)

    def _learn(self, time_s: float, span_s: float) -> None:
        was = self._evidence
        mean = was.window / was.window[_COUNT]
        mean[_POWERS] = np.where(mean[_POWERS] > 0, mean[_POWERS], np.nan)
        stored_w, heat_w = mean[_HEAT] - mean[_REMOVED], mean[_HEAT]
        if self._meters.is_central:  # One meter sees every zone's transient.
            stored_w, heat_w = stored_w * 0 + stored_w.sum(), heat_w.sum()
        stored = np.abs(stored_w) / heat_w
        calm = stored < _SETTLED_SHARE
        mean[_COOLING] = np.where(calm, mean[_COOLING], np.nan)
        mean[_IT] = np.where(calm | ~self._by_air, mean[_IT], np.nan)

        ready = np.isfinite(mean[_COOLING] + mean[_OUTSIDE])
        steady = ready | np.isfinite(mean[_IT] + mean[_UNEXPLAINED])
        self._evidence = Evidence(
            np.zeros_like(mean),
            time_s,
            was.return_c,
            np.where(steady, mean, was.steady),
            np.where(steady, time_s, was.steady_s),
            ready,
            self._learn_cooling(span_s, mean, stored),
            self._learn_growth(span_s, mean, time_s - was.steady_s),
        )

    def _learn_cooling(self, span_s: float, mean: Floats, stored: Floats) -> Floats:
        room, scatter = self.room(), self._evidence.cooling_scatter
        compressor_w = room.compressor_w(mean[_REMOVED], mean[_SUPPLY], mean[_OUTSIDE])
        compressor_w = np.where(self._on_water, 0, compressor_w)
        predicted_w = compressor_w + self._meters.has_units * room.fan_w * mean[_FAN_CUBED]
        predicted_w = np.where(predicted_w > 0, predicted_w, np.nan)
        share = compressor_w / predicted_w
        warmer_k, outside_k = mean[_SUPPLY] - RATED_SUPPLY_C, mean[_OUTSIDE] - RATED_OUTSIDE_C
        gradient = np.array((-share, -share * warmer_k, share * outside_k, 1 - share)).T
        error = np.log(mean[_COOLING] / predicted_w)
        # At the first reading, nothing tells how much heat the room is storing.
        unknown = _FIRST_ERROR * (self._evidence.opened_s == -np.inf)
        noise = _COOLING_ERROR + scatter + stored + unknown
        self.cooling.observe(span_s, error, gradient, noise)
        return _scatter(scatter, error, _COOLING_ERROR)

    def _learn_growth(self, span_s: float, mean: Floats, gap_s: Floats) -> Floats:
        before, scatter = self._evidence.steady, self._evidence.load_scatter
        gap_s = np.where(gap_s <= _LONGEST_GAP_S, gap_s, np.nan)
        listed = self._meters.has_servers
        # The setpoint, not the air: load moves the air too, and would pass for its effect.
        moved_k = mean[_SETPOINT] - before[_SETPOINT]
        warmth_k = fan_warmth_k(mean[_INLET]) - fan_warmth_k(mean[_INLET] - moved_k)
        gradient = np.array((moved_k, warmth_k, ~listed * gap_s / 3600)).T
        predicted = (gradient * self.growth.state.mean).sum(axis=1)
        predicted -= listed * _LEAKAGE_SHARE * self._prior.server_power_per_k * warmth_k
        change = 2 * (mean[_UNEXPLAINED] - before[_UNEXPLAINED]) / (mean[_IT] + before[_IT])
        noise = (_LOAD_WANDER + scatter) * np.sqrt(gap_s / _WINDOW_S)
        self.growth.observe(span_s, change - predicted, gradient, noise)
        still = np.abs(moved_k) < _MOVED_K
        return _scatter(scatter, np.where(still, change - predicted, np.nan), _LOAD_WANDER)


def _scatter(was: Floats, error: Floats, least: float) -> Floats:
    """A running root mean square, which one surprise cannot take far."""
    square = np.minimum(error**2, (_SURPRISE * (was + least)) ** 2)
    return np.sqrt(smooth(was**2, square, _SCATTER_KEEP))

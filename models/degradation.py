"""Names a GPU or a server whose cooling has become worse than it used to be.

The Kalman filter follows such a change, as control needs it to. So each GPU also keeps a line that
forgets nothing: its temperature against its power. What lies above that line is compared with its
peers, which cancels the room's air and the chassis fans. A GPU with no peers is never named.
"""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.config.arrays import Bools, Floats, Ints, Texts
from coldaisle.config.compiled import kernel
from coldaisle.config.layout import Layout
from coldaisle.models import thermal
from coldaisle.models.commands import Event
from coldaisle.models.line_fit import Lines, corrected

_GPU_EXCESS_K = 5.0
_SERVER_EXCESS_K = 7.0
"""Above the 6 K that a server's own fans can make."""
_SETTLING_S = 120.0
_GAP_S = 90.0
_LINE_NOISE_K2_S = 1200.0
"""Errors of 2 K that last five minutes."""
_NAMING_SCORE = 6.0
"""A reading adds at most half of this, so one spike names nothing."""
_RECOVERY_S = 300.0
_JUDGE_EVERY_S = 10.0
_SUDDEN_K = 3.0
"""A reading this far over the filter's forecast is judged at once."""


@dataclass(frozen=True)
class Wear:
    line: Lines
    warm_w: Floats
    """The power as the slow path feels it."""
    watched_s: Floats
    """Since the first reading, or the last gap."""
    unjudged_s: Floats
    """How long it has been read since the GPUs were last compared."""
    score: Floats
    named_at_w: Floats
    """The load at which it was named; 0 while it is healthy."""
    with_server: Bools
    recovered_s: Floats


class DegradationWatch:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        fast = layout.per_gpu(thermal.prior_fast_k_per_w)
        self._k_per_w = fast + layout.per_gpu(thermal.prior_slow_k_per_w)
        self._fast_share = fast / self._k_per_w
        self._tau_s = 1.2 * layout.per_gpu(lambda gpu: gpu.model.tau_s)
        self._server = layout.gpu_server
        self._first_slots = np.array([server.slots.start for server in layout.servers], np.int64)
        # Servers outside every zone may stand in different rooms.
        alone = len(layout.zones) + self._server
        self._room = np.where(layout.gpu_zone >= 0, layout.gpu_zone, alone)
        zero = np.zeros(layout.gpu_count)
        self.prior = Lines(zero, self._k_per_w, zero + 8.0**2, zero, (0.3 * self._k_per_w) ** 2)

    def start(self, power_w: Floats, line: Lines) -> Wear:
        zero = np.zeros(len(power_w))
        return Wear(line, power_w, zero, zero, zero, zero, zero > 0, zero)

    def follow(self, old: Wear, dt: Floats, power_w: Floats, known: Bools) -> Wear:
        """For every step. `known` marks a new reading of both temperature and power."""
        spans = old.warm_w, old.watched_s, old.unjudged_s
        warm_w, watched_s, unjudged_s = _follow(*spans, dt, power_w, known, self._tau_s)
        verdicts = old.score, old.named_at_w, old.with_server, old.recovered_s
        return Wear(old.line, warm_w, watched_s, unjudged_s, *verdicts)

    def due(self, wear: Wear, error_k: Floats) -> bool:
        """Wear is slow, so `judge` is needed at every step only while something looks wrong."""
        return _due(wear.unjudged_s, wear.score, wear.named_at_w, error_k)

    def judge(
        self, old: Wear, temp_c: Floats, power_w: Floats, known: Bools, uuid: Texts
    ) -> tuple[Wear, tuple[Event, ...]]:
        warm_w, watched_s, dt = old.warm_w, old.watched_s, old.unjudged_s
        judged = known & (watched_s > _SETTLING_S)
        unsettled_w = power_w - warm_w
        load_w = warm_w + self._fast_share * unsettled_w
        named = old.named_at_w > 0

        over_k = np.where(judged, temp_c - old.line.at(load_w), 0.0)
        peer = judged & ~named
        total_k, peers = _totals(over_k * peer, peer, self._room)
        judged &= peers > 0
        over_k = (over_k - total_k / np.maximum(peers, 1)) * judged
        # The line is least sure at a load it has not seen, and while the sink is on the move.
        slack_k = 3 * np.sqrt(old.line.variance_at(load_w))
        slack_k += 0.2 * self._k_per_w * np.abs(unsettled_w)

        hot, together = 0 * over_k, old.with_server
        if (over_k.max(initial=0) - over_k.min(initial=0)) > _GPU_EXCESS_K / 2:
            hot, together = self._suspicion(over_k, slack_k, peer, peers, judged)
        score = np.maximum(old.score + judged * np.minimum(3 * hot - 3, _NAMING_SCORE / 2), 0)
        score = np.minimum(score, _NAMING_SCORE)

        precision = (judged & ~named & (hot < 0.5)) * dt / _LINE_NOISE_K2_S
        line = Lines(*corrected(old.line.terms, load_w, over_k, precision))
        wear = replace(old, line=line, unjudged_s=np.zeros(len(dt)), score=score)
        newly = (score >= _NAMING_SCORE) & ~named
        if not (newly.any() or named.any()):
            return wear, ()

        # A poor path looks fine at idle, so only a like load shows that it has been mended.
        fine_s = (judged & (load_w > 0.7 * old.named_at_w)) * dt
        recovered_s = np.where(named & (hot < 0.4), old.recovered_s + fine_s, 0)
        mended = recovered_s > _RECOVERY_S
        named_at_w = np.where(newly, np.maximum(load_w, 1), old.named_at_w * ~mended)
        together = np.where(newly, together, old.with_server)
        wear = replace(wear, named_at_w=named_at_w, with_server=together, recovered_s=recovered_s)
        return wear, self._events(old, wear, over_k, uuid)

    def _suspicion(
        self, over_k: Floats, slack_k: Floats, peer: Bools, room_peers: Floats, judged: Bools
    ) -> tuple[Floats, Bools]:
        """Each GPU's excess as a multiple of its threshold, and whether its server shares it."""
        total_k, peers = _totals(over_k * peer, peer, self._server)
        others = peers - peer
        beside_k = over_k - (total_k - over_k * peer) / np.maximum(others, 1)
        own = np.where(others > 0, beside_k / (_GPU_EXCESS_K + slack_k), 0)
        # The room's excesses sum to zero, so the other servers' mean follows from this one's sum.
        apart_k = over_k + total_k / np.maximum(room_peers - peers, 1)
        in_room = np.where(judged, apart_k / (_SERVER_EXCESS_K + slack_k), np.nan)
        whole = np.fmin.reduceat(in_room, self._first_slots)[self._server]
        return np.fmax(own, whole), whole >= 1

    def _events(self, old: Wear, new: Wear, over_k: Floats, uuid: Texts) -> tuple[Event, ...]:
        was, now = old.named_at_w > 0, new.named_at_w > 0
        events: dict[str, Event] = {}
        for slot in np.flatnonzero(was != now):
            server = self._layout.servers[self._server[slot]]
            if new.with_server[slot]:
                before = (was & old.with_server)[server.slots].any()
                if before == (now & new.with_server)[server.slots].any():
                    continue
                subject, name = server.name, f"Server {server.name}"
                advice = "its fans, its filters and the air that reaches it"
            else:
                name = f"GPU {slot - server.slots.start} of {server.name}"
                subject, advice = str(uuid[slot]) or name, "its heat sink and its airflow"
            if now[slot]:
                text = f"{name} runs {over_k[slot]:.0f} K hotter than it used to at this power"
                event = Event("warning", "cooling_degrading", subject, f"{text}: check {advice}")
            else:
                event = Event("info", "cooling_recovered", subject, f"{name} cools as it used to")
            events[subject] = event
        return tuple(events.values())


@kernel
def _follow(
    warm_w: Floats,
    watched_s: Floats,
    unjudged_s: Floats,
    dts: Floats,
    power_w: Floats,
    known: Bools,
    tau_s: Floats,
) -> Floats:
    after = np.empty((3, len(dts)))
    for n, dt in enumerate(dts):
        known_s = dt if known[n] else 0.0
        after[0, n] = thermal.lagged(warm_w[n], power_w[n], dt, tau_s[n])
        after[1, n] = watched_s[n] + known_s if dt <= _GAP_S else 0.0
        after[2, n] = unjudged_s[n] + known_s
    return after


@kernel
def _due(unjudged_s: Floats, score: Floats, named_at_w: Floats, error_k: Floats) -> bool:
    for n in range(len(score)):
        suspect = score[n] > 0.0 and named_at_w[n] == 0.0
        if suspect or unjudged_s[n] >= _JUDGE_EVERY_S or error_k[n] > _SUDDEN_K:
            return True
    return False


def _totals(values: Floats, counted: Bools, group: Ints) -> tuple[Floats, Floats]:
    """Each member's copy of its group's sum and head count."""
    total, count = (np.bincount(group, v).astype(np.float64)[group] for v in (values, counted))
    return total, count

"""The node agent's own thermal guard: it cuts a GPU's cap with no word from the gateway."""

from dataclasses import dataclass, replace

DEFAULT_MARGIN_K = 1.0
_STEP_S = 2.0
"""A die answers a new cap in about this long."""
_CUT = 0.10
_RECOVERY = 0.02
_CLEAR_K = 3.0
"""Above the guard's margin by this much, a cut is given back."""
_FAST_FALL_K = 2.0
"""Readings are whole degrees, so a fall of one says nothing about speed."""
_FAR_K = 10.0
"""With more margin than this a slowdown flag is ignored: a stuck one would pin the cap down."""
_PLAUSIBLE_K = -40.0, 130.0


@dataclass(frozen=True)
class Heat:
    """One GPU's readings. None is unknown."""

    margins_k: tuple[float | None, ...]
    """Headroom to each throttle point: core, memory."""
    throttling: bool
    power_w: float | None
    cap_w: float
    min_w: float
    max_w: float


@dataclass(frozen=True)
class Guard:
    cap_w: float | None = None
    """The cut in force."""
    margin_k: float | None = None
    """At the last reading."""
    moved_s: float = float("-inf")


def watch(guard: Guard, heat: Heat, limit_k: float, now_s: float) -> Guard:
    """The guard after one more reading. Without a credible one it neither cuts nor gives back."""
    low_k, high_k = _PLAUSIBLE_K
    credible = [k for k in heat.margins_k if k is not None and low_k <= k <= high_k]
    margin_k = min(credible, default=None)
    seen = replace(guard, margin_k=margin_k)
    if now_s - guard.moved_s < _STEP_S:
        return seen
    slowed = heat.throttling and (margin_k is None or margin_k <= _FAR_K)
    if slowed or _closing(guard.margin_k, margin_k, limit_k):
        # From the draw, since a cap far above it would take many cuts to bite.
        draw_w = min(heat.cap_w, heat.power_w or heat.cap_w)
        return Guard(max(heat.min_w, draw_w * (1 - _CUT)), margin_k, now_s)
    if guard.cap_w is None or margin_k is None or margin_k < limit_k + _CLEAR_K:
        return seen
    cap_w = guard.cap_w + _RECOVERY * heat.max_w
    return Guard(cap_w if cap_w < heat.max_w else None, margin_k, now_s)


def _closing(before_k: float | None, margin_k: float | None, limit_k: float) -> bool:
    if margin_k is None:
        return False
    fall_k = 0.0 if before_k is None else before_k - margin_k
    ahead_k = min(fall_k, _CLEAR_K) if fall_k >= _FAST_FALL_K else 0.0
    return margin_k - ahead_k <= limit_k

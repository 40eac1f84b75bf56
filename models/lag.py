"""How far each engine's streams have just fallen behind their usual pace.

A request is judged on its mean time per token. So one that a burst of prompts has held up can
still be saved by hurrying, and one that has had a clear run can afford to wait. Between two
readings, the streams' mean time per token is the requests running × the time ÷ the tokens made.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats, missing
from coldaisle.models.snapshot import ServingReadings

# The requests at risk are the short ones, which live a few seconds.
_RECENT_S, _USUAL_S = 3.0, 60.0
# A gauge read twice says little of a handful of tokens: this many count as on time beside them.
_PRIOR_TOKENS = 100.0


@dataclass(frozen=True)
class LagState:
    read_s: Floats
    running: Floats
    tokens: Floats
    usual_tokens: Floats
    usual_stream_s: Floats
    lag_s: Floats


class Lag:
    def __init__(self, count: int) -> None:
        unread, none = missing(count), np.zeros(count)
        self.state = LagState(unread, unread, unread, none, none, none)

    def update(self, time_s: float, serving: ServingReadings) -> Floats:
        """Seconds a token over the usual; negative if ahead. 0 without a new reading."""
        state = self.state
        read_s = np.where(np.isinf(serving.age_s), np.nan, time_s - serving.age_s)
        span_s, tokens = read_s - state.read_s, serving.output_tokens - state.tokens
        stream_s = (serving.running + state.running) / 2 * span_s
        # NaN fails each test, and a counter that fell belongs to a restarted engine.
        fresh = (span_s > 1e-3) & (tokens >= 0) & (stream_s >= 0)
        span_s, tokens, stream_s = np.where(fresh, (span_s, tokens, stream_s), 0.0)
        keep = np.exp(span_s / -_USUAL_S)
        usual_tokens = state.usual_tokens * keep + tokens
        usual_stream_s = state.usual_stream_s * keep + stream_s
        usual_s = usual_stream_s / np.maximum(usual_tokens, 1)
        latest_s = (stream_s - usual_s * tokens) / (tokens + _PRIOR_TOKENS)
        lag_s: Floats = latest_s + (state.lag_s - latest_s) * np.exp(span_s / -_RECENT_S)
        lag_s = lag_s * fresh
        self.state = LagState(
            read_s, serving.running, serving.output_tokens, usual_tokens, usual_stream_s, lag_s
        )
        return lag_s

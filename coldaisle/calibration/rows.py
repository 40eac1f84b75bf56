"""A table that grows a row at a time, in bounded memory."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from coldaisle.config.arrays import Floats

MAX_VALUES = 4_000_000
MAX_ROWS = 50_000


class Rows:
    """Each row holds several quantities for each of `width` things. The newest rows are kept."""

    def __init__(self, quantities: int, width: int) -> None:
        self._shape = quantities, width
        most = min(MAX_VALUES // max(quantities * width, 1), MAX_ROWS)
        self._rows: deque[Floats] = deque(maxlen=most)
        self.overflowed = False

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, values: Sequence[Floats]) -> None:
        self.overflowed |= len(self._rows) == self._rows.maxlen
        self._rows.append(np.array(values))

    def table(self) -> Floats:
        """Quantities × rows × things."""
        return np.array(self._rows).reshape(len(self._rows), *self._shape).swapaxes(0, 1)

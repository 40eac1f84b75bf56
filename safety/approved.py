"""The only thing that a writer accepts."""

from dataclasses import dataclass, field

from coldaisle.config.arrays import Bools, Codes, Floats
from coldaisle.models.commands import Event


class Seal:
    """Marks an approval as made in `safety/`. import-linter keeps the controller from it."""


_SEAL = Seal()


@dataclass(frozen=True)
class Approved:
    seal: Seal = field(repr=False, compare=False)
    time_s: float
    sequence: int
    """Rises by one at every step."""

    setting: Floats
    """For each actuator, the value to write. NaN writes nothing."""
    release: Bools
    """For each actuator: hand it back, if we hold it."""
    heartbeat: Bools
    """For each cooling unit: keep its watchdog fed."""

    cap_w: Floats
    """For each GPU, the leased cap. NaN leaves the cap as it was found."""
    clock_mhz: Floats
    """For each GPU, the leased clock ceiling. NaN for none."""
    share_w: Floats
    """For each GPU, the most that it may draw once its lease has expired."""
    gpu_release: Bools
    """For each GPU: hand it back now."""
    lease_s: float

    setting_verdict: Codes
    gpu_verdict: Codes
    """What the interlock did to each proposed value; see `Verdict`."""
    events: tuple[Event, ...]

    def __post_init__(self) -> None:
        if self.seal is not _SEAL:
            raise TypeError("only the interlock can approve a write")

"""What `check --probe` learns from reading one thing once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProbeResult:
    key: str
    """Its place in the site file, such as "units.crah1.setpoint"."""
    raw: str
    """What the device sent, as text. Empty if it sent nothing."""
    value: float | None
    """In °C, W or %, or 0 or 1 for a flag. None if there is no number."""
    ok: bool
    note: str = ""
    """The fault and its likely cause, or something worth knowing about a good reading."""

"""A job's preview in words."""

from collections.abc import Iterator
from datetime import timedelta

from coldaisle.models.commands import Job
from coldaisle.preview.job import Preview, ZoneAdvice
from coldaisle.terminal import first_few

_MOST_NAMES = 3


def lines(job: Job, found: Preview, precool_at: str | None, late: bool) -> Iterator[str]:
    """`precool_at` is that moment in words, or None with no start. It is past if `late`."""
    yield f"The job {'fits' if found.fits else 'does not fit'}, by the site's models."
    yield from (f"  {problem}" for problem in found.problems)
    margins = found.margins
    rows = {
        "Clock": f"{found.clock_mhz:,.0f} MHz, for {timedelta(seconds=round(found.duration_s))}"
    }
    alike: dict[str, list[str]] = {}
    for name, zone in found.zones.items():
        alike.setdefault(_settings(zone), []).append(name)
    for settings, names in alike.items():
        rows[first_few(names, _MOST_NAMES) + " "] = settings
    lead = f"{found.precool_lead_s / 60:.0f} min before it starts"
    if precool_at:
        lead += f", at {precool_at}" + ", which is already past" * late
    rows["Cool ahead"] = lead if found.precool_lead_s else "not needed"
    rows["Thermal margin"] = f"{margins.thermal_k:.1f} K at the hottest GPU"
    if margins.inlet_k is not None:
        rows["Thermal margin"] += f", {margins.inlet_k:.1f} K at the hottest inlet"
    for label, kw in ("Cooling margin", margins.cooling_kw), ("Power margin", margins.power_kw):
        if kw is not None:
            rows[label] = f"{kw:,.1f} kW at the tightest"
    rows["Latency margin"] = f"{margins.latency:.1%} more slowdown is allowed"
    if job.pool:
        left = f"{margins.latency:.0%} of the objective" if margins.latency >= 0 else "none"
        most = f"this clock keeps the objective up to {found.most_requests_per_s:,.1f} requests/s"
        rows["Latency margin"] = f"{left}; {most}"
    defaults = f"{found.energy_at_defaults_kwh:,.1f} at top clock and the safe settings"
    rows["Energy added"] = f"{found.energy_kwh:,.1f} kWh, against {defaults}"
    if found.energy_usd is not None:
        rows["Its cost"] = f"${found.energy_usd:,.2f}"
    if found.carbon_kg is not None:
        rows["Its carbon"] = f"{found.carbon_kg:,.1f} kg"
    width = max(map(len, rows))
    yield from (f"{label:{width}}  {text}" for label, text in rows.items())


def _settings(zone: ZoneAdvice) -> str:
    parts = []
    if zone.setpoint_c is not None:
        parts.append(f"setpoint {zone.setpoint_c:g} °C (before it, {zone.setpoint_before_c:g})")
    if zone.flow_pct is not None:
        parts.append(f"flow {zone.flow_pct:g}% (before it, {zone.flow_before_pct:g})")
    return f"{', '.join(parts)}: {zone.reason}" if parts else "nothing to set"

"""The report of a simulation: the controllers side by side, over time."""

from collections.abc import Iterator, Sequence

import numpy as np

from coldaisle.drivers.sim.hall import Hall
from coldaisle.report.page import Chart, Figure, Line, Page, Points, Table
from coldaisle.report.trace import Trace
from coldaisle.simulation.run import Outcome

# By section: a title, a unit, and the figure as the hall's truth gives it.
_CHARTS = {
    "Power": (
        ("Total power", "kW", lambda t: (t.server_power_w.sum() + t.cooling_power_w) / 1e3),
        ("GPU power", "kW", lambda t: t.gpu_power_w.sum() / 1e3),
        ("Cooling power", "kW", lambda t: t.cooling_power_w / 1e3),
        ("The most loaded budget", "kW", lambda t: _most(t.budget_power_w) / 1e3),
    ),
    "Heat": (
        ("Hottest core", "°C", lambda t: _most(t.core_c)),
        ("GPUs throttling", "", lambda t: t.throttling.sum()),
        ("Hottest inlet", "°C", lambda t: _most(t.inlet_c)),
        ("Warmest supply air", "°C", lambda t: _most(t.supply_c)),
    ),
    "Work": (
        ("Mean GPU clock", "MHz", lambda t: t.clock_mhz.mean() if len(t.clock_mhz) else np.nan),
        ("Requests offered", "a second", lambda t: t.request_rate),
    ),
}
_FIGURES = [figure for charts in _CHARTS.values() for _, _, figure in charts]


def _most(values: Sequence[float]) -> float:
    return float(np.fmax.reduce(values, initial=np.nan))


class Recorder:
    """Watches one controller's run."""

    def __init__(self, period_s: float) -> None:
        self.trace = Trace(len(_FIGURES), period_s)

    def watch(self, hall: Hall) -> None:
        truth = hall.truth()
        row = [figure(truth) for figure in _FIGURES]  # type: ignore[no-untyped-call]
        self.trace.add(np.array([truth.time_s]), np.array([row], float))


def simulation_page(
    title: str,
    outcomes: dict[str, Outcome],
    recorders: dict[str, Recorder],
    rows: Sequence[Sequence[str]],
    missing_levers: Sequence[str],
) -> Page:
    """`rows` are the totals: a label, then a cell for each controller."""
    columns = iter(range(len(_FIGURES)))
    charts = {
        section: [
            Chart(name, unit, [Line.of(who, one.trace, column) for who, one in recorders.items()])
            for (name, unit, _), column in zip(specs, columns, strict=False)
        ]
        for section, specs in _CHARTS.items()
    }
    caveat = (
        "Every figure is the simulated hall's own truth, not a controller's belief, and every "
        "controller met the same requests and weather. None was measured on real hardware."
    )
    return Page(
        title=title,
        badge="Simulation: no real hardware",
        subtitle=caveat,
        figures=list(_figures(outcomes)),
        verdict=[Points("Levers that this site lacks", missing_levers)],
        sections={"Totals": [Table("Over the whole run", ("", *outcomes), rows)], **charts},
        duration_s=3600 * next(iter(outcomes.values())).hours,
    )


def _figures(outcomes: dict[str, Outcome]) -> Iterator[Figure]:
    """The first controller, against the last."""
    (name, first), (rival, last) = (list(outcomes.items())[i] for i in (0, -1))
    for label, key, form in (
        ("Job energy", "job_energy_kwh", "{:,.1f} kWh"),
        ("Total energy", "total_energy_kwh", "{:,.1f} kWh"),
        ("Objective missed", "slo_violation_rate", "{:.2%}"),
        ("Throttling", "throttle_gpu_s", "{:,.0f} GPU-s"),
    ):
        value, other = (form.format(getattr(one.totals, key)) for one in (first, last))
        yield Figure(f"{label}, {name}", value, f"{rival}: {other}" * (rival != name))

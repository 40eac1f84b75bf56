"""What `--listen` serves: the gateway's state as plain text, and as Prometheus metrics."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from coldaisle.config.arrays import Codes, Floats
from coldaisle.config.errors import RunError
from coldaisle.config.layout import Layout
from coldaisle.config.loopback import is_loopback
from coldaisle.controller.plan import Plan
from coldaisle.daemon.narrator import gpu_moves
from coldaisle.drivers.base import Clock
from coldaisle.loop import Decision
from coldaisle.models.snapshot import Holder, Quality
from coldaisle.models.zone_air import hottest_inlet_c


@dataclass(frozen=True)
class Status:
    """As of the last step."""

    active: bool
    layout: Layout
    decision: Decision
    steps: int
    step_s: float
    """How long it took."""
    plan: Plan | None
    trips: tuple[str, ...]
    journal_fault: str | None

    def qualities(self) -> dict[str, Codes]:
        screened = self.decision.screened
        kinds = ("gpus", "sensors", "actuators", "serving")
        return {kind: getattr(screened, kind).quality for kind in kinds}

    def collect(self) -> Iterator[Metric]:
        """No series is per GPU or per server, so their number does not grow with the fleet."""
        screened, layout = self.decision.screened, self.layout
        yield CounterMetricFamily("coldaisle_steps", "Control steps taken.", self.steps)
        least_k = np.fmin.reduce(self.decision.thermal.headroom_k, initial=np.nan)
        for name, meaning, value in (
            ("active", "1 if it writes, 0 in shadow.", self.active),
            ("last_step_timestamp_seconds", "When the last step began.", screened.time_s),
            ("step_duration_seconds", "How long the last step took.", self.step_s),
            ("plan_solved", "1 if the last plan was solved.", bool(self.plan and self.plan.solved)),
            ("trips", "Latched trips.", len(self.trips)),
            ("journal_paused", "1 while steps go unrecorded.", self.journal_fault is not None),
            (
                "gpu_power_watts",
                "Draw of the GPUs that are read.",
                np.nansum(screened.gpus.power_w),
            ),
            ("gpu_least_headroom_celsius", "The least margin to throttling.", least_k),
        ):
            yield GaugeMetricFamily(f"coldaisle_{name}", meaning, float(value))

        readings = GaugeMetricFamily(
            "coldaisle_readings", "Readings, by what screening found.", labels=("kind", "quality")
        )
        for kind, codes in self.qualities().items():
            for quality in Quality:
                readings.add_metric((kind, quality.name.lower()), int((codes == quality).sum()))
        yield readings

        inlet_c = hottest_inlet_c(layout, screened)
        yield _family("zone_inlet_celsius", "The hottest inlet.", "zone", layout.zones, inlet_c)
        for lever, name in (("setpoint", "setpoint_celsius"), ("fan", "fan_percent")):
            found = [i for i, actuator in enumerate(layout.actuators) if actuator.lever == lever]
            units = [layout.units[layout.actuators[i].unit] for i in found]
            yield _family(name, "In force.", "unit", units, screened.actuators.value[found])


def _family(name: str, meaning: str, label: str, names: Sequence[str], values: Floats) -> Metric:
    family = GaugeMetricFamily(f"coldaisle_{name}", meaning, labels=(label,))
    for owner, value in zip(names, values, strict=True):
        family.add_metric((owner,), value)
    return family


def status_text(status: Status, now_s: float) -> str:
    layout, decision, plan = status.layout, status.decision, status.plan
    screened = decision.screened
    mode = "ACTIVE" if status.active else "SHADOW (nothing is written)"
    trusted = (
        f"{kind} {(codes == Quality.GOOD).sum()}/{len(codes)}"
        for kind, codes in status.qualities().items()
    )
    lines = [
        f"coldaisle: {layout.site.name}: {mode}",
        f"last step: {now_s - screened.time_s:.1f} s ago",
        f"trips: {', '.join(status.trips) or 'none'}",
        f"trusted readings: {', '.join(trusted)}",
        f"plan: {f'{plan.status}, {now_s - plan.time_s:.0f} s ago' if plan else 'none'}",
        f"journal: {status.journal_fault or 'recording'}",
        "",
    ]
    for zone, inlet_c in zip(layout.zones, hottest_inlet_c(layout, screened), strict=True):
        lines.append(f"zones.{zone}: hottest inlet {_figure(inlet_c, '°C')}")
    for i, actuator in enumerate(layout.actuators):
        value = _figure(screened.actuators.value[i], "%" if actuator.lever == "fan" else "°C")
        holder = _HOLDERS[Holder(screened.actuators.holder[i])]
        lines.append(f"{actuator.key}: {value}, {holder}; {decision.proposal.setting_reason[i]}")
    for move in gpu_moves(decision):
        lines.append(
            f"{move.gpus} GPUs: cap (W) {move.cap_w}, ceiling (MHz) {move.clock_mhz}; "
            f"{move.reason}; interlock: {move.interlock}"
        )
    return "\n".join(lines) + "\n"


_HOLDERS = {
    Holder.NOBODY: "as found",
    Holder.OURS: "set by coldaisle",
    Holder.OTHER: "overridden",
    Holder.UNWRITABLE: "unwritable",
    Holder.REFUSED: "last write refused",
}


def _figure(value: float, unit: str) -> str:
    return "unknown" if np.isnan(value) else f"{value:.1f} {unit}"


@contextlib.asynccontextmanager
async def serve_status(
    latest: Callable[[], Awaitable[Status]], clock: Clock, host: str, port: int
) -> AsyncIterator[None]:
    async def page(request: web.Request) -> web.Response:
        # A web page elsewhere can point its own host name at loopback, and then read the reply.
        if not is_loopback(request.url.host or ""):
            raise web.HTTPMisdirectedRequest(text="ask for localhost or 127.0.0.1\n")
        status = await latest()
        if request.path == "/metrics":
            headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            return web.Response(body=generate_latest(status), headers=headers)
        headers = {"X-Content-Type-Options": "nosniff"}
        return web.Response(text=status_text(status, clock()), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/", page), web.get("/metrics", page)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise RunError(f"--listen: {error.strerror}") from None
        structlog.get_logger().info("listening", host=host, port=runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()

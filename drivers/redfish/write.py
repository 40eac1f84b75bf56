"""The only Redfish request that changes a device."""

from coldaisle.config.points import RedfishPoint
from coldaisle.drivers.redfish.service import Service
from coldaisle.drivers.wire import Fence


async def write_redfish(service: Service, point: RedfishPoint, raw: float, fence: Fence) -> None:
    """Sent once, and for that one property: a control's mode is never changed."""
    change: object = int(raw) if raw == int(raw) else raw
    for name in reversed(point.names):
        change = {name: change}
    async with service, service.writing:
        # Many services refuse a PATCH that does not name the version that it changes.
        etag = (await service.get(point)).etag
        service.fence = fence
        await service.ask("PATCH", point, change, etag)

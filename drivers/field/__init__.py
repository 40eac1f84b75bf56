"""Every Modbus and BACnet sensor, actuator and heartbeat, whatever its protocol."""

from coldaisle.drivers.field.probe import probe_field
from coldaisle.drivers.field.release import release_field
from coldaisle.drivers.field.source import FieldSource
from coldaisle.drivers.field.writer import FieldWriter

__all__ = ["FieldSource", "FieldWriter", "probe_field", "release_field"]

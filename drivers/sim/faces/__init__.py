"""The simulated hall as a gateway meets it: over Modbus, BACnet and HTTP, on loopback only."""

"""The simulated hall. It shares no equations with the controller."""

"""Readings and commands, the physics that the controller believes, and estimation."""

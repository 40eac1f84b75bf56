"""Learns the controller's physics while it runs, with the uncertainty of each figure."""

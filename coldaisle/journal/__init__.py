"""The record of what the loop read and decided. Write with `writer`, read with `reader`."""

"""Decides: (observed world, now) -> actions. No I/O, no kopf, no clock."""

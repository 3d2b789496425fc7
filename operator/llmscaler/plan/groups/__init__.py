"""Chooses which engines run, and at what size: scaling, rollout, repair and resizing."""

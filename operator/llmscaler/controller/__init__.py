"""The operator process: watch, observe, apply."""

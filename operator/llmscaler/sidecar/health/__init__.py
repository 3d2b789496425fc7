"""Whether the engine works, and what it reports of its load."""

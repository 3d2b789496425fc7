"""Acts on one engine: proxies, drains and resizes it, then outlives it."""

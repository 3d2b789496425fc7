"""Acts on one engine: proxies, drains and resizes it, then outlives it."""

import sys

# httpx imports its command line if it can, and with it rich, click and pygments: 5 MiB a pod.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

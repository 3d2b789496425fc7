"""Reads one metric from a Prometheus text page."""

import math

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def samples(page: str, name: str) -> list[Sample]:
    """Garbage yields nothing, as a missing metric does."""
    # Parsing a whole page costs a hundred times as much as parsing the lines we want.
    lines = [line for line in page.splitlines() if line.startswith((f"{name}{{", f"{name} "))]
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except (ValueError, IndexError):
        return []
    found = [sample for family in families for sample in family.samples]
    return found if all(math.isfinite(sample.value) for sample in found) else []

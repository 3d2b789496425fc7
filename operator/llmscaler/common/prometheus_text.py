"""Reads one metric from a Prometheus text page."""

import math

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

# Parsing holds up the event loop. This is room for about a thousand of an exporter's series.
MAX_METRIC_CHARACTERS = 1 << 19


def samples(page: str, name: str) -> list[Sample]:
    """Garbage yields nothing, as a missing metric does."""
    # Parsing a whole page costs a hundred times as much as parsing the lines we want.
    lines = [line for line in page.splitlines() if line.startswith((f"{name}{{", f"{name} "))]
    if len(text := "\n".join(lines)) > MAX_METRIC_CHARACTERS:
        return []
    try:
        found = [each for family in text_string_to_metric_families(text) for each in family.samples]
        return found if all(math.isfinite(sample.value) for sample in found) else []
    except (ValueError, IndexError, OverflowError):
        return []

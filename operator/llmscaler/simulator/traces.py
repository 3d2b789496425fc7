"""Reads a trace: Azure's CSV or Mooncake's JSON lines, also as a spreadsheet saves them."""

import csv
import io
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, pairwise

from llmscaler.simulator.replay import Arrival

MAX_REQUESTS, MAX_TOKENS, MAX_DAYS = 5_000_000, 10_000_000, 31
# Copies of a request arrive within this time of it.
JITTER_SECONDS = 5
# A log whose clock is coarser than its traffic has bursts that never were. Up to this long, the
# requests of one tick are spread over it.
COARSEST_TICK_SECONDS = 5

# Each column's names, without case and punctuation. The first is Azure's, the second Mooncake's.
_COLUMNS = {
    "TIMESTAMP": ("timestamp", "time"),
    "ContextTokens": ("contexttokens", "inputlength", "inputtokens", "prompttokens"),
    "GeneratedTokens": ("generatedtokens", "outputlength", "outputtokens", "completiontokens"),
}

Row = tuple[int, Sequence[object]]


class TraceError(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]
    # None if its times are plain numbers.
    began: datetime | None


def parse(text: str) -> Trace:
    is_json = text.lstrip().startswith("{")
    times, lengths = list[float | datetime](), []
    for line, (time, prompt, output) in _json_rows(text) if is_json else _csv_rows(text):
        try:
            times.append(_time(time, 1000 if is_json else 1))
            lengths.append((_count(prompt, "the prompt's"), max(_count(output, "the reply's"), 1)))
        except ValueError as error:
            raise TraceError(str(error), line) from None
        if type(times[-1]) is not type(times[0]):
            raise TraceError("dates and plain numbers are mixed", line)
        if len(times) > MAX_REQUESTS:
            raise TraceError(f"there are more than {MAX_REQUESTS:,} requests", line)
    if not times:
        raise TraceError("it holds no request")
    seconds = [each.timestamp() if isinstance(each, datetime) else each for each in times]
    first = min(seconds)
    if max(seconds) - first > MAX_DAYS * 86_400:
        unit = "milliseconds" if is_json else "seconds"
        raise TraceError(f"it spans more than {MAX_DAYS} days; plain numbers are read as {unit}")
    arrivals = sorted(Arrival(s - first, *each) for s, each in zip(seconds, lengths, strict=True))
    began = times[seconds.index(first)]
    return Trace(arrivals, began if isinstance(began, datetime) else None)


def spread(arrivals: Sequence[Arrival], seed: int) -> list[Arrival]:
    ticks = [list(each) for _, each in groupby(arrivals, key=lambda each: each.seconds)]
    if len(ticks) > len(arrivals) / 2 or len(ticks) < 10:
        return list(arrivals)
    gaps = sorted(b[0].seconds - a[0].seconds for a, b in pairwise(ticks))
    if (tick := gaps[len(gaps) // 2]) > COARSEST_TICK_SECONDS:
        return list(arrivals)
    dice = random.Random(seed)
    return sorted(each._replace(seconds=each.seconds + dice.random() * tick) for each in arrivals)


def scaled(arrivals: Sequence[Arrival], factor: float, seed: int) -> list[Arrival]:
    if len(arrivals) * factor > MAX_REQUESTS:
        raise TraceError(f"at this scale there are more than {MAX_REQUESTS:,} requests")
    dice, result = random.Random(seed), []
    for seconds, prompt, output in arrivals:
        for copy in range(int(factor + dice.random())):
            jitter = dice.uniform(-JITTER_SECONDS, JITTER_SECONDS) if copy else 0
            result.append(Arrival(abs(seconds + jitter), prompt, output))
    if not result:
        raise TraceError("at this scale no request is left")
    return sorted(result)


def _csv_rows(text: str) -> Iterator[Row]:
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header.count))
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        if not (names := next(rows, None)):
            return
        columns = _columns(names, reader.line_num)
        for row in rows:
            if len(row) <= max(columns) or any(map(str.strip, row[len(names) :])):
                raise TraceError(f"it has {len(row)} fields, not {len(names)}", reader.line_num)
            yield reader.line_num, [row[each].strip() for each in columns]
    except csv.Error as error:
        raise TraceError(f"this is not CSV: {error}", reader.line_num) from None


def _json_rows(text: str) -> Iterator[Row]:
    names, columns = list[str](), list[int]()
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise TraceError("this line is not one JSON object", line)
        if list(fields) != names or not columns:
            names, columns = list(fields), _columns(list(fields), line)
        yield line, [fields[names[each]] for each in columns]


def _columns(names: Sequence[str], line: int) -> list[int]:
    plain = [re.sub("[^a-z]", "", each.lower()) for each in names]
    found = []
    for usual, spellings in _COLUMNS.items():
        if not (spelling := next((each for each in spellings if each in plain), None)):
            message = (
                f"{usual} is missing: the fields are TIMESTAMP, ContextTokens and GeneratedTokens, "
                "or timestamp, input_length and output_length"
            )
            raise TraceError(message, line)
        found.append(plain.index(spelling))
    return found


def _time(value: object, per_second: int) -> float | datetime:
    try:
        if math.isfinite(number := float(str(value))):
            return number / per_second
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        message = (
            f"its time, {str(value)[:40]!r}, is no number and no date like 2026-01-31 12:00:00"
        )
        raise ValueError(message) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _count(value: object, whose: str) -> int:
    if not re.fullmatch(r"\d{1,8}(\.0{1,2})?", text := str(value)) or float(text) > MAX_TOKENS:
        message = f"{whose} length, {text[:40]!r}, is no whole number from 0 to {MAX_TOKENS:,}"
        raise ValueError(message)
    return int(float(text))

"""Reads the flags that a user has given an engine."""

from collections.abc import Sequence
from itertools import pairwise


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """In any spelling: with dashes or underscores, and with a space or `=`."""
    words = [word for arg in args for word in arg.split("=", 1)]
    values = (value for name, value in pairwise(words) if name.replace("_", "-") == flag)
    return next(values, None)

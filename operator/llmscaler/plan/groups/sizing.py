"""Maps a size in ranks to engines."""

from collections.abc import Container, Sequence
from math import ceil

from llmscaler.api.spec import Revision


def reachable(revision: Revision, ranks: int) -> int:
    """The smallest size that can be had and is no smaller than the one asked for."""
    return max(ranks, ceil(ranks / revision.max_ranks) * revision.min_ranks)


def engine_count(revision: Revision, total: int, running: int) -> int:
    """As many engines as run now if they can hold `total`, or else the nearest number that can."""
    return min(max(running, ceil(total / revision.max_ranks)), total // revision.min_ranks)


def share_out(
    revision: Revision, total: int, sizes: Sequence[int], moving: Container[int] = ()
) -> list[int]:
    """New sizes that add up to `total`, with as few engines disturbed as can be.

    The difference goes first to engines that are `moving` already, by their index; then to the one
    that can take most of it; among equals, to the one that leaves the fewest pods, and then to
    the one that evens the sizes out.
    """
    least, most = revision.min_ranks, revision.max_ranks
    shares = [min(max(size, least), most) for size in sizes]
    missing = total - sum(shares)

    def moved(index: int) -> int:
        return min(max(shares[index] + missing, least), most)

    def cost(index: int) -> tuple[bool, int, int, int]:
        old, new = shares[index], moved(index)
        pods = revision.pods_for(new) - revision.pods_for(old)
        return index not in moving, -abs(new - old), pods, old if new > old else -old

    while movable := [index for index, share in enumerate(shares) if moved(index) != share]:
        index = min(movable, key=cost)
        share = moved(index)
        missing -= share - shares[index]
        shares[index] = share
    return shares

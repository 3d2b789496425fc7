"""Maps a size in ranks to engines."""

from collections.abc import Sequence
from math import ceil

from llmscaler.api.spec import Revision


def reachable(revision: Revision, ranks: int) -> int:
    """The smallest size that can be had and is no smaller than the one asked for."""
    whole_pods = ceil(ranks / revision.ranks_per_pod) * revision.ranks_per_pod
    return max(whole_pods, ceil(whole_pods / revision.max_ranks) * revision.min_ranks)


def engine_count(revision: Revision, total: int, running: int) -> int:
    """As many engines as run now if they can hold `total`, or else the nearest number that can."""
    return min(max(running, ceil(total / revision.max_ranks)), total // revision.min_ranks)


def share_out(revision: Revision, total: int, sizes: Sequence[int]) -> list[int]:
    """New sizes that add up to `total`. The engines that can move furthest do, so few resize."""
    least, most = revision.min_ranks, revision.max_ranks
    shares = [min(max(size, least), most) for size in sizes]
    missing = total - sum(shares)
    for index in sorted(range(len(shares)), key=lambda i: shares[i], reverse=missing < 0):
        share = min(max(shares[index] + missing, least), most)
        missing -= share - shares[index]
        shares[index] = share
    return shares

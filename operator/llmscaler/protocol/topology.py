"""The shape of one engine, whatever runs it and whether or not it can be resized."""

from dataclasses import dataclass

from llmscaler.api.spec import Revision


@dataclass(frozen=True)
class Topology:
    gpus_per_rank: int
    gpus_per_pod: int
    # Those of the ranks that it starts with, over all of its pods.
    gpus_at_launch: int
    # At its largest it takes more than one pod.
    has_followers: bool


def topology_of(revision: Revision) -> Topology:
    return Topology(
        gpus_per_rank=revision.gpus_per_rank,
        gpus_per_pod=revision.gpus_per_pod,
        gpus_at_launch=revision.min_ranks * revision.gpus_per_rank,
        has_followers=revision.pods_for(revision.max_ranks) > 1,
    )

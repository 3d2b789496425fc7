"""What differs between vLLM releases. The stand-in plays the one that is installed."""

import importlib.metadata
import sys
from dataclasses import dataclass
from pathlib import Path

DEFAULT = "0.33.0"
# One from each span of releases that resize alike, the newest, and one that cannot resize.
RELEASES = ("0.9.2", "0.16.0", "0.26.0", "0.31.0", DEFAULT, "0.35.0")


@dataclass(frozen=True)
class Profile:
    version: str

    def since(self, minor: int) -> bool:
        return int(self.version.split(".")[1]) >= minor

    @property
    def can_resize(self) -> bool:
        return self.since(10)

    @property
    def always_drains(self) -> bool:
        return not self.since(17)

    @property
    def watches_ray_actors(self) -> bool:
        return self.since(20)

    @property
    def prepares_apart(self) -> bool:
        """It serves while new ranks load, aborts what is on removed ones, and can stay shut."""
        return self.since(27)

    @property
    def checks_bounds(self) -> bool:
        return self.since(29)

    @property
    def paths_past_the_gate(self) -> tuple[str, ...]:
        return ("/health", "/is_scaling_elastic_ep") if self.reports_scaling_phase else ()

    @property
    def reports_scaling_phase(self) -> bool:
        return self.since(33)

    @property
    def backends_that_keep_requests(self) -> tuple[str, ...]:
        return ("nixl_ep", "mooncake_ep") if self.since(35) else ("nixl_ep",)

    def uses_v2_runner(self, setting: str | None) -> bool:
        return self.since(35) or (self.since(32) and setting != "0")


def installed() -> Profile:
    try:
        return Profile(importlib.metadata.version("vllm"))
    except importlib.metadata.PackageNotFoundError:
        return Profile(DEFAULT)


def install(folder: Path, version: str) -> Path:
    """Returns what to put on PYTHONPATH for that release to count as installed."""
    record = folder / version / f"vllm-{version}.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    return record.parent


if __name__ == "__main__":
    for release in RELEASES:
        install(Path(sys.argv[1]), release)

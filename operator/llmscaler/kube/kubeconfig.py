"""Which cluster to talk to, chosen as kubectl chooses."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Access:
    # Paths, separated as in $KUBECONFIG.
    kubeconfig: str | None = None
    context: str | None = None
    # Stands in for that of the context.
    namespace: str | None = None

    @property
    def paths(self) -> str:
        return self._named or "~/.kube/config"

    @property
    def in_cluster(self) -> bool:
        """A kubeconfig that is named but missing is an error, never a reason to try elsewhere."""
        chosen = self._named or self.context or self.files()
        return not chosen and "KUBERNETES_SERVICE_HOST" in os.environ

    def files(self) -> list[Path]:
        found = []
        for each in self.paths.split(os.pathsep):
            # In a pod, the user may have no home, or one that it cannot read.
            with suppress(RuntimeError, OSError):
                path = Path(each).expanduser()
                if path.is_file() and path.stat().st_size:
                    found.append(path)
        return found

    def context_name(self) -> str | None:
        """The first file that names one wins. The client library would take the last."""
        named = (yaml.safe_load(file.read_bytes()).get("current-context") for file in self.files())
        return self.context or next(filter(None, named), None)

    @property
    def _named(self) -> str | None:
        return self.kubeconfig or os.environ.get("KUBECONFIG")

"""What a restarted sidecar must know of a resize: the call goes on after its caller has gone."""

import logging
from pathlib import Path

from pydantic import ValidationError

from llmscaler.api.base import Model
from llmscaler.api.sidecar import Resize

log = logging.getLogger(__name__)


class Checkpoint(Model):
    resize: Resize
    shrinks: bool
    # No request may reach the engine until the call has ended.
    paused: bool
    # In seconds since the epoch.
    deadline: float


class CheckpointFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Checkpoint | None:
        try:
            return Checkpoint.model_validate_json(self._path.read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, checkpoint: Checkpoint | None) -> None:
        draft = self._path.with_suffix(".new")
        try:
            if checkpoint:
                draft.write_text(checkpoint.to_json())
                draft.replace(self._path)
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            # A full disk is no reason to stop the proxy.
            log.warning("cannot write %s: %s", self._path, error)

"""The settings that came after the pod was made, for the launcher and for a restarted sidecar."""

from pathlib import Path

from llmscaler.api.sidecar import SidecarConfig
from llmscaler.api.spec import LiveSettings


def read(config: SidecarConfig) -> LiveSettings | None:
    path = _path(config)
    return LiveSettings.model_validate_json(path.read_bytes()) if path.exists() else None


def write(config: SidecarConfig, settings: LiveSettings) -> None:
    draft = _path(config).with_suffix(".new")
    draft.write_text(settings.to_json())
    draft.chmod(0o644)
    draft.replace(_path(config))


def _path(config: SidecarConfig) -> Path:
    return Path(config.launcher_path).with_name("settings.json")

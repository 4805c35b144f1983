"""run.json: a run's identity, command, settings and versions."""

import platform
import secrets
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

from sidecar.protocol import folder
from sidecar.store.schemas import FORMAT_VERSION
from sidecar.terms.errors import UsageError


def new_manifest() -> dict[str, Any]:
    """The manifest of a run that begins now, before any rank has described its job."""
    try:
        version = metadata.version("grad-sidecar")
    except metadata.PackageNotFoundError:
        version = None
    return {
        "format_version": FORMAT_VERSION,
        "id": secrets.token_hex(16),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "job": None,
        "command": None,
        "settings": {},
        "rules": [],
        "versions": {
            "grad-sidecar": version,
            "python": platform.python_version(),
            "pyarrow": pa.__version__,
        },
    }


def read_manifest(path: Path) -> dict[str, Any]:
    """The manifest of a run that this release can read. Raises UsageError for any other."""
    manifest = folder.read_manifest(path)
    if manifest["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {manifest['format_version']}, which is newer than the "
            f"version {FORMAT_VERSION} that this release reads. Upgrade grad-sidecar"
        )
    if not manifest.get("id"):
        raise UsageError(f"{path / folder.MANIFEST} is damaged: it has no `id`")
    return manifest


def created_at(path: Path, manifest: dict[str, Any]) -> float:
    """When the run at `path` was created, in Unix seconds."""
    try:
        return datetime.fromisoformat(manifest["created"]).timestamp()
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"{path / folder.MANIFEST} is damaged: `created` must be a time in ISO 8601"
        ) from None

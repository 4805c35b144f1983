"""What a dashboard is given, and what it must provide."""

import hashlib
import importlib.metadata
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from sidecar.readers._data.source import Source
from sidecar.readers._data.updates import Axis
from sidecar.readers._diagnosis.measures.curves import Curve
from sidecar.readers._diagnosis.wording import plain
from sidecar.readers._export.folder import ExportFolder
from sidecar.terms.errors import UsageError


class Track(NamedTuple):
    """One model's attempt, which a dashboard shows as one run with the attempts that resume it."""

    attempt: int
    model: str


@dataclass
class Point:
    """All that a track shows at one place on its axis. The keys are tags, as in `Net/loss`."""

    x: int
    time: float
    """In Unix seconds."""
    scalars: dict[str, float] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


class Written(msgspec.Struct, frozen=True):
    """What a dashboard already has of a track."""

    axis: Axis | None = None
    spans: tuple[tuple[int, int], ...] = ()
    """Each is a first place on the axis and the one after the last. They are in order."""
    findings: dict[str, str] = {}
    """The tags of the findings that it shows, by a digest of each one's text."""

    @property
    def end(self) -> int:
        """The place after the last that was written."""
        return self.spans[-1][1] if self.spans else 0

    def with_span(self, start: int, stop: int) -> "Written":
        """Adds a span, and joins those that touch."""
        joined: list[tuple[int, int]] = []
        for first, after in sorted([*self.spans, (start, stop)]):
            if joined and first <= joined[-1][1]:
                joined[-1] = joined[-1][0], max(after, joined[-1][1])
            else:
                joined.append((first, after))
        return msgspec.structs.replace(self, spans=tuple(joined))


class Dashboard(ABC):
    """One value of `sidecar export --to`, open for one run."""

    def __init__(self, source: Source, folder: ExportFolder) -> None:
        self.source, self.folder = source, folder

    @abstractmethod
    def written(self, track: Track) -> Written:
        """What earlier exports recorded with `write`."""

    @abstractmethod
    def write(self, track: Track, points: Sequence[Point], written: Written) -> str:
        """Adds points, which are in order, then records `written`. Returns where they went."""

    @abstractmethod
    def next_step(self) -> str | None:
        """The command that shows the result, if one is needed."""

    def close(self) -> None:  # noqa: B027
        """Finishes writing. It is called after a failure too."""

    def title(self, track: Track) -> str:
        """What a dashboard calls a track."""
        attempt = f" attempt {track.attempt}" if track.attempt else ""
        return plain(f"{self.source.name} {track.model}{attempt}")

    def identify(self, track: Track) -> str:
        """Hexadecimal digits that are the same in every export of a track."""
        identity = ascii([self.source.snapshot.manifest.get("id"), *track])
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


def missing_client(tool: str, extra: str, *requirements: str) -> UsageError:
    """The error for a missing package, with a command that installs it into this Python."""
    if any(importlib.metadata.distributions(name="pip")):
        command = [sys.executable, "-m", "pip", "install"]
    else:  # uv makes environments without pip
        command = ["uv", "pip", "install", "--python", sys.executable]
    return UsageError(
        f"exporting to {tool} needs the packages of the extra grad-sidecar[{extra}]. "
        f"Install them with: {shlex.join([*command, *requirements])}"
    )

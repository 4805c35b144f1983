"""What an export format is given, and what it must provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source


@dataclass(frozen=True)
class Request:
    """What to export, and where."""

    source: Source
    where: Where
    tables: Sequence[str]
    folder: Path
    """An empty draft, which becomes the user's folder only if the export succeeds."""


@dataclass(frozen=True)
class Format:
    """One value of `sidecar export --to`."""

    write: Callable[[Request], dict[str, int]]
    """Fills the folder. Returns the number of items in each file or folder that it made there."""
    item: str
    """What those items are called, such as "row"."""
    copies_tables: bool = False
    """Whether the user may choose tables, sites and signals."""
    viewer: str | None = None
    """A command that shows the result. `{folder}` stands for the folder, quoted for a shell."""

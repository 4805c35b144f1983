"""`Run.export`: checks the request, and has the format fill a new folder."""

import importlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._data.staging import staged
from sidecar.readers._diagnosis.wording import counted
from sidecar.readers._export.format import Format, Request
from sidecar.store.schemas import SCHEMAS
from sidecar.terms.errors import UsageError
from sidecar.terms.exports import EXPORT_FORMATS
from sidecar.terms.words import shortlist


@dataclass(frozen=True, repr=False)
class Exported:
    """The result of `Run.export`. Print it for what was written."""

    folder: Path
    _text: str

    def __repr__(self) -> str:
        return self._text


def export(
    source: Source, to: str, output: Path | None, where: Where, tables: Sequence[str]
) -> Exported:
    """Exports the chosen rows. No `tables` means all of them."""
    exporter = _load_format(to)
    if not exporter.copies_tables and (tables or "site" in where or "signal" in where):
        raise UsageError(f"tables, site and signal are for to='arrow', not for {to!r}")
    for table in tables:
        if table not in SCHEMAS:
            raise UsageError(f"there is no table {table!r}. Choose from {shortlist(SCHEMAS)}")
    folder = output or _default_folder(source.snapshot.path, to)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in the way. Remove it, or choose a new folder with -o")
    with staged(folder, folder=True) as draft:
        source.check_names("stats", where)
        written = exporter.write(Request(source, where, tables or list(SCHEMAS), draft))
    return Exported(folder, _describe(exporter, folder, written))


def _load_format(name: str) -> Format:
    if name not in EXPORT_FORMATS:
        raise UsageError(f"there is no format {name!r}. Choose from {shortlist(EXPORT_FORMATS)}")
    exporter: Format = importlib.import_module(f"sidecar.readers._export.{name}").FORMAT
    return exporter


def _default_folder(run: Path, to: str) -> Path:
    """RUN-FORMAT, beside the run."""
    if run.name in ("", ".."):
        run = run.resolve()
    return run.with_name(f"{run.name}-{to}")


def _describe(exporter: Format, folder: Path, written: dict[str, int]) -> str:
    lines = [
        f"Wrote {folder / name} ({counted(count, exporter.item)})"
        for name, count in written.items()
    ]
    if exporter.viewer:
        lines.append(f"Next: {exporter.viewer.format(folder=shlex.quote(str(folder)))}")
    return "\n".join(lines)

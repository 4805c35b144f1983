"""`Run.export`: checks the options, and copies the tables or feeds a dashboard."""

import importlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sidecar.readers._data.following import PATIENCE, snapshots
from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._data.updates import Axis
from sidecar.readers._export.arrow import copy_tables
from sidecar.readers._export.dashboard import Dashboard
from sidecar.readers._export.feed import Feed
from sidecar.readers._export.folder import ExportFolder
from sidecar.store.snapshot import Snapshot
from sidecar.terms.errors import UsageError
from sidecar.terms.exports import EXPORT_FORMATS
from sidecar.terms.words import counted, shortlist

_INTERVAL = 1.0


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `Run.export`."""

    to: str
    folder: Path
    is_default_folder: bool
    where: Where
    tables: Sequence[str]
    follow: bool
    axis: Axis | None


@dataclass(frozen=True, repr=False)
class Exported:
    """The result of `Run.export`. Print it for what was written."""

    folder: Path
    _text: str

    def __repr__(self) -> str:
        return self._text


def export(source: Source, options: ExportOptions) -> Exported:
    """Exports the chosen rows."""
    to, where = options.to, options.where
    if to not in EXPORT_FORMATS:
        raise UsageError(f"there is no format {to!r}. Choose from {shortlist(EXPORT_FORMATS)}")
    if options.axis not in (None, "update", "step"):
        raise UsageError(f"axis must be 'update' or 'step', not {options.axis!r}")
    if to == "arrow":
        if options.follow or options.axis:
            raise UsageError("follow and axis are for a dashboard, not for to='arrow'")
        lines = copy_tables(source, where, options.tables, options.folder)
    elif options.tables or "site" in where or "signal" in where:
        raise UsageError(f"tables, site and signal are for to='arrow', not for {to!r}")
    else:
        lines = _feed_dashboard(source, options)
    return Exported(options.folder, "\n".join(lines))


def _feed_dashboard(source: Source, options: ExportOptions) -> list[str]:
    """Sends what the dashboard lacks, and returns lines that say what happened."""
    dashboard_class: type[Dashboard] = importlib.import_module(
        f"{__package__}.{options.to}"
    ).DASHBOARD
    owner = {"run": source.snapshot.manifest.get("id"), "to": options.to}
    folder = ExportFolder(options.folder, options.is_default_folder, owner)
    looks: Iterable[tuple[Snapshot, bool]] = [(source.snapshot, source.snapshot.state != "live")]
    if options.follow:
        looks = snapshots(source.snapshot, _INTERVAL, PATIENCE)
    latest = source
    with closing(folder), closing(dashboard_class(source, folder)) as dashboard:
        feed = Feed(dashboard, options.where, options.axis)
        try:
            for snapshot, has_ended in looks:
                latest = source.later(snapshot)
                if has_ended or not options.follow:  # a live run may yet gain the name
                    latest.check_names("steps", options.where)
                feed.send(latest, has_ended)
        except KeyboardInterrupt:
            if not options.follow:
                raise
    return _describe(feed, dashboard, latest, "step" in options.where)


def _describe(feed: Feed, dashboard: Dashboard, source: Source, has_steps: bool) -> list[str]:
    state = source.snapshot.state
    if not feed.has_points and state != "live":
        which = "none of the chosen steps" if has_steps else "no step"
        raise UsageError(f"{source.name} has {which}, so nothing was exported")
    lines = [
        f"Wrote {place} ({counted(count, axis)})" for (place, axis), count in feed.sent.items()
    ]
    if not lines:
        lines.append("Nothing new to export.")
    if state == "live":
        lines.append(f"{source.name} is still training. Export again, or --follow, for the rest.")
    elif state == "crashed":
        lines.append(f"{source.name} crashed, so its last update may be incomplete.")
    if feed.has_points and (command := dashboard.next_step()):
        lines.append(f"Next: {command}")
    return lines

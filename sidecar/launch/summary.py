"""What `sidecar run` says at the end: what was stored, what was not, and what to do next."""

import contextlib
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sidecar.protocol.launch import LINK_CLOSED, LINK_OPENED, Destination, Report
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind

if TYPE_CHECKING:
    from sidecar.store.tally import Tally

_LISTED = 12
_COUNTS = ("chosen", "stored", "undelivered")
_NOTHING = (
    "nothing was recorded: no backward pass reached a recurrent module. "
    "If the model has none, name a module with --sites"
)


def next_attempt(path: Path) -> int:
    """The number that a new attempt of this run will have."""
    return _tally(path, 0).attempts


def show(
    reports: list[Report],
    where: Destination,
    path: Path | None,
    first_attempt: int,
    status: int,
    failure: str | None,
) -> bool:
    """Prints the summary. Returns whether it holds an error."""
    errors = [failure] if failure else []
    errors += _unique(_no_match(detail) for detail in _details(reports, EventKind.NO_MATCH))
    elsewhere = _unique(detail["to"] for detail in _details(reports, LINK_OPENED))
    elsewhere = [place for place in elsewhere if place not in (where.out, where.connect)]

    lines, stored = [], 0
    if path is None:
        lines = _sent(reports, str(where.connect))
    else:
        try:
            tally = _tally(path, first_attempt)
        except (UsageError, OSError) as error:
            errors.append(str(error))
        else:
            stored = tally.stored
            if tally.stored or tally.dropped or tally.lost:
                lines = describe(tally, path)
    if not lines and elsewhere:
        lines = [f"nothing was recorded in {path or where.connect}"]
    elif not lines and status:
        lines = [f"nothing was recorded before the command failed with status {status}"]
    elif not lines:
        lines = [_NOTHING]

    sites: dict[str, dict[str, None]] = {}
    for detail in _details(reports, EventKind.SITES):
        sites.setdefault(detail["model"], {}).update(dict.fromkeys(detail["sites"]))
    lines += [f"sites of {model}: {_listed(names)}" for model, names in sites.items()]
    lines += [f"the script's own watch() recorded to {place}" for place in elsewhere]
    lines += _unique(
        f"not captured: {detail.get('site')} of {detail.get('model')}: {detail.get('reason')}"
        for detail in _details(reports, EventKind.NOT_CAPTURED)
    )
    lines += _unique(
        f"capture failed in {detail.get('model')}: {detail.get('error')}"
        for detail in _details(reports, EventKind.CAPTURE_ERROR)
    )
    lines += [f"Error: {error}" for error in errors]
    if stored:
        lines.append(f"next: sidecar inspect {shlex.quote(str(path))}")
    with contextlib.suppress(OSError):  # the terminal may have gone
        print("grad-sidecar: " + "\n  ".join(lines), file=sys.stderr)
    return bool(errors)


def describe(tally: "Tally", path: Path) -> list[str]:
    """A run's accounts in words."""
    reasons = ", ".join(f"{count} {reason}" for reason, count in tally.dropped.most_common(_LISTED))
    dropped = f"{tally.dropped.total()} dropped"
    if reasons:
        dropped += f"{' on some rank' if tally.ranks > 1 else ''} ({reasons})"
    ranks = f" from {counted(tally.ranks, 'rank')}" if tally.ranks > 1 else ""
    lines = [f"{counted(tally.stored, 'step')} stored{ranks} in {path}, {dropped}"]
    if tally.lost:
        lines.append(f"ranks that ended without closing: {_listed(map(str, tally.lost))}")
    return lines


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 step", "2 steps"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _tally(path: Path, first_attempt: int) -> "Tally":
    # Imported late, so that the launcher does not hold pyarrow in memory while the job runs.
    from sidecar.store.snapshot import open_snapshot
    from sidecar.store.tally import tally

    return tally(open_snapshot(path), first_attempt)


def _sent(reports: list[Report], address: str) -> list[str]:
    """The ranks' own counts, which are all that this host knows of a remote sidecar."""
    opened = sum(detail["to"] == address for detail in _details(reports, LINK_OPENED))
    closed = [detail for detail in _details(reports, LINK_CLOSED) if detail["to"] == address]
    chosen, stored, missing = (sum(each[key] for each in closed) for key in _COUNTS)
    if not chosen and opened == len(closed):
        return []
    lines = [
        f"{counted(stored, 'step')} stored by the sidecar at {address}, "
        f"{chosen - stored - missing} dropped"
        + (", summed over this host's ranks" if len(closed) > 1 else "")
    ]
    if missing:
        whys = "; ".join(_unique(each["why"] for each in closed if each["why"]))
        lines.append(f"{counted(missing, 'step')} not delivered: {whys}")
    if opened > len(closed):
        lines.append(f"not counted: {counted(opened - len(closed), 'rank')} that did not close")
    if stored:
        lines.append("next: sidecar inspect on the folder that `sidecar serve` writes")
    return lines


def _no_match(detail: dict[str, Any]) -> str:
    """The error for an option that matched nothing."""
    option = "--" + str(detail.get("option")).lstrip("-").replace("_", "-")
    available = ", ".join(map(str, detail.get("available") or ())) or "none"
    return f"{option} {detail.get('pattern')!r} matched nothing. Those that exist: {available}"


def _details(reports: list[Report], kind: str) -> list[dict[str, Any]]:
    return [report.detail for report in reports if report.kind == kind]


def _unique(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(lines))


def _listed(names: Iterable[str]) -> str:
    """The first names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more

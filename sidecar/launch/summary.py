"""What `sidecar run` says at the end: what was stored, what was not, and what to do next."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sidecar.protocol.launch import LINK_CLOSED, LINK_OPENED, Clamp, Destination, Report
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import NO_SITE_REASONS
from sidecar.terms.reports import ATTACHED, IDLE_SITES, UNRECORDED
from sidecar.terms.terminal import say
from sidecar.terms.words import LISTED, LOOKED_FOR, counted, first_lines, shortlist, steps_text

if TYPE_CHECKING:
    from sidecar.store.counts import RunCounts

_MOST_NAMES = 40
_COUNTS = ("chosen", "stored", "undelivered")
_UNWRITTEN = "not written"
_NO_TORCH = (
    "no backward pass was seen, as no Python process of the command was seen to import torch. One "
    "that replaces or drops PYTHONPATH (python -I or -E, a container, ssh) needs `sidecar run` "
    "inside it"
)
_NOT_REACHED = (
    "no backward pass was seen. A job that sets PYTHONPATH must keep what is in it, as in "
    "PYTHONPATH=src:$PYTHONPATH"
)
_NO_BACKWARD = "no backward pass ran. Gradients are recorded when the script calls backward()"
_ONLY_METRICS = "no recurrent site was found. The loss and the gradient's norm are stored in"
_NO_SITE = [
    "no backward pass reached a site",
    f"looked for: {LOOKED_FOR}",
    "for a model that takes a whole sequence in one call, such as a scan or a convolution, try "
    "--signals influence; or name a module with --sites and --time-dim",
]


def next_attempt(path: Path) -> int:
    """The number that a new attempt of this run will have."""
    return _counts(path, 0).attempts


def mistakes(reports: list[Report], clamps: Sequence[Clamp], status: int) -> list[str]:
    """The options that had no effect."""
    found = first_lines(map(_no_match, _details(reports, EventKind.NO_MATCH)), "options")
    kinds = {report.kind for report in reports}
    # torchrun imports torch too, so only a rank shows that the rules came to the script.
    if not status and not (ATTACHED in kinds and kinds & {LINK_OPENED, UNRECORDED}):
        found += [f"--clamp {clamp} was never applied: {_NOT_REACHED}" for clamp in clamps]
    return found


def show(
    reports: list[Report],
    where: Destination,
    path: Path | None,
    first_attempt: int,
    status: int,
    mistakes: list[str],
    failure: str | None,
) -> None:
    """Prints the summary. `failure` is why the run's files could not be finished."""
    errors = [*mistakes, *([failure] if failure else [])]
    elsewhere = _unique(detail["to"] for detail in _details(reports, LINK_OPENED))
    elsewhere = [place for place in elsewhere if place not in (where.out, where.connect)]

    lines, has_results = [], False
    if path is None:
        lines = _sent(reports, str(where.connect or where.out), is_folder=where.connect is None)
    else:
        try:
            counts = _counts(path, first_attempt)
        except (UsageError, OSError) as error:
            errors = errors or [str(error)]
            lines = _sent(reports, str(where.out), is_folder=True)
        else:
            has_results = bool(counts.rows)
            causes = _add_unwritten(counts, _closed(reports, str(where.out)))
            if counts.stored or counts.dropped or counts.lost:
                lines = [*counts.lines(), *causes]
            has_no_site = not (counts.stored or _details(reports, EventKind.SITES))
            if has_no_site and counts.dropped and set(counts.dropped) <= NO_SITE_REASONS:
                lines[:1] = [f"{_ONLY_METRICS} {path}", *_NO_SITE[1:]]
    if not lines and elsewhere:
        lines = [f"nothing was recorded in {path or where.out or where.connect}"]
    elif not lines and status:
        lines = [f"nothing was recorded before the command failed with status {status}"]
    elif not lines:
        cause, *advice = _why_nothing(reports, has_error=bool(errors))
        lines = [f"nothing was recorded: {cause}", *advice]

    sites: dict[str, dict[str, None]] = {}
    for detail in _details(reports, EventKind.SITES):
        sites.setdefault(detail["model"], {}).update(dict.fromkeys(detail["sites"]))
    lines += first_lines(
        (f"sites of {model}: {shortlist(names, LISTED)}" for model, names in sites.items()),
        "models",
    )
    watched = (f"the script's own watch() recorded to {place}" for place in elsewhere)
    lines += first_lines(watched, "runs")
    lines += _missed(reports)
    lines += [f"Error: {error}" for error in errors]
    if has_results:
        lines.append(f"next: sidecar inspect {shlex.quote(str(path))}")
    _say_lines(lines)


def show_loss(reports: list[Report], place: str, mistakes: list[str]) -> None:
    """Prints the summary of a run whose folder no longer holds it."""
    chosen = sum(each.detail["chosen"] for each in _closed(reports, place))
    lost = f"0 steps stored, {chosen} dropped: the run is no longer in {place}"
    _say_lines([lost, *(f"Error: {mistake}" for mistake in mistakes)])


def _say_lines(lines: list[str]) -> None:
    say("\n  ".join(line.replace("\n", "\\n") for line in lines))  # a name cannot forge a line


def _counts(path: Path, first_attempt: int) -> "RunCounts":
    # Imported late, so that the launcher does not hold pyarrow in memory while the job runs.
    from sidecar.store.counts import count_run
    from sidecar.store.snapshot import open_snapshot

    return count_run(open_snapshot(path), first_attempt)


def _closed(reports: list[Report], place: str) -> list[Report]:
    """The last report of each link to a sidecar, which has the link's own counts."""
    return [each for each in reports if each.kind == LINK_CLOSED and each.detail["to"] == place]


def _add_unwritten(counts: "RunCounts", closed: list[Report]) -> list[str]:
    """Counts as dropped the chosen steps that the run has no row for. Returns a line of why."""
    missing = sum(each.detail["chosen"] for each in closed) - counts.rows
    if missing <= 0:
        return []
    # Ranks fail to deliver the same steps, their last ones, and a step is counted only once.
    undelivered: Counter[str] = Counter()
    for each in closed:
        undelivered[each.process] += each.detail["undelivered"]
    counts.dropped[_UNWRITTEN] = min(missing, max(undelivered.values()) or missing)
    counts.ranks = max(counts.ranks, len(undelivered))
    return [f"{_UNWRITTEN}: {_whys(closed) or 'the sidecar did not store what it was sent'}"]


def _whys(closed: list[Report]) -> str:
    return "; ".join(_unique(each.detail["why"] for each in closed if each.detail["why"]))


def _sent(reports: list[Report], place: str, is_folder: bool) -> list[str]:
    """The ranks' own counts, which are all that we know of a sidecar that is not ours."""
    opened = sum(detail["to"] == place for detail in _details(reports, LINK_OPENED))
    closed = _closed(reports, place)
    chosen, stored, missing = (sum(each.detail[key] for each in closed) for key in _COUNTS)
    if not chosen and opened == len(closed):
        return []
    where = f"in {place}" if is_folder else f"by the sidecar at {place}"
    lines = [
        f"{steps_text(stored)} stored {where}, {chosen - stored} dropped"
        + (", summed over this command's ranks" if len(closed) > 1 else "")
    ]
    if missing:
        lines.append(f"of those, {steps_text(missing)} not delivered: {_whys(closed)}")
    if opened > len(closed):
        lines.append(f"not counted: {counted(opened - len(closed), 'rank')} that did not close")
    if stored:
        run = shlex.quote(place) if is_folder else "on the folder that `sidecar serve` writes"
        lines.append(f"next: sidecar inspect {run}")
    return lines


def _why_nothing(reports: list[Report], has_error: bool) -> list[str]:
    """The reason why a command that succeeded left no step, and then any advice."""
    kinds = {report.kind for report in reports}
    if has_error or kinds & {UNRECORDED, EventKind.NOT_CAPTURED, EventKind.CAPTURE_ERROR}:
        return ["see below"]
    if LINK_OPENED not in kinds:
        return [_NO_BACKWARD if ATTACHED in kinds else _NO_TORCH]
    if idle := _details(reports, IDLE_SITES):
        sites = shortlist((site for detail in idle for site in detail["sites"]), LISTED)
        return [f"no backward pass was a step of a model with a site. These got none: {sites}"]
    return _NO_SITE


def _missed(reports: list[Report]) -> list[str]:
    """The processes and sites that were not recorded, and our own failures."""
    unrecorded = (f"not recorded: {each.get('reason')}" for each in _details(reports, UNRECORDED))
    hidden = (
        f"not captured: {detail.get('site')} of {detail.get('model')}: {detail.get('reason')}"
        for detail in _details(reports, EventKind.NOT_CAPTURED)
    )
    failures = (
        f"capture failed in {detail.get('model')}: {detail.get('error')}"
        for detail in _details(reports, EventKind.CAPTURE_ERROR)
    )
    return [
        *first_lines(unrecorded, "reasons"),
        *first_lines(hidden, "sites not captured"),
        *first_lines(failures, "failures"),
    ]


def _no_match(detail: dict[str, Any]) -> str:
    """The error for an option that matched nothing."""
    option = "--" + str(detail.get("option")).lstrip("-").replace("_", "-")
    available = shortlist(detail.get("available") or (), _MOST_NAMES)
    return f"{option} {detail.get('pattern')!r} matched nothing. Those that exist: {available}"


def _details(reports: list[Report], kind: str) -> list[dict[str, Any]]:
    return [report.detail for report in reports if report.kind == kind]


def _unique(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(lines))

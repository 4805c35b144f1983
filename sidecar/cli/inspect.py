"""`sidecar inspect`: the findings of a run, or of several side by side, in the terminal."""

import io
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from sidecar.cli import _options
from sidecar.cli._progress import progress_bar

if TYPE_CHECKING:
    from rich.console import RenderableType

    from sidecar.readers import Comparison, Diagnosis, Run

FOUND = 3
"""The exit status of --fail-on. 1 is that of a failure, and 2 that of a wrong command line."""

_FAILING = {"warning": ("fault", "warning"), "fault": ("fault",)}
_REFRESH_SECONDS = 1.0
_PATIENCE = 10  # refreshes to wait for a crashed sidecar, which `sidecar run` restarts


class _View(NamedTuple):
    """The runs at one moment."""

    runs: "list[Run]"
    diagnoses: "list[Diagnosis]"
    data: "Diagnosis | Comparison"
    shown: "RenderableType"


@click.command("inspect", short_help="Say what is wrong with a run's gradients, or compare runs.")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@_options.step
@_options.steps
@click.option(
    "--fail-on",
    type=click.Choice(list(_FAILING)),
    help=f"Exit with status {FOUND} if any run has a finding of this level or worse.",
)
@click.option("--follow", is_flag=True, help="Refresh until the run ends, or until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --follow, one line each.")
@_options.model
@_options.attempt
def command(
    runs: tuple[Path, ...], fail_on: str | None, follow: bool, as_json: bool, **filters: Any
) -> None:
    """Say what is wrong with a run's gradients, and what to change. Or compare runs.

    \b
      sidecar inspect runs/a
      sidecar inspect runs/before runs/after
      sidecar inspect runs/a --fail-on warning
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    from sidecar.readers import open_run

    with progress_bar() as progress:
        view = _look([open_run(path, progress=progress) for path in runs], filters)
    try:
        with _screen(as_json, follow) as show:
            show(view)
            if follow:
                for view in _changes(view, filters):  # noqa: B020
                    show(view)
    except KeyboardInterrupt:
        if not follow:
            raise
    if fail_on:
        _fail_on(fail_on, runs, view.diagnoses)


def _look(runs: "list[Run]", filters: dict[str, Any]) -> _View:
    """Diagnoses the runs. A `Run` keeps its last diagnosis, so each is read once."""
    from sidecar.readers import compare

    if len(runs) == 1:
        diagnosis = runs[0].diagnose(**filters)
        return _View(runs, [diagnosis], diagnosis, runs[0].summary(**filters))
    comparison = compare(*runs, **filters)
    return _View(runs, [run.diagnose(**filters) for run in runs], comparison, comparison)


def _changes(shown: _View, filters: dict[str, Any]) -> Iterator[_View]:
    """The runs again whenever a diagnosis changes, until none is live."""
    states = {diagnosis.state for diagnosis in shown.diagnoses}
    patience = _PATIENCE if "live" in states else 0
    rest = _REFRESH_SECONDS
    while patience and states != {"finished"}:
        time.sleep(rest)
        started = time.monotonic()
        latest = _look([run._later() for run in shown.runs], filters)
        # A long run is slow to read, and training may share this machine: rest most of the time.
        rest = max(_REFRESH_SECONDS, 3 * (time.monotonic() - started))
        states = {diagnosis.state for diagnosis in latest.diagnoses}
        patience = _PATIENCE if "live" in states else patience - 1
        if latest.diagnoses != shown.diagnoses:
            shown = latest
            yield latest


@contextmanager
def _screen(as_json: bool, follow: bool) -> Iterator[Callable[[_View], None]]:
    """Yields the function that shows a view. On a terminal, each replaces the one before."""
    from rich.console import Console, Group
    from rich.live import Live

    console = Console(highlight=False)
    if as_json:
        indent = None if follow else 2
        yield lambda view: click.echo(json.dumps(view.data.to_dict(), indent=indent))
    elif not follow:
        yield lambda view: console.print(view.shown, soft_wrap=True)
    elif console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda view: live.update(view.shown, refresh=True)
    else:
        yield lambda view: console.print(Group(view.shown, ""), soft_wrap=True)


def _fail_on(level: str, paths: Sequence[Path], diagnoses: "Sequence[Diagnosis]") -> None:
    """Exits with `FOUND`, and says why, if a run has a finding of this level or worse."""
    failed = False
    for path, diagnosis in zip(paths, diagnoses, strict=True):
        found = [each for each in diagnosis.findings if each.level in _FAILING[level]]
        if found:
            failed = True
            codes = ", ".join(dict.fromkeys(each.code or each.level for each in found))
            click.echo(f"{click.format_filename(path)} fails --fail-on {level}: {codes}", err=True)
    if failed:
        sys.exit(FOUND)

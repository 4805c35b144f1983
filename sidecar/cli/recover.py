"""`sidecar recover`."""

from pathlib import Path

import click

from sidecar.store.no_pandas import without_pandas
from sidecar.terms.errors import UsageError
from sidecar.terms.words import first_lines


@click.command("recover")
@click.argument("run", type=click.Path(path_type=Path))
@without_pandas()
def command(run: Path) -> None:
    """Finish the files of a run whose sidecar crashed.

    For example: sidecar recover runs/a
    """
    from sidecar.server.start import recover
    from sidecar.store.counts import count_run
    from sidecar.store.snapshot import open_snapshot
    from sidecar.store.verify import missing_files

    before = open_snapshot(run)
    if before.state == "live":
        raise UsageError(f"a sidecar is still writing to {run}. SIGTERM makes it finish the files")
    if missing := missing_files(before):
        lines = "\n  ".join(first_lines(missing, "files"))
        raise UsageError(f"{run} is incomplete, so nothing was changed. Copy it whole:\n  {lines}")
    unreadable = before.journal.torn + before.journal.damaged
    if before.state == "finished" and not unreadable:
        click.echo(f"{run} is already finished: there is nothing to recover")
        return
    recover(run)
    click.echo("Recovered: " + "\n".join(count_run(open_snapshot(run)).lines()))
    if before.journal.damaged:
        click.echo(f"{before.journal.damaged} damaged bytes within the journal were skipped")
    if before.journal.torn:
        click.echo(f"{before.journal.torn} bytes of a torn write at the journal's end were skipped")

"""`sidecar recover`."""

from pathlib import Path

import click

from sidecar.terms.errors import UsageError


@click.command("recover")
@click.argument("run", type=click.Path(path_type=Path))
def command(run: Path) -> None:
    """Finish the files of a run whose sidecar crashed."""
    from sidecar.launch.summary import describe
    from sidecar.server.start import recover
    from sidecar.store.snapshot import open_snapshot
    from sidecar.store.tally import tally

    before = open_snapshot(run)
    if before.state == "live":
        raise UsageError(f"a sidecar is still writing to {run}. SIGTERM makes it finish the files")
    unreadable = before.journal.torn + before.journal.damaged
    if before.state == "finished" and not unreadable:
        click.echo(f"{run} is already finished: there is nothing to recover")
        return
    recover(run)
    click.echo("Recovered: " + "\n".join(describe(tally(open_snapshot(run)), run)))
    if before.journal.damaged:
        click.echo(f"{before.journal.damaged} damaged bytes within the journal were skipped")
    if before.journal.torn:
        click.echo(f"{before.journal.torn} bytes of a torn write at the journal's end were skipped")

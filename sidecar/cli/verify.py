"""`sidecar verify`."""

import shlex
import sys
from pathlib import Path

import click

from sidecar.store.no_pandas import without_pandas
from sidecar.terms.words import counted, printable


@click.command("verify")
@click.argument("run", type=click.Path(path_type=Path))
@without_pandas()
def command(run: Path) -> None:
    """Check that a run is undamaged, with no step lost or doubled.

    Exits with status 1 if anything is wrong. For example: sidecar verify runs/a
    """
    from sidecar.store.counts import count_run
    from sidecar.store.snapshot import open_snapshot
    from sidecar.store.verify import problems

    snapshot = open_snapshot(run)
    files = len(snapshot.checkpoint.files)
    hidden = files < 100 or not sys.stderr.isatty()
    with click.progressbar(
        length=2 * files, label="Checking", hidden=hidden, file=sys.stderr
    ) as bar:
        found = problems(snapshot, lambda: bar.update(1))
    if found:
        click.echo(printable("\n".join(found)))
        raise click.ClickException(f"{run} has {counted(len(found), 'problem')}")
    click.echo(f"OK: {files} files and the journal are intact, and the accounts agree")
    click.echo("\n".join(count_run(snapshot).lines()))
    if snapshot.state == "live":
        click.echo("The run is still being written")
    elif snapshot.state == "copied":
        click.echo("This copy was made before the run had finished. Copy it again for the rest")
    elif snapshot.state == "crashed":
        click.echo(
            f"The run was cut short. Finish it with: sidecar recover {shlex.quote(str(run))}"
        )

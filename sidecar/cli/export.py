"""`sidecar export`: a run as Arrow IPC files, or for TensorBoard."""

import shlex
from pathlib import Path

import click

from sidecar.terms.errors import UsageError

_TABLES = ("stats", "aggregate", "tensors", "steps", "events")


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "kind",
    type=click.Choice(["arrow", "tensorboard"]),
    default="arrow",
    show_default=True,
    help="Arrow IPC files of the tables, or each site's curves for TensorBoard.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new or empty folder.  [default: RUN-arrow or RUN-tensorboard]",
)
@click.option(
    "--table",
    "tables",
    type=click.Choice(_TABLES),
    multiple=True,
    help="Only this table, for Arrow. May be repeated.",
)
@click.option("--sites", metavar="PATTERNS", help="Only these sites, for Arrow.")
@click.option("--signals", metavar="PATTERNS", help="Only these signals, for Arrow.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Only this attempt.")
def command(
    run: Path,
    kind: str,
    output: Path | None,
    tables: tuple[str, ...],
    sites: str | None,
    signals: str | None,
    model: str | None,
    attempt: int | None,
) -> None:
    """Copy a run to Arrow IPC files or to TensorBoard."""
    from sidecar.readers._export import write_arrow
    from sidecar.readers._output import progress_bar, staged
    from sidecar.readers._select import select
    from sidecar.readers._source import Source
    from sidecar.readers._text import counted
    from sidecar.store.snapshot import open_snapshot

    if kind == "tensorboard" and (tables or sites or signals):
        raise click.UsageError("--table, --sites and --signals are for --to arrow")
    snapshot = open_snapshot(run)
    named = run if run.name not in ("", "..") else run.resolve()
    target = output or named.with_name(f"{named.name}-{kind}")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is in the way. Remove it, or choose a new folder with -o")
    where = select(site=sites, signal=signals, model=model, attempt=attempt)
    with staged(target, folder=True) as draft, progress_bar() as progress:
        source = Source(snapshot, progress)
        source.check_names("stats", where)
        if kind == "arrow":
            written, noun = write_arrow(source, where, tables or _TABLES, draft), "row"
        else:
            from sidecar.readers._tensorboard import write_tensorboard

            written, noun = write_tensorboard(source, where, draft), "event"
    for name, count in written.items():
        click.echo(f"Wrote {click.format_filename(target / name)} ({counted(count, noun)})")
    if kind == "tensorboard":
        click.echo(f"Next: tensorboard --logdir {shlex.quote(click.format_filename(target))}")

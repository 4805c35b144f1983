"""`sidecar serve`."""

import shlex
from pathlib import Path

import click

from sidecar.cli._options import checked_option
from sidecar.store.no_pandas import without_pandas
from sidecar.terms.sizes import parse_max_size


@click.command("serve")
@click.option(
    "--out",
    required=True,
    metavar="DIR",
    help="The run's folder. A run that is there is continued.",
)
@click.option("--bind", required=True, metavar="ADDR", help="tcp://HOST:PORT or ipc://PATH.")
@click.option("--key", metavar="FILE", help="From `sidecar keygen`. Needed for TCP.")
@click.option(
    "--max-size",
    metavar="SIZE|none",
    help="Record less often, to stay under it.  [default: the job's]",
)
@without_pandas()
def command(out: str, bind: str, key: str | None, max_size: str | None) -> None:
    """Store the run of a job on several hosts.

    Runs until Ctrl-C or SIGTERM, either of which finishes the files. For example:

    \b
      sidecar serve --out runs/a --bind tcp://0.0.0.0:5555 --key sidecar.key
    """
    if not out:  # an unset shell variable, which Path would take for this folder
        raise click.UsageError("--out is empty. Give a folder, such as runs/a")

    from sidecar.protocol.address import parse_endpoint

    endpoint = parse_endpoint(bind, key, bind=True)
    size = checked_option("--max-size", parse_max_size, max_size)

    from sidecar.server.size_limit import SizeLimit
    from sidecar.server.start import serve
    from sidecar.store.counts import count_run
    from sidecar.store.snapshot import open_snapshot

    def ready(address: str, is_new: bool) -> None:
        click.echo(f"{'Writing' if is_new else 'Continuing'} {out}, listening at {address}")

    path = serve(
        Path(out), endpoint, None if max_size is None else SizeLimit(size, is_fixed=True), ready
    )
    lines = count_run(open_snapshot(path)).lines()
    click.echo("\n".join([*lines, f"next: sidecar inspect {shlex.quote(str(path))}"]))

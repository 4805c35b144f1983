"""The `sidecar` command, and its one error handler.

A command's module imports its heavy libraries inside the command, so that `--help` is instant.
"""

import importlib

import click

from sidecar.native import statistics_in_use
from sidecar.terms.errors import UsageError
from sidecar.terms.words import printable

_COMMANDS = (
    "run",
    "serve",
    "control",
    "inspect",
    "report",
    "export",
    "verify",
    "recover",
    "keygen",
)


class _Commands(click.Group):
    """Imports each command when it is used, and prints a user's mistake without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"sidecar.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on `sidecar inspect RUN | head`
        except (UsageError, OSError) as error:  # anything else is a bug, and keeps its traceback
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    package_name="grad-sidecar",
    message=f"%(prog)s, version %(version)s\nstatistics: {statistics_in_use()}",
)
def main() -> None:
    """See the gradient at every timestep of a recurrent PyTorch model.

    Record a training, and then ask what went wrong:

    \b
      sidecar run --out runs/a -- python train.py
      sidecar inspect runs/a
    """

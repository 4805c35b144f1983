"""`sidecar run`: a sidecar, the user's command beside it, and a summary."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sidecar.client import identity
from sidecar.client.link import check_job_name
from sidecar.client.local import SUPERVISED, plan_start
from sidecar.launch import summary
from sidecar.launch.job import Job
from sidecar.launch.reports import read_reports, reports_file
from sidecar.launch.signals import SignalRelay
from sidecar.launch.supervisor import Supervisor, new_folder
from sidecar.protocol import descriptors, folder, settings
from sidecar.protocol.address import parse_endpoint
from sidecar.protocol.launch import REPORTS, VARIABLE, Launch
from sidecar.server import rings
from sidecar.store.no_pandas import without_pandas
from sidecar.terms.errors import UsageError


@without_pandas()
def run(launch: Launch, command: Sequence[str]) -> int:
    """Runs a command with a sidecar, prints a summary, and returns the exit status.

    That is the command's own, unless it is 0 and an option had no effect. Raises UsageError or
    OSError only before the command starts.
    """
    _check_command(command)
    check_job_name(launch.destination.job)
    settings.check_all()
    descriptors.check_free(descriptors.FOR_LINK)
    task = identity.scheduler_task()
    where, supervisor, first_attempt = launch.destination, None, 0
    if where.connect is not None:
        address = parse_endpoint(where.connect, where.key).address
        where = replace(where, connect=address, key=where.key and os.path.abspath(where.key))
    elif where.out is not None and task is not None and task.shares_host:
        # `mpirun sidecar run`: no one launcher can own the sidecar, so the first rank starts it.
        path = Path(where.out)
        folder.make_writable(path)
        plan_start(path, where, resume="--resume")  # raises now what a rank could only warn of
        where = replace(where, out=str(path.resolve()))
    else:
        path = new_folder() if where.out is None else Path(where.out)
        supervisor = Supervisor(path, command, where.job, where.resume)
        where = replace(where, out=str(path.resolve()))

    with reports_file() as reports, contextlib.closing(SignalRelay(reports)) as relay:
        failure = None
        try:
            if supervisor is not None and supervisor.resumed:
                first_attempt = summary.next_attempt(supervisor.path)
            environment = _environment(replace(launch, destination=where), reports)
            environment[SUPERVISED] = supervisor.run_id if supervisor else ""
            status = Job(where, supervisor, relay, reports).run(command, environment)
        finally:
            try:
                if supervisor is not None:
                    supervisor.finish()
                for name in rings.names():
                    rings.sweep(name)
            except (UsageError, OSError) as error:
                failure = str(error)
        reported = read_reports(reports)
    mistakes = summary.mistakes(reported, launch.clamps, status)
    if supervisor is not None and supervisor.is_lost:
        summary.show_loss(reported, str(where.out), mistakes)
    else:
        run_path = supervisor.path if supervisor else None
        summary.show(reported, where, run_path, first_attempt, status, mistakes, failure)
    return status or int(bool(mistakes))


def _check_command(command: Sequence[str]) -> None:
    """Raises UsageError, with the likely fix, if the command cannot be run."""
    if shutil.which(command[0]) is not None:
        return
    if not os.path.exists(command[0]):
        _check_not_shell_text(command)
    if command[0].endswith(".py"):
        raise UsageError(f"{command[0]} is not a command. Write `-- python {command[0]}`")
    if os.sep in command[0] and os.path.exists(command[0]):
        raise UsageError(f"{command[0]} is not executable. Put its interpreter before it")
    raise UsageError(f"command not found: {command[0]}. Is the right environment active?")


def _check_not_shell_text(command: Sequence[str]) -> None:
    """Raises UsageError if the first word is one that only a shell could run."""
    first, text = command[0], " ".join(command)
    sets_variable, has_words = re.match(r"\w+=", first), len(first.split()) > 1
    if has_words and (sets_variable or re.search(r"[|&;<>$`\n]", first)):
        raise UsageError(f"{first!r} needs a shell. Write `-- sh -c {shlex.quote(text)}`")
    if has_words:
        raise UsageError(f"the command was given as one word. Leave the quotes out: `-- {text}`")
    if sets_variable:
        raise UsageError(f"{first} is not a command. Put it before `sidecar run`")


def _environment(launch: Launch, reports: str) -> dict[str, str]:
    """Our environment, plus what makes the command's Python processes record."""
    paths = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
    try:
        options = msgspec.json.encode(launch).decode()
    except UnicodeError:
        raise UsageError("a path or name in the options is not valid UTF-8") from None
    path = os.pathsep.join(filter(None, paths))
    return {**os.environ, "PYTHONPATH": path, VARIABLE: options, REPORTS: reports}

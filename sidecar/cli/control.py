"""`sidecar control`: changes a running job's settings, by request and answer files in its run."""

import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from sidecar.cli._options import checked_option
from sidecar.protocol.control import ANSWER, REQUEST, ControlAnswer, ControlRequest
from sidecar.protocol.folder import JOURNAL, read_manifest
from sidecar.protocol.notes import MAX_NAME, MAX_STRIDE
from sidecar.store.journal import read_journal
from sidecar.terms.errors import UsageError
from sidecar.terms.signals import parse_signals
from sidecar.terms.sizes import size_text
from sidecar.terms.words import printable, shortlist

# Seconds for the sidecar to pick up a request (long enough for it to restart), and to answer it.
_TAKE_WAIT, _ANSWER_WAIT = 6.0, 20.0


@click.command("control", short_help="Change what a running job records.")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--every", type=click.IntRange(1, MAX_STRIDE), metavar="N", help="Store every Nth step."
)
@click.option("--signals", multiple=True, metavar="S,...", help="As for `sidecar run`.")
@click.option("--tensors/--no-tensors", default=None, help="Store full gradients, or not.")
@click.option(
    "--trace-next",
    type=click.IntRange(1, MAX_STRIDE),
    metavar="N",
    help="Check every operation of N steps, to name the line that makes a NaN. Slow.",
)
@click.option(
    "--pause/--resume", "paused", default=None, help="Store only the loss and incidents, or go on."
)
def command(run: Path, signals: tuple[str, ...], **options: Any) -> None:
    """Change what a running job records, from one step on all its ranks.

    With no option, show the present settings. For example:

    \b
      sidecar control runs/a --every 1 --signals state,gates
    """
    if signals:
        options["signals"] = checked_option("--signals", _parse_signals, signals)
    request = ControlRequest(**options)
    if read_manifest(run).get("settings", {}).get("incidents") == "off" and request.trace_next:
        raise UsageError("--trace-next needs incidents, and this job has --incidents off")
    answer = _ask(run, request)
    settings, is_change = answer.settings, request != ControlRequest()
    words = [
        f"--every {settings.every}",
        f"--signals {','.join(settings.signals)}",
        "--tensors" if settings.tensors else "--no-tensors",
        f"--max-size {size_text(answer.max_size).replace(' ', '') if answer.max_size else 'none'}",
    ]
    if request.trace_next:
        words.append(f"--trace-next {request.trace_next}")
    line = ("paused, with " if settings.paused else "") + " ".join(words)
    if is_change:
        steps = [f"{step} of {model}" for model, step in answer.first_steps.items()]
        line = f"From step {shortlist(steps, 8)}: {line}"
    click.echo(printable(line))
    if is_change and answer.late_ranks:
        ranks = shortlist(answer.late_ranks, 12)
        click.echo(f"These ranks were not reached in time, and change when they are: {ranks}")


def _parse_signals(texts: tuple[str, ...]) -> tuple[str, ...]:
    if len(text := ",".join(texts)) > MAX_NAME:
        raise UsageError(f"they take more than {MAX_NAME} characters. Use a pattern, as 'gate.*'")
    return parse_signals(text)


def _ask(run: Path, request: ControlRequest) -> ControlAnswer:
    """Leaves the request for the run's sidecar, and waits for the answer."""
    gone = f"no running job records to {run}, so nothing was changed"
    if read_journal(run)[0].finished:
        raise UsageError(f"{gone}: the run has finished")
    folder, name = (run / JOURNAL).parent, secrets.token_hex(8)
    if folder.stat().st_uid != os.getuid():
        raise UsageError(f"{run} is another user's. Only its owner can control it")
    draft, asked, answered = (folder / (start + name) for start in ("draft-", REQUEST, ANSWER))
    try:
        draft.write_bytes(msgspec.json.encode(request))
        draft.rename(asked)
        _wait_until(lambda: asked.name not in os.listdir(folder), _TAKE_WAIT)
    finally:
        draft.unlink(missing_ok=True)
        is_withdrawn = _remove(asked)  # either we remove it, or the sidecar did
    if is_withdrawn:
        raise UsageError(f"{gone}. The job has ended, lost its sidecar, or only just begun")
    # Use `listdir`, not `exists`, because NFS caches failed lookups for a while.
    if not _wait_until(lambda: answered.name in os.listdir(folder), _ANSWER_WAIT):
        raise UsageError(
            "the job or its sidecar ended before it answered. Ask again, with no option"
        )
    answer = msgspec.json.decode(answered.read_bytes(), type=ControlAnswer)
    answered.unlink()
    return answer


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_true


def _remove(file: Path) -> bool:
    try:
        file.unlink()
    except FileNotFoundError:
        return False
    return True

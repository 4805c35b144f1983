"""What the reading commands share: progress, and output that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from sidecar.readers import _source
from sidecar.terms.errors import UsageError


@contextmanager
def progress_bar() -> Iterator[_source.Progress]:
    """A bar on stderr, if that is a terminal. It leaves nothing behind."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    hidden = not console.is_interactive
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("Opening the run", total=1)
        yield lambda label, done: bar.update(task, description=label, completed=done)


@contextmanager
def staged(target: Path, folder: bool = False) -> Iterator[Path]:
    """A new file or folder, which becomes `target` if the block succeeds."""
    final = target.resolve()
    # An empty folder is filled and not replaced: it may be a mount, or someone's working folder.
    home = final if folder and final.is_dir() else final.parent
    draft = home / f".sidecar-{secrets.token_hex(4)}.partial"
    try:
        home.mkdir(parents=True, exist_ok=True)
        draft.mkdir() if folder else draft.touch()
    except OSError as error:
        raise UsageError(
            f"cannot write {target}: {error.strerror}. Choose another place with -o"
        ) from None
    try:
        yield draft
        if home != final:
            os.replace(draft, final)
        else:
            for made in list(draft.iterdir()):
                made.rename(final / made.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True) if folder else draft.unlink(missing_ok=True)

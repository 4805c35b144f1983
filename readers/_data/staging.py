"""Output that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sidecar.terms.errors import UsageError


@contextmanager
def staged(target: Path, folder: bool = False) -> Iterator[Path]:
    """A new file or folder, which becomes `target` if the block succeeds."""
    final = target.resolve()
    # An empty folder is filled and not replaced: it may be a mount, or someone's working folder.
    home = final if folder and final.is_dir() else final.parent
    draft = home / f".sidecar-{secrets.token_hex(4)}.partial"
    try:
        home.mkdir(parents=True, exist_ok=True)
        if folder:
            draft.mkdir()
        else:
            draft.touch()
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
        if folder:
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)

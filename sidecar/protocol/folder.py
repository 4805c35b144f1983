"""What both a rank and the store must know about a run's folder: its manifest and its lock."""

import contextlib
import errno
import json
import os
from pathlib import Path
from typing import Any

import msgspec

from sidecar.terms.errors import UsageError
from sidecar.terms.masking import mask_command

MANIFEST = "run.json"
JOURNAL = "journal/log"
LOCK = "journal/lock"
_STALE_RETRIES = 10


class _StartedBy(msgspec.Struct):
    host: str = ""
    process: str = ""


class _Manifest(msgspec.Struct):
    """The types of the fields that are read from run.json."""

    id: str = ""
    created: str = ""
    job: str | None = None
    command: list[str] | None = None
    settings: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    rules: list[Any] | dict[str, Any] | None = None
    started_by: _StartedBy | None = None


class _Signature(msgspec.Struct):
    """What a sidecar writes into its lock. A copy of that file has another inode."""

    inode: int
    path: str


def read_manifest(path: Path) -> dict[str, Any]:
    """The contents of run.json, with secrets masked. Raises UsageError for what is no run."""
    check_utf8(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give the folder that was passed as --out")
    if not (path / MANIFEST).is_file():
        inside = sorted(found.parent for found in path.glob(f"*/{MANIFEST}"))
        beside = [path.parent] if (path.parent / MANIFEST).is_file() else []
        near = inside or beside
        hint = f"Did you mean {near[-1]}?" if near else "Give the folder that was passed as --out"
        raise UsageError(f"{path} is not a run: it has no {MANIFEST}. {hint}")
    try:
        manifest = json.loads(read_replaced(path / MANIFEST))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path / MANIFEST} is damaged: {error}") from None
    if not isinstance(manifest, dict) or type(manifest.get("format_version")) is not int:
        raise UsageError(f"{path} is not a run: its {MANIFEST} has no format_version")
    try:
        msgspec.convert(manifest, _Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path / MANIFEST} is damaged: {error}") from None
    if manifest.get("command"):  # formats 1 and 2 stored it as it was typed
        manifest["command"] = mask_command(manifest["command"])
    return manifest


def read_replaced(file: Path) -> bytes:
    """Reads a file that the sidecar replaces now and then.

    If that happens during the read, NFS gives ESTALE. Opening it again finds the new file.
    """
    for _ in range(_STALE_RETRIES):
        try:
            return file.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return file.read_bytes()


def run_id(path: Path) -> str:
    """The id in a run's manifest."""
    found: str | None = read_manifest(path).get("id")
    if not found:
        raise UsageError(f"{path / MANIFEST} is damaged: it has no `id`")
    return found


def check_utf8(path: Path) -> None:
    """Raises UsageError for a path with stray bytes, which neither pyarrow nor ZeroMQ can open."""
    try:
        str(path).encode()
    except UnicodeError:
        raise UsageError(f"the path {str(path)!a} is not valid UTF-8. Use another name") from None


def is_live(path: Path) -> bool:
    """Whether a sidecar holds the folder now."""
    try:
        import fcntl
    except ImportError:  # Windows, where runs are read but never written
        return False
    try:
        descriptor = os.open(path / LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        # Explicitly: a fork at this moment would keep the lock past our close.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def sign_lock(path: Path) -> None:
    """Notes where a run is being written, so that a copy of it can be told from a crash."""
    with contextlib.suppress(OSError, UnicodeError), (path / LOCK).open("rb+") as lock:
        lock.write(
            msgspec.json.encode(_Signature(os.fstat(lock.fileno()).st_ino, str(path.resolve())))
        )
        lock.truncate()


def copied_from(path: Path) -> Path | None:
    """Where the run was being written, if this folder is a copy of that one."""
    try:
        signature = msgspec.json.decode((path / LOCK).read_bytes(), type=_Signature)
        is_same = signature.inode == (path / LOCK).stat().st_ino
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None
    # Some network filesystems number their files anew on each host.
    return None if is_same or signature.path == str(path.resolve()) else Path(signature.path)


def current_path(descriptor: int, path: Path) -> Path | None:
    """Where a folder that was opened as `path` is now, or None if it cannot be found."""
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return path
    with contextlib.suppress(OSError):
        moved = Path(f"/proc/self/fd/{descriptor}").readlink()
        if os.path.samestat(os.fstat(descriptor), moved.stat()):
            return moved
    return None


def make_writable(path: Path) -> None:
    """Creates the folder if need be. Raises OSError, with the fix, if it cannot be written."""
    check_utf8(path.absolute())
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(f"cannot write a run to {path}: {cause}. Choose another folder") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise PermissionError(
            f"cannot write a run to {path}: it is not writable. Choose another folder"
        )


def check_job(path: Path, job: str | None) -> None:
    """Raises UsageError if a job that was named is not the one that the run holds."""
    held = read_manifest(path).get("job")
    if job is not None and held is not None and job != held:
        raise UsageError(
            f"{path} holds another run, of job {held!r} and not {job!r}. "
            "Use that job's name to continue it, or choose another folder"
        )

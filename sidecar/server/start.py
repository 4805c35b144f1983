"""The ways to put a sidecar to work on a folder."""

import ctypes
import resource
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from sidecar.protocol import descriptors, folder, settings
from sidecar.protocol.address import Endpoint, private_endpoint
from sidecar.protocol.launch import SidecarConfig
from sidecar.server.receiver import Receiver
from sidecar.server.server import Server
from sidecar.server.size_limit import SizeLimit
from sidecar.server.streams import MAX_STREAMS
from sidecar.store.manifest import read_manifest
from sidecar.store.writer import Writer
from sidecar.terms.errors import UsageError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def serve(
    path: Path, endpoint: Endpoint, limit: SizeLimit | None, ready: Callable[[str, bool], None]
) -> Path:
    """`sidecar serve`. Calls `ready` with the address, and whether the run is new.

    Returns the run's folder, which the user may have moved.
    """
    settings.check_all()
    signals = prepare_process()
    # Bound first, so that a wrong address leaves no folder behind.
    with closing(Receiver(endpoint)) as receiver, closing(Writer(path)) as writer:
        folder.sign_lock(path)
        if writer.manifest.get("started_by"):
            writer.update_manifest(started_by=None)
        server = Server(
            writer, receiver.endpoint, receiver, private=False, resume=False, limit=limit
        )
        ready(receiver.endpoint.address, writer.is_new)
        return server.run(signals)


def serve_privately(
    path: Path,
    config: SidecarConfig,
    ready: Callable[[], None],
    signals: list[int],
    is_launcher_gone: Callable[[], bool],
) -> None:
    """The sidecar that `sidecar run` or `watch(out=...)` starts."""
    if config.run_id is not None and read_manifest(path).get("id") != config.run_id:
        raise UsageError(f"{path} holds another run now")
    with closing(Writer(path, config.manifest)) as writer:
        if not (writer.is_new or config.resume or config.run_id):
            raise UsageError(f"{path} already holds a run. Choose another folder")
        folder.sign_lock(path)
        writer.update_manifest(**config.manifest)
        endpoint = private_endpoint(path, writer.manifest["id"])
        with closing(Receiver(endpoint)) as receiver:
            server = Server(writer, endpoint, receiver, private=True, resume=config.resume)
            ready()
            server.run(signals, is_launcher_gone)


def recover(path: Path) -> None:
    """Finishes a run whose sidecar is gone, with what its ranks' rings on this host still hold."""
    endpoint = private_endpoint(path, read_manifest(path)["id"])
    with closing(Writer(path)) as writer:
        Path(endpoint.address.removeprefix("ipc://")).unlink(missing_ok=True)
        Server(writer, endpoint, None, private=True, resume=False).finish()


def prepare_process() -> list[int]:
    """Tunes this process to be a sidecar. Returns a list that gets the signals which stop it."""
    # glibc would hand every freed batch back to the kernel, and fault it in again for the next.
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    count = 4 * MAX_STREAMS  # each has a connection, a ring and a mapping of its header
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    descriptors.check_free(descriptors.FOR_SIDECAR)
    caught: list[int] = []
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *(() if is_nohup else [signal.SIGHUP])):
        signal.signal(number, lambda number, _: caught.append(number))
    return caught

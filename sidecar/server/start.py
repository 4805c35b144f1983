"""The ways to put a sidecar to work on a folder."""

import contextlib
import ctypes
import resource
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from sidecar.protocol import descriptors, folder, settings
from sidecar.protocol.address import Endpoint, private_endpoint
from sidecar.protocol.launch import Start
from sidecar.server.receiver import Receiver
from sidecar.server.server import Server
from sidecar.server.streams import MAX_STREAMS
from sidecar.store.manifest import read_manifest
from sidecar.store.writer import Writer
from sidecar.terms.errors import UsageError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def serve(path: Path, endpoint: Endpoint, ready: Callable[[str, bool], None]) -> Path:
    """`sidecar serve`. Calls `ready` with the address, and whether the run is new.

    Returns the run's folder, which the user may have moved.
    """
    settings.check_all()
    _tune_process()
    # Bound first, so that a wrong address leaves no folder behind.
    with (
        _stop_on_signals() as attach,
        contextlib.closing(Receiver(endpoint)) as receiver,
        contextlib.closing(Writer(path)) as writer,
    ):
        folder.sign_lock(path)
        if writer.manifest.get("started_by"):
            writer.describe(started_by=None)
        server = attach(Server(writer, receiver.endpoint, receiver, private=False, resume=False))
        ready(receiver.endpoint.address, writer.is_new)
        server.run()
    return server.path


def serve_privately(
    path: Path, start: Start, ready: Callable[[], None], is_unattended: Callable[[], bool]
) -> None:
    """The sidecar that `sidecar run` or `watch(out=...)` starts."""
    if start.run_id is not None and read_manifest(path).get("id") != start.run_id:
        raise UsageError(f"{path} holds another run now")
    _tune_process()
    with _stop_on_signals() as attach, contextlib.closing(Writer(path, start.manifest)) as writer:
        if not (writer.is_new or start.resume or start.run_id):
            raise UsageError(f"{path} already holds a run. Choose another folder")
        folder.sign_lock(path)
        writer.describe(**start.manifest)
        endpoint = private_endpoint(path, writer.manifest["id"])
        with contextlib.closing(Receiver(endpoint)) as receiver:
            server = attach(Server(writer, endpoint, receiver, private=True, resume=start.resume))
            ready()
            server.run(is_unattended)


def recover(path: Path) -> None:
    """Finishes a run whose sidecar is gone, with what its ranks' rings on this host still hold."""
    endpoint = private_endpoint(path, read_manifest(path)["id"])
    with contextlib.closing(Writer(path)) as writer:
        Path(endpoint.address.removeprefix("ipc://")).unlink(missing_ok=True)
        Server(writer, endpoint, None, private=True, resume=False).finish()


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[Callable[[Server], Server]]:
    """Yields a function that makes a server stop on a signal, even one that came before it."""
    servers: list[Server] = []
    caught: list[int] = []

    def stop(number: int, _: object) -> None:
        caught.append(number)
        for server in servers:
            server.stop(number)

    def attach(server: Server) -> Server:
        servers.append(server)
        for number in caught:
            server.stop(number)
        return server

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield attach
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _tune_process() -> None:
    """Sets the allocator's thresholds, and raises the limit of open files or refuses it."""
    # glibc would hand every freed batch back to the kernel, and fault it in again for the next.
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    count = 4 * MAX_STREAMS  # each has a connection, a ring and a mapping of its header
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    descriptors.check_free(descriptors.FOR_SIDECAR)

"""The sidecar's socket: who may connect, and what they may send."""

import contextlib
import os
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path

import zmq
from zmq.utils import z85

from sidecar.protocol import messages
from sidecar.protocol.address import Endpoint
from sidecar.protocol.messages import Refusal, Status, ToSidecar
from sidecar.protocol.notes import ProtocolError
from sidecar.terms.reasons import RefusalReason

_LARGEST_FRAME = 16 << 20  # ZeroMQ cuts the connection at a larger one, before it allocates
_QUEUED_PER_RANK = 4  # beyond these, TCP holds the rank back
_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Receiver:
    """A ROUTER socket that admits the ranks with the right key, and decodes their messages."""

    def __init__(self, endpoint: Endpoint) -> None:
        """Binds. Raises OSError, with the fix, if it cannot."""
        self._key = endpoint.key
        self._file: Path | None = None
        self._context = zmq.Context()
        self._socket = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = _LARGEST_FRAME
        router.rcvhwm = _QUEUED_PER_RANK
        router.sndhwm = 64
        router.backlog = 1024
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 60
        router.ipv6 = "[" in endpoint.address
        # Without an answer to ZAP, CURVE admits any client that knows the sidecar's public key.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        if self._key is not None:
            router.curve_secretkey = self._key.server_secret.encode()
            router.curve_server = True
        self._monitor = router.get_monitor_socket(_FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._admitted = 0
        self._routes: set[bytes] = set()
        self._poller = zmq.Poller()
        for each in (router, self._zap, self._monitor):
            self._poller.register(each, zmq.POLLIN)
        try:
            self._bind(endpoint.address)
        except (zmq.ZMQError, OSError) as error:
            self.close()
            cause = error.strerror or str(error)
            raise OSError(
                f"cannot listen at {endpoint.address}: {cause}. Choose another address"
            ) from None
        self.endpoint = endpoint._replace(address=router.get_string(zmq.LAST_ENDPOINT))

    def wait(self, seconds: float, refuse: Callable[[ProtocolError], None]) -> None:
        """Waits until a message may be there. Checks keys, and gives failed ones to `refuse`."""
        ready = dict(self._poller.poll(max(0, round(1000 * seconds))))
        while self._zap in ready and self._zap.poll(0):
            request = self._zap.recv_multipart()
            known = self._key is not None and request[6:] == [z85.decode(self._key.client_public)]
            self._zap.send_multipart([*request[:2], b"200" if known else b"400", b"", b"", b""])
        while self._monitor in ready and self._monitor.poll(0):
            # An event begins with its number. zmq.utils.monitor would import asyncio to read it.
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._admitted += 1
            else:
                refuse(
                    ProtocolError(
                        "a wrong or missing key, or a peer that left", RefusalReason.HANDSHAKE
                    )
                )

    def receive(self) -> tuple[bytes, ToSidecar] | None:
        """The next message and its sender, or None. Raises ProtocolError for a bad one."""
        try:
            route = self._socket.recv(zmq.NOBLOCK)
        except zmq.Again:
            return None
        frame = self._socket.recv(copy=False)
        self._routes.add(route)
        if frame.more:
            while self._socket.recv(copy=False).more:
                pass
            raise ProtocolError("a message of several frames")
        try:
            return route, messages.decode_request(frame.bytes)
        except ProtocolError as error:
            if error.kind == RefusalReason.VERSION:
                self.send(route, Refusal(str(error)))
            raise

    def send(self, route: bytes, reply: Status | Refusal) -> None:
        self._socket.send(route, zmq.SNDMORE)  # a ROUTER never blocks; it drops
        self._socket.send(messages.encode(reply))

    def silent_connections(self) -> int:
        """Counts connections that delivered no message, as when ZeroMQ cut one for its size."""
        return max(0, self._admitted - len(self._routes))

    def unlink(self) -> None:
        """Frees the address for the next sidecar. Those who are connected stay so."""
        if self._file is not None:
            self._file.unlink(missing_ok=True)
            self._file = None

    def close(self) -> None:
        self.unlink()
        self._socket.disable_monitor()
        self._context.destroy(linger=500)

    def _bind(self, address: str) -> None:
        """Binds to a TCP address, or to a socket file that only this user can open."""
        if address.startswith("tcp://"):
            host, _, port = address.removeprefix("tcp://").rpartition(":")
            with contextlib.suppress(OSError, UnicodeError):  # "*" and "eth0" are ZeroMQ's to read
                if host[0].isalnum():
                    host = socket.gethostbyname(host)
            self._socket.bind(f"tcp://{host}:{port}")
            return
        file = Path(address.removeprefix("ipc://"))
        _check_free(file)
        mask = os.umask(0o177)
        try:
            self._socket.bind(address)
        finally:
            os.umask(mask)
        self._file = file


def _check_free(file: Path) -> None:
    """Raises OSError if the path is in use. ZeroMQ would delete whatever is there."""
    if not os.path.lexists(file):
        return
    if not stat.S_ISSOCK(file.lstat().st_mode):
        raise OSError("a file that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        with contextlib.suppress(ConnectionRefusedError):
            probe.connect(str(file))
            raise OSError("another process is listening there")

"""The thread that owns a link's socket.

It sleeps in `poll`, without the GIL. While the sidecar reads the ring itself, it wakes once a
second to say Hello. Otherwise it also sends the ring's contents, a chunk at a time.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable

import zmq

from sidecar.client.live_settings import SettingsByStep
from sidecar.client.ring_writer import RingWriter
from sidecar.protocol import messages, notes
from sidecar.protocol.address import Endpoint
from sidecar.protocol.messages import CHUNK, HEARTBEAT, Frames, Hello, Part, Refusal, Status
from sidecar.protocol.notes import ProtocolError

_QUIET = 3 * HEARTBEAT
_RECONNECT = 10.0  # TCP backs off for minutes in a partition; a new connection does not
_LONGEST_SLEEP = 0.25
_QUEUED_MESSAGES = 64
_FRAMES_BYTES = 16 << 10
_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_FAILURES_TO_BLAME_KEY = 3  # a single one may be a sidecar that died as we connected


def new_socket(context: "zmq.Context[zmq.Socket[bytes]]", endpoint: Endpoint) -> zmq.Socket[bytes]:
    """A socket that is ready to connect to a sidecar."""
    socket = context.socket(zmq.DEALER)
    socket.linger = 0
    socket.sndhwm = _QUEUED_MESSAGES
    socket.maxmsgsize = messages.MAX_MESSAGE
    socket.ipv6 = "[" in endpoint.address
    if key := endpoint.key:
        socket.curve_serverkey = key.server_public.encode()
        socket.curve_publickey = key.client_public.encode()
        socket.curve_secretkey = key.client_secret.encode()
    return socket


class SenderThread:
    """Sends heartbeats and notes to the sidecar, and applies its acknowledgements to the ring."""

    def __init__(
        self,
        endpoint: Endpoint,
        ring_writer: RingWriter,
        settings: SettingsByStep,
        warn: Callable[[str, str], None],
        on_beat: Callable[[bool], None],
    ) -> None:
        """`on_beat` is called every second, with whether the last Hello was answered."""
        self.mapped = False
        self.refusal: str | None = None
        """Why nothing will ever be stored."""
        self.progress = time.monotonic()
        """When the sidecar last took something."""
        self._endpoint, self._ring_writer, self._settings = endpoint, ring_writer, settings
        self._warn, self._on_beat = warn, on_beat
        self._status: Status | None = None
        self._heard = self._connected = time.monotonic()
        self._answered = True
        self._failures = 0
        self._cursor = (0, 0)  # the position and offset to send next
        self._serial = 0
        self._cursor_at_hello: dict[int, tuple[int, int]] = {}
        self._hello_due = self._urgent = self._stopping = False
        # Not an Event, whose lock a signal handler that closes the link could find taken.
        self._replies: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._context = zmq.Context()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._connect()
        self._thread = threading.Thread(target=self._run, name="grad-sidecar", daemon=True)
        self._thread.start()

    def wake(self, urgent: bool = False) -> None:
        """Makes the thread send what is due. With `urgent`, it also asks for a commit."""
        self._urgent |= urgent
        if not self._stopping:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"!")

    def sleep(self, started: float) -> None:
        """Sleeps until the sidecar answers, or for a time that grows as a wait goes on.

        Many ranks that poll eagerly starve the sidecar that they wait for.
        """
        with contextlib.suppress(queue.Empty):
            self._replies.get(timeout=min(0.001 + (time.monotonic() - started) / 8, _LONGEST_SLEEP))

    def stop(self) -> bool:
        """Ends the thread. Returns whether it ended in time, and so no longer reads the ring."""
        self._stopping = True
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"!")
        self._thread.join(5)
        if self._thread.is_alive():
            return False
        os.close(self._wake_reader)
        os.close(self._wake_writer)
        return True

    def why_stuck(self) -> str:
        """Why records are not being acknowledged, as far as this end can tell."""
        sidecar = f"the sidecar at {self._endpoint.address}"
        if self.refusal is not None:
            return self.refusal
        if self._failures >= _FAILURES_TO_BLAME_KEY:
            fix = "Give both ends the same key file" if self._endpoint.key else "Give its key"
            return f"{sidecar} turned the connection down: the key is wrong or missing. {fix}"
        if self._status is None or time.monotonic() - self._heard > _QUIET:
            return f"{sidecar} does not answer"
        if self._status.write_error:
            return f"{sidecar} cannot write: {self._status.write_error}"
        return f"{sidecar} is not keeping up"

    def _connect(self) -> None:
        socket = self._socket = new_socket(self._context, self._endpoint)
        self._monitor = socket.get_monitor_socket(_FAILED, f"inproc://monitor-{self._serial}")
        socket.connect(self._endpoint.address)
        self._serial += 1
        self._connected, self._status, self._hello_due = time.monotonic(), None, True

    def _run(self) -> None:
        try:
            next_beat = time.monotonic() + HEARTBEAT
            while not self._stopping:
                if time.monotonic() >= next_beat:
                    self._beat()
                    next_beat = time.monotonic() + HEARTBEAT
                self._wait(next_beat - time.monotonic(), blocked=not self._send())
        except Exception as error:  # training must go on, whatever went wrong here
            self._refuse(f"the link to the sidecar failed: {error!r}")
        finally:
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disable_monitor()
            self._context.destroy(linger=0)

    def _beat(self) -> None:
        """Once a second: schedules a Hello, and reconnects after a long silence."""
        self._ring_writer.beat()
        self._ring_writer.forget_outside()
        if self.refusal is not None:
            return
        self._on_beat(self._answered)
        self._answered, self._hello_due = False, True
        silence = time.monotonic() - max(self._heard, self._connected)
        # After some failed handshakes ZeroMQ never tries again by itself.
        if silence > (HEARTBEAT / 2 if self._failures else _RECONNECT):
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close()
            self._connect()

    def _wait(self, seconds: float, blocked: bool) -> None:
        """Sleeps until there is a reply, a wake-up or, if `blocked`, room in the socket's queue."""
        if self._ring_writer.outside and self.mapped and time.monotonic() - self._heard < _QUIET:
            seconds = min(seconds, 0.02)  # poll the ring: a large record goes when it is next
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN | (zmq.POLLOUT if blocked else 0))
        poller.register(self._monitor, zmq.POLLIN)
        poller.register(self._wake_reader, zmq.POLLIN)
        ready = dict(poller.poll(max(1, round(1000 * seconds))))
        if self._wake_reader in ready:
            os.read(self._wake_reader, 4096)
        if self._monitor in ready:
            self._monitor.recv_multipart()
            self._failures += 1
            if self._failures == _FAILURES_TO_BLAME_KEY:
                self._warn("key", self.why_stuck())
        with contextlib.suppress(zmq.Again):
            while ready.get(self._socket, 0) & zmq.POLLIN:
                self._receive(self._socket.recv(zmq.NOBLOCK))

    def _receive(self, data: bytes) -> None:
        """Applies a reply: frees what is durable, and goes back to resend what was lost."""
        try:
            reply = messages.decode_reply(data)
        except ProtocolError as error:
            reply = Refusal(str(error))
        if isinstance(reply, Refusal):
            self._refuse(f"the sidecar at {self._endpoint.address} refused: {reply.reason}")
            return
        wanted, before = (reply.position, reply.offset), self._status
        self._heard, self._answered, self._failures = time.monotonic(), True, 0
        if before is not None and wanted > (before.position, before.offset):
            self.progress = self._heard
        # Messages keep their order, so what was sent before that Hello and is not there is lost.
        marks = self._cursor_at_hello
        lost = wanted < marks.get(reply.serial, wanted)
        self._cursor_at_hello = {serial: marks[serial] for serial in marks if serial > reply.serial}
        if before is None or lost or wanted > self._cursor:
            self._cursor = wanted
            self._cursor_at_hello.clear()
        self._status, self.mapped = reply, reply.mapped
        if reply.changes:
            self._settings.receive(reply.changes)
            self._hello_due = True  # to confirm it
        if not reply.mapped:
            self._ring_writer.acknowledge(reply.acked)
        if self._replies.empty():
            self._replies.put(None)

    def _refuse(self, reason: str) -> None:
        """Stops sending for good, and tells the user why."""
        self.refusal = self.refusal or reason
        self._warn("refused", f"{reason}. Training goes on, unrecorded")

    def _send(self) -> bool:
        """Sends what is due. Returns False if the socket's queue filled up first."""
        if self.refusal is not None:
            return True
        try:
            if self._hello_due or self._urgent:
                self._send_hello()
            self._send_parts()
        except zmq.Again:
            return False
        return True

    def _send_hello(self) -> None:
        """Sends a few parts, and then a Hello.

        An urgent Hello must follow the parts that it is about, but not wait behind a full queue.
        """
        # Cleared first: a rank that asks again from here on needs another Hello.
        urgent, self._urgent = self._urgent, False
        try:
            self._send_parts(limit=4)
            self._serial += 1
            live = self._settings
            hello = Hello(
                self._ring_writer.secret,
                self._serial,
                self._ring_writer.acked,
                urgent,
                live.progress(),
                live.serial,
                live.was_late,
            )
            self._socket.send(messages.encode(hello), zmq.NOBLOCK)
        except zmq.Again:
            self._urgent |= urgent
            raise
        self._hello_due = False
        self._cursor_at_hello[self._serial] = self._cursor
        if len(self._cursor_at_hello) > _QUEUED_MESSAGES:
            del self._cursor_at_hello[max(self._cursor_at_hello)]

    def _send_parts(self, limit: int = _QUEUED_MESSAGES) -> None:
        """Sends up to `limit` parts from the cursor on, except what the sidecar reads itself."""
        ring_writer = self._ring_writer
        if self._status is None or self._status.write_error:
            return
        for _ in range(limit):
            position, offset = self._cursor = max(self._cursor, (ring_writer.acked, 0))
            outside = ring_writer.outside.get(position)
            if position >= ring_writer.head or (
                self.mapped and (not outside or position > ring_writer.acked)
            ):
                return
            try:
                frame = ring_writer.frame_at(position)
            except ProtocolError:
                if position < ring_writer.acked:  # acknowledged and written over as we read it
                    continue
                raise
            if frame.state == notes.OPEN:
                return
            if not frame.data_size:
                frames = self._frames_from(position, frame.raw)
                self._socket.send(messages.encode(frames), zmq.NOBLOCK)
                self._cursor = (position + sum(map(len, frames.frames)), 0)
                continue
            start, end = frame.data_offset or 0, min(offset + CHUNK, frame.data_size)
            data = (outside or ring_writer.memory)[start + offset : start + end]
            part = Part(ring_writer.secret, position, frame.raw, offset, data)
            self._socket.send(messages.encode(part), zmq.NOBLOCK)
            done = end == frame.data_size
            self._cursor = (position + len(frame.raw), 0) if done else (position, end)
        self.wake()  # there may be more: come back after reading the replies

    def _frames_from(self, position: int, first: bytes) -> Frames:
        """One message for a frame that has no data, and those like it that follow."""
        frames, end = [first], position + len(first)
        with contextlib.suppress(ProtocolError):  # acknowledged and written over meanwhile
            while end < min(self._ring_writer.head, position + _FRAMES_BYTES):
                frame = self._ring_writer.frame_at(end)
                if frame.state == notes.OPEN or frame.data_size:
                    break
                frames.append(frame.raw)
                end += len(frame.raw)
        return Frames(self._ring_writer.secret, position, frames)

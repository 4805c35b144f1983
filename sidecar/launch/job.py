"""The user's command while it runs: its signals, the ranks that outlive it, and how it ends."""

import contextlib
import os
import platform
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import zmq

from sidecar.client import identity
from sidecar.client.sender import new_socket
from sidecar.launch.reports import read_reports
from sidecar.launch.signals import SignalRelay
from sidecar.launch.supervisor import Supervisor
from sidecar.protocol import folder, messages
from sidecar.protocol.address import Endpoint, parse_endpoint, private_endpoint
from sidecar.protocol.launch import LINK_OPENED, Destination
from sidecar.terms.errors import UsageError
from sidecar.terms.terminal import say
from sidecar.terms.words import counted

_POLL = 0.05
_TERMINATE_WAIT = 10.0
_ANSWER_WAIT, _OWN_ANSWER_WAIT = 1.0, 5.0


class Job:
    """Runs the command, and keeps the launcher's sidecar alive meanwhile, if it has one."""

    def __init__(
        self, where: Destination, supervisor: Supervisor | None, relay: SignalRelay, reports: str
    ) -> None:
        self._where, self._supervisor = where, supervisor
        self._relay, self._reports = relay, reports

    def run(self, command: Sequence[str], environment: dict[str, str]) -> int:
        """Returns the command's exit status, or 128 plus the signal that killed it."""
        # Descriptors that we inherited go on to the command: MPI and make pass theirs that way.
        try:
            child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise OSError(
                f"cannot start {command[0]}: {error.strerror}. Put its interpreter before it"
            ) from None
        is_stopped, status = False, None
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = child.wait(_POLL)
            for number, to_group in self._relay.caught():
                if not to_group:
                    child.send_signal(number)
                if number == signal.SIGTERM and not is_stopped:
                    is_stopped = True
                    self._tell_sidecar(is_stopped, None)
            if status is None:
                self._keep_alive()
        is_stopped |= status in (-signal.SIGTERM, 128 + signal.SIGTERM)
        if status or is_stopped:
            self._tell_sidecar(is_stopped, status)
        self._wait_for_ranks(killed=status < 0)
        return 128 - status if status < 0 else status

    def _ranks(self) -> set[str]:
        return {each.process for each in read_reports(self._reports) if each.kind == LINK_OPENED}

    def _keep_alive(self) -> None:
        if self._supervisor is not None:
            self._supervisor.keep_alive()

    def _wait_for_ranks(self, killed: bool) -> None:
        """Waits for ranks that outlive the command. If it was killed, it ends them."""
        deadline = time.monotonic() + _TERMINATE_WAIT
        numbers = [signal.SIGTERM] if killed else []
        if ranks := set(filter(identity.is_running, self._ranks())):
            doing = "ending" if killed else "waiting for"
            say(f"{doing} {counted(len(ranks), 'rank')} that outlived the command")
        while ranks := set(filter(identity.is_running, ranks)):
            numbers += [signal.Signals(number) for number, _ in self._relay.caught()]
            if killed and time.monotonic() > deadline:
                numbers.append(signal.SIGKILL)
            while numbers:
                number = numbers.pop(0)
                for rank in ranks:
                    with contextlib.suppress(OSError):
                        os.kill(identity.pid_of(rank), number)
            self._keep_alive()
            time.sleep(_POLL)

    def _tell_sidecar(self, is_stopped: bool, status: int | None) -> None:
        """Says how the command ends, which a rank that a signal kills cannot."""
        ending = messages.Ending(platform.node(), sorted(self._ranks()), is_stopped, status)
        is_last = self._supervisor is not None and status is not None
        with contextlib.suppress(UsageError, OSError, zmq.ZMQError):
            if (endpoint := self._endpoint()) is None:
                return
            deadline = time.monotonic() + (_OWN_ANSWER_WAIT if is_last else _ANSWER_WAIT)
            with zmq.Context() as context, new_socket(context, endpoint) as socket:
                socket.connect(endpoint.address)
                while time.monotonic() < deadline:
                    socket.send(messages.encode(ending), zmq.NOBLOCK)
                    if socket.poll(250):
                        return
                    self._keep_alive()

    def _endpoint(self) -> Endpoint | None:
        """Where the run's sidecar listens. None if there is known to be none."""
        if self._supervisor is not None:
            self._supervisor.wait_until_ready()
            return self._supervisor.endpoint if self._supervisor.locate() else None
        if self._where.connect is not None:
            return parse_endpoint(self._where.connect, self._where.key)
        path = Path(str(self._where.out))
        return private_endpoint(path, folder.run_id(path)) if folder.is_live(path) else None

"""Passing signals on to the command, exactly once.

The command stays in our process group, so that the terminal and job control treat it as they would
without us. A signal sent to the whole group, as Ctrl-C is, has therefore reached it already, and a
second one could interrupt its clean-up. So a small *witness* process in the group reports the
signals that it gets: one that it did not get was sent to the launcher alone.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator

_NUMBERS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")]
_WITNESS_WAIT = 0.5
# Writes a byte when it is ready, and then each signal's number, until its input is closed.
# That happens only if the launcher is killed, so it then removes the launcher's temporary file.
_WITNESS = (
    "import os, signal, sys; os.set_blocking(1, False); signal.set_wakeup_fd(1); "
    "[signal.signal(int(number), lambda *_: None) for number in sys.argv[2:]]; "
    "os.write(1, bytes(1)); os.read(0, 1); os.unlink(sys.argv[1])"
)


class SignalRelay:
    """Catches the launcher's signals, and tells whether each went to its whole process group."""

    def __init__(self, temporary_file: str) -> None:
        self._caught: deque[int] = deque()
        self._witnessed: Counter[int] = Counter()
        self._before = {
            number: signal.signal(number, lambda number, _: self._caught.append(number))
            for number in _NUMBERS
            if signal.getsignal(number) != signal.SIG_IGN  # under nohup, the command ignores it too
        }
        numbers = [str(int(number)) for number in _NUMBERS]
        words = [sys.executable, "-I", "-S", "-c", _WITNESS, temporary_file, *numbers]
        pipe = subprocess.PIPE
        self._witness = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self._was_witnessed(0, seconds=10)

    def caught(self) -> Iterator[tuple[int, bool]]:
        """Each signal since the last call, and whether the whole group got it."""
        while self._caught:
            number = self._caught.popleft()
            yield number, self._was_witnessed(number, _WITNESS_WAIT)
        # Two signals in quick succession may have reached us as one.
        self._listen(0)
        if not self._caught:
            self._witnessed.clear()

    def close(self) -> None:
        self._witness.kill()
        self._witness.communicate()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _was_witnessed(self, number: int, seconds: float) -> bool:
        """Whether the witness reports this signal within some seconds."""
        deadline = time.monotonic() + seconds
        while not self._witnessed[number]:
            if not self._listen(max(0, deadline - time.monotonic())):
                return False
        self._witnessed[number] -= 1
        return True

    def _listen(self, seconds: float) -> bool:
        """Counts the signals that the witness reports. Returns whether there were any."""
        assert self._witness.stdout is not None
        pipe = self._witness.stdout.fileno()
        numbers = os.read(pipe, 64) if select.select([pipe], [], [], seconds)[0] else b""
        self._witnessed.update(numbers)
        return bool(numbers)

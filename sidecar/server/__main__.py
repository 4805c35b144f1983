"""A run's own sidecar. Not for users: sidecar/client/local.py is the other end.

It reads a SidecarConfig from stdin and answers with one line on stdout. While stdin is open, it
runs until it gets a signal. After that, it ends when its last rank has gone.
"""

import contextlib
import os
import select
import signal
import sys
from pathlib import Path

import msgspec

from sidecar.protocol.launch import SidecarConfig
from sidecar.store.no_pandas import without_pandas
from sidecar.terms.errors import UsageError


def _answer(line: str) -> None:
    """Tells the process that started us that we are ready, or which error stopped us."""
    with contextlib.suppress(OSError):  # whoever restarts a sidecar does not stay to listen
        os.write(1, f"\nsidecar:{' '.join(line.splitlines())}\n".encode(errors="replace"))


@without_pandas()
def main() -> int:
    """Serves the folder that the command line names. Returns the exit status."""
    # Schedulers send these to a whole job, to warn it of its time limit.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    from sidecar.server.start import prepare_process, serve_privately

    start = msgspec.json.decode(sys.stdin.buffer.readline(), type=SidecarConfig)
    serving = False

    def ready() -> None:
        nonlocal serving
        serving = True
        _answer("ready")

    try:
        serve_privately(
            Path(sys.argv[1]),
            start,
            ready,
            prepare_process(),
            lambda: bool(select.select([0], [], [], 0)[0]),
        )
    except (UsageError, OSError) as error:
        if serving:
            print(f"grad-sidecar: {error}", file=sys.stderr)
        _answer(f"{'UsageError' if isinstance(error, UsageError) else 'OSError'} {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

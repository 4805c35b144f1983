"""Messages to the user. Printing one never raises."""

import sys

from sidecar.terms.guards import own_errors
from sidecar.terms.words import printable


def say(message: str) -> None:
    """Prints one line on standard error."""
    # Not warnings.warn: a filter may turn that into an exception in the training loop.
    try:
        sys.stderr.write(f"grad-sidecar: {printable(message)}\n")
        sys.stderr.flush()
    except own_errors():  # the terminal may have gone, or the log's disk may be full
        pass

"""Warnings that cannot stop training."""

import sys
import warnings

from sidecar.terms.words import printable


def warn(message: str) -> None:
    """Issues a RuntimeWarning, or prints it if the user's filters would make it an exception."""
    try:
        warnings.warn(f"grad-sidecar: {printable(message)}", RuntimeWarning, stacklevel=2)
    except Warning:  # the user has made warnings errors
        print(f"grad-sidecar: {printable(message)}", file=sys.stderr)

"""Warnings that cannot stop training."""

import sys
import warnings


def warn(message: str) -> None:
    """Issues a RuntimeWarning, or prints it if the user's filters would make it an exception."""
    try:
        warnings.warn(f"grad-sidecar: {message}", RuntimeWarning, stacklevel=2)
    except Warning:  # the user has made warnings errors
        print(f"grad-sidecar: {message}", file=sys.stderr)

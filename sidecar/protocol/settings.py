"""The few numbers that the environment may change. docs/promises.md lists them."""

import os

from sidecar.terms.errors import UsageError


def _number(name: str, default: float, least: float, most: float) -> float:
    """An environment variable's value, checked against its range."""
    text = os.environ.get(name)
    if not text:
        return default
    try:
        if least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"{name}={text!r} is not a number from {least:g} to {most:g}")


def ring_bytes(tensors: bool) -> int:
    """The size of a rank's ring, which is larger if it records full gradients."""
    return int(_number("GRAD_SIDECAR_RING_MB", 256 if tensors else 32, 1, 65536) * 2**20)


def journal_bytes() -> int:
    """How much the journal takes before it becomes Parquet."""
    return int(_number("GRAD_SIDECAR_JOURNAL_MB", 32, 0.01, 1024) * 2**20)


def close_wait() -> float:
    """Seconds that a closing rank waits for a sidecar that makes no progress."""
    return _number("GRAD_SIDECAR_CLOSE_WAIT", 10, 0, 86400)


def rank_wait() -> float:
    """Seconds that the sidecar waits for a rank that is silent, or behind the others."""
    return _number("GRAD_SIDECAR_RANK_WAIT", 30, 2, 86400)


def check_all() -> None:
    """Checks every setting, so that a wrong one raises UsageError before training starts."""
    ring_bytes(tensors=False)
    journal_bytes()
    close_wait()
    rank_wait()

"""A process under `sidecar run`, which finds the script's models as they are called."""

from .launcher import activate

__all__ = ["activate"]

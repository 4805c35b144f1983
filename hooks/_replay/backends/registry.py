"""The backends, best first."""

from .interface import Backend, LayerReader, LayerRun
from .replay import ReplayReader

BACKENDS: tuple[Backend, ...] = (ReplayReader,)


def readers_for(run: LayerRun) -> tuple[LayerReader, ...]:
    """A reader from each backend that can read a layer."""
    readers = (backend(run) for backend in BACKENDS)
    return tuple(reader for reader in readers if reader is not None)

"""The backends that read the real backward pass, best first. If none can, the replay serves."""

from . import timesteps, workspace
from .interface import Backend, LayerReader, LayerRun

BACKENDS: tuple[Backend, ...] = (workspace.attach, timesteps.attach)


def reader_for(run: LayerRun) -> LayerReader | None:
    """The reader of the first backend that can read a layer."""
    for backend in BACKENDS:
        if (reader := backend(run)) is not None:
            return reader
    return None

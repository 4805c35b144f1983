"""The backends that read the real backward pass, best first. The replay stands behind them all."""

from . import replay, timesteps, workspace
from .interface import Backend, LayerReader, LayerRun, StateGradients, StateRequest

BACKENDS: tuple[Backend, ...] = (workspace.attach, timesteps.attach)


def reader_for(run: LayerRun) -> LayerReader | None:
    """The reader of the first backend that can read a layer."""
    for backend in BACKENDS:
        if (reader := backend(run)) is not None:
            return reader
    return None


def state_gradients(reader: LayerReader | None, request: StateRequest) -> StateGradients:
    """What the reader gives if it is sure, and otherwise what the replay does."""
    found = None if reader is None else reader.read(request)
    return found or replay.read(request)

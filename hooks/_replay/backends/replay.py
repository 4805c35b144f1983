"""The backend that works for every layer: it computes the gates again, and scans backwards."""

from ..scan import Incoming, LayerTape, Replay
from .interface import LayerRun, StateGradients


class ReplayReader:
    """Needs nothing but the tape."""

    def __init__(self, run: LayerRun) -> None:
        pass

    def read(self, tape: LayerTape, incoming: Incoming) -> StateGradients:
        """Replays one direction."""
        replay = Replay(tape)
        return StateGradients(replay.backward(incoming, keep=False).states, replay.states)

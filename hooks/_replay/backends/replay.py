"""The backend that works for every layer: it computes the gates again, and scans backwards."""

from .interface import StateGradients, StateRequest


def read(request: StateRequest) -> StateGradients:
    """Replays one direction. It needs no hold on the graph."""
    replay = request.replay()
    return StateGradients(replay.backward(request.incoming, keep=False).states, replay.states)

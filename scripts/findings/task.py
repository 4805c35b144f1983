"""What describes one training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """A training that is healthy, or sick in one way, by construction."""

    truth: str
    """`healthy`, or the code of the finding that it should get."""
    problem: str
    """The name of a function in `problems.py`."""
    cell: str = "LSTM"
    """LSTM, GRU, tanh or relu. LSTMCell, GRUCell and custom run in a Python loop."""
    goal: float = 0.3
    """It has learnt if its loss ends under this share of that of a model with no input."""
    hidden: int = 32
    layers: int = 1
    both_directions: bool = False
    dropout: float = 0.0
    attends: bool = False
    """The head reads a weighted mean of all timesteps."""
    length: int = 50
    """Timesteps in a sample, or in a window of a stream."""
    lag: int = 5
    batch: int = 32
    ranks: int = 1
    steps: int = 300
    rate: float = 1e-2
    clips: bool = True
    memory: str | None = None
    """How an LSTM's gates start: `forget_bias` or `chrono`."""
    gain: float | None = None
    """Of the recurrent weights at the start."""
    bias: float | None = None
    input_scale: float = 1.0
    input_offset: float = 0.0

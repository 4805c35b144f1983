"""The built-in recurrences, and what each one's maths must provide."""

from dataclasses import dataclass

from torch import nn

from .chunk import Chunk
from .gru import GruChunk
from .lstm import LstmChunk
from .rnn import ReluChunk, TanhChunk


@dataclass(frozen=True, slots=True)
class Family:
    kernel: str
    """Its name in torch. The kernel of its cell adds `_cell`."""
    states: tuple[str, ...]
    gates: tuple[str, ...]
    chunk: type[Chunk]

    def signals(self, module: nn.Module) -> list[str]:
        """Every signal that a site of this module has."""
        weights = ["weight_ih", "weight_hh"]
        weights += ["bias_ih", "bias_hh"] if module.bias else []
        weights += ["weight_hr"] if getattr(module, "proj_size", 0) else []
        return [
            *(*self.states, "input", *self.gates),
            *(f"param.{name}" for name in weights),
            *(f"reach.{state}" for state in self.states),
        ]


LSTM = Family("lstm", ("h", "c"), ("gate.i", "gate.f", "gate.g", "gate.o"), LstmChunk)
GRU = Family("gru", ("h",), ("gate.r", "gate.z", "gate.n"), GruChunk)
TANH = Family("rnn_tanh", ("h",), ("gate.h",), TanhChunk)
RELU = Family("rnn_relu", ("h",), ("gate.h",), ReluChunk)
FAMILIES = (LSTM, GRU, TANH, RELU)


def family_of(module: nn.Module) -> Family | None:
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        return LSTM
    if isinstance(module, nn.GRU | nn.GRUCell):
        return GRU
    if isinstance(module, nn.RNN | nn.RNNCell):
        return RELU if module.nonlinearity == "relu" else TANH
    return None

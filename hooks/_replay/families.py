"""The list of cell families. Each is defined in its own file."""

from torch import nn

from .family import Family
from .gru import GRU
from .lstm import LSTM
from .rnn import RELU, TANH

__all__ = ["FAMILIES", "GRU", "LSTM", "RELU", "TANH", "Family", "family_of"]

FAMILIES = (LSTM, GRU, TANH, RELU)


def family_of(module: nn.Module) -> Family | None:
    """The family of a built-in recurrent module or cell, or of a subclass. None for any other."""
    for family in FAMILIES:
        if family.covers(module):
            return family
    return None

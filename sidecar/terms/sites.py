"""Where a site is in its model. Ranks send this in the `sites` event, so that no name is parsed."""

from enum import StrEnum
from typing import NamedTuple


class SiteKind(StrEnum):
    """What a site's gradients are taken from."""

    FUSED = "fused"
    """One layer and direction of an nn.LSTM, nn.GRU or nn.RNN."""
    MODULE = "module"
    """Any other module, such as a cell."""
    LOOP = "loop"
    """A hand-written loop that has no module of its own."""
    TENSOR = "tensor"
    """A tensor that was marked with `tap`, or given in a dict."""


class SiteStructure(NamedTuple):
    """A site's place in its model."""

    kind: SiteKind
    path: str
    """The site's name without its layer: `rnn` for `rnn.l1_reverse`."""
    module: str
    """Its module as `get_submodule` takes it, or for a loop the module that runs it."""
    layer: int = 0
    reverse: bool = False
    """It reads its input backwards, so its gradient flows toward later timesteps."""

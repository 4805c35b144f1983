"""The private torch API that health checks use."""

from torch import Tensor

from .private import Node

SIGMOID, TANH, RELU = "SigmoidBackward0", "TanhBackward0", "ReluBackward0"
"""The names of the nodes that `activation_output` can read."""


def activation_output(node: Node) -> Tensor:
    """What an activation returned, which its node keeps until the engine has run it."""
    output: Tensor = node._saved_result
    return output.detach()

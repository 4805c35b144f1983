"""The description of a cell family, which each family's file fills in."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from sidecar.terms.signals import VALUE

from .chunk import Chunk


@dataclass(frozen=True, slots=True)
class Family:
    """One of torch's built-in recurrences: its names, its modules and its maths."""

    kernel: str
    """The name of its fused kernel in torch. The kernel of its cell adds `_cell`."""
    states: tuple[str, ...]
    """The signals of its states, `h` first."""
    gates: tuple[str, ...]
    """The signals of its gates, in the order of the weights' rows."""
    chunk: type[Chunk]
    """Its maths."""
    modules: tuple[type[nn.Module], type[nn.Module]]
    """The torch classes that it covers: the fused module, then the cell."""
    nonfinite_persists: bool
    """True if a non-finite state never recovers, so that the last state tells of all before it."""
    retains: bool = False
    """True if a gate passes part of its last state on unchanged: see `Chunk.retention`."""
    accepts: Callable[[nn.Module], bool] | None = None
    """Picks out its own instances of `modules`, if another family has the same classes."""

    @property
    def mode(self) -> str:
        """Its name in `nn.RNNBase.mode`."""
        return self.kernel.upper()

    def covers(self, module: nn.Module) -> bool:
        """True if the module is of this family."""
        if not isinstance(module, self.modules):
            return False
        return self.accepts is None or self.accepts(module)

    def signals(self, module: nn.Module) -> list[str]:
        """Every signal that a site of this module has."""
        weights = ["weight_ih", "weight_hh"]
        if module.bias:
            weights += ["bias_ih", "bias_hh"]
        if getattr(module, "proj_size", 0):
            weights.append("weight_hr")
        parameters = [f"param.{name}" for name in weights]
        reach = [f"reach.{state}" for state in self.states]
        values = [VALUE + name for name in (*self.states, *self.gates)]
        return [*self.states, "input", *self.gates, *parameters, *reach, *values]

"""The things whose calls can be traced. A site is a target under the name that one handle gives it.

What we learn about a module is kept here, and never on the module, which the user may save or copy.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from torch import Tensor, nn

from .._base.trees import tensors_in
from .._replay.families import FAMILIES, Family, family_of
from .call_order import CallOrders
from .history import History
from .names import SignalNames
from .saved import InPlaceHistory

OUTPUT_SIGNALS = ("output", "reach.output", "value.output")


class Target:
    """Something that gradients flow through, one call at a time."""

    is_always_site: ClassVar[bool] = True
    """Whether it is a site by default, even if it is not named and was never seen in a loop."""
    kept_on_standby = True
    """Its calls are cheap enough to keep on every step, in case that is an incident."""

    def __init__(self, key: Hashable, module: nn.Module | None) -> None:
        self.key = key
        """Identifies it to the tracer: a module's `id`, for instance."""
        self.module_ref = None if module is None else weakref.ref(module)
        self.history = History()
        self.in_place = InPlaceHistory()
        self.must_be_traced = False
        """It has run in a way that a `CallLog` cannot follow, such as under a checkpoint."""
        self.undoes_checkpoint = False
        """It runs under a checkpoint, and keeping its calls would take much of what that saves."""
        self.why_not_copied: str | None = None
        """It runs inside a compiled graph, and this kept the graph from being recorded."""
        self.last_called = -1
        """How many backward passes had begun when it last ran with gradients, where we saw it."""

    @property
    def module(self) -> Any:
        """The module, or None if it is no module or has died."""
        return self.module_ref and self.module_ref()

    @property
    def has_died(self) -> bool:
        """Whether it had a module, which is gone."""
        return self.module_ref is not None and self.module_ref() is None

    def site_suffixes(self) -> list[str]:
        """The suffix that each of its sites adds to its path, such as `.l0` and `.l0_reverse`."""
        return [""]

    def signals(self) -> list[str]:
        """The signals that it may have, as far as is known before it is called."""
        raise NotImplementedError

    def has_numbered_signals(self) -> bool:
        """Whether its calls may turn out to have `output.N` and `input.N`."""
        return True

    def new_names(self) -> SignalNames:
        """Makes the `SignalNames` that one handle uses for it."""
        return SignalNames()


class Builtin(Target):
    """One of torch's recurrent modules or cells, or a subclass of one."""

    def __init__(self, module: nn.Module, family: Family) -> None:
        super().__init__(id(module), module)
        self.family = family
        self.has_torch_forward = any(
            type(module).forward is cls.forward for each in FAMILIES for cls in each.modules
        )
        self.matches_builtin = self.has_torch_forward
        """It computes what the built-in does. For subclasses, see cell_subclasses.py."""
        self.saved_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The `SavedWeights` by the `id` of the first weight, so that a loop saves them once."""

    @property
    def kernel_name(self) -> str:
        """The function of torch that does its work."""
        raise NotImplementedError

    def signals(self) -> list[str]:
        if self.module is None:
            return []
        names = self.family.signals(self.module)
        if not self.has_torch_forward:  # it may turn out to be a custom module
            names += _module_signals(self.module)
        return names

    def has_numbered_signals(self) -> bool:
        return not self.has_torch_forward


class Fused(Builtin):
    """`nn.LSTM`, `nn.GRU` or `nn.RNN`. It has a site for each layer and direction."""

    def __init__(self, module: nn.Module, family: Family) -> None:
        super().__init__(module, family)
        self.flat_weights: dict[int, tuple[Any, list[Tensor]]] = {}
        """For cuDNN, by layer: a key of its weights, and their copies in one flat buffer."""

    @property
    def kernel_name(self) -> str:
        return self.family.kernel

    def site_suffixes(self) -> list[str]:
        module = self.module
        if module is None:
            return [""]
        directions = ("", "_reverse") if module.bidirectional else ("",)
        return [f".l{k}{direction}" for k in range(module.num_layers) for direction in directions]


class Cell(Builtin):
    """`nn.LSTMCell`, `nn.GRUCell` or `nn.RNNCell`."""

    @property
    def kernel_name(self) -> str:
        return f"{self.family.kernel}_cell"


class Custom(Target):
    """A target whose maths we do not know. Its signals are the tensors that it takes and gives."""

    def __init__(self, key: Hashable, module: nn.Module | None) -> None:
        super().__init__(key, module)
        self.orders = CallOrders()
        self.keep_last_outputs: Callable[[], None] | None = None
        """Keeps the last call's outputs after all. See `ModuleCall.keep_outputs`."""

    def signals(self) -> list[str]:
        return list(OUTPUT_SIGNALS)


class Tap(Custom):
    """One name given to `tap`, inside one model or outside all."""

    def __init__(self, name: str, owner: nn.Module | None) -> None:
        super().__init__(self.key_for(name, owner), None)
        self.name = name
        self.is_in_module = owner is not None

    @staticmethod
    def key_for(name: str, owner: nn.Module | None) -> Hashable:
        """`owner` is the outermost module around the call of `tap`."""
        return name, None if owner is None else id(owner)


class CustomModule(Custom):
    """Any module that is not built in."""

    is_always_site = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(id(module), module)
        self.has_state = next(module.parameters(), None) is not None
        """It has parameters or stores a tensor of the graph. Only such can be default sites."""
        self.has_visible_output = True
        """Its last call returned a tensor of the graph, in a form that we can read."""
        self._repeats = False
        self._last_caller: tuple[Target, int] | None = None

    def signals(self) -> list[str]:
        if self.module is None:
            return super().signals()
        return _module_signals(self.module)

    def look_for_state(self) -> bool:
        """Looks for a tensor of the graph among the module's attributes. Updates `has_state`."""
        if not self.has_state:
            attributes = (v for module in self.module.modules() for v in vars(module).values())
            self.has_state = any(
                tensor.grad_fn is not None
                for value in attributes
                if isinstance(value, Tensor) or not _is_blank(value)
                for _, tensor in tensors_in(value)
            )
        return self.has_state

    def note_recursion(self) -> None:
        """Notes that it has called itself."""
        self._repeats = self.history.owners.recursive = True

    def repeats_within(self, caller: Target, serial: int) -> bool:
        """Notes a call. Returns whether it has ever run more than once per call of its caller."""
        if not self._repeats:
            before, self._last_caller = self._last_caller, (caller, serial)
            if before is not None:
                self._repeats = before[0] is not caller or before[1] == serial
        return self._repeats


class BareTensor(Target):
    """A weight that the user gave in a dict of tensors. Each node that uses it is a timestep."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(id(tensor), None)
        self.tensor = tensor

    def signals(self) -> list[str]:
        return ["param"]


def new_target(module: nn.Module) -> Builtin | CustomModule:
    """The target of the right type for a module."""
    family = family_of(module)
    if family is None:
        return CustomModule(module)
    if isinstance(module, nn.RNNBase):
        return Fused(module, family)
    return Cell(module, family)


def _module_signals(module: nn.Module) -> list[str]:
    return [*OUTPUT_SIGNALS, "input", *(f"param.{name}" for name, _ in module.named_parameters())]


def _is_blank(value: Any) -> bool:
    """Whether an attribute cannot hold a tensor. Most are flags and empty dicts of hooks."""
    if isinstance(value, dict | set):
        return not value
    return value is None or isinstance(value, int | float | str)

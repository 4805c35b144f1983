"""A Python loop as a target. Each iteration is one call, whose outputs are the loop's state."""

import weakref
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from ..._base.trees import Path
from ..._graph.events import TracerEvent
from ..._graph.history import History, NodeOwners
from ..._graph.names import Side, SignalNames
from ..._graph.protocols import Listener
from ..._graph.sequences import CallPosition
from ..._graph.targets import Custom, Target
from .bytecode import LoopCode
from .variables import Variable


class LoopLocation(NamedTuple):
    """Which module runs a loop."""

    owner: Target | None
    is_in_forward: bool
    """It runs inside that module's `forward`, whose call resumes a paused tracing in time."""
    caller: CodeType | None
    """For a fold: the code that calls `reduce`."""


class LoopWeight(NamedTuple):
    """A leaf of the graph, or one slice of it."""

    leaf: int
    """The tensor's `id`."""
    part: tuple[object, ...]
    is_parameter: bool


class _StateOwners(NodeOwners):
    """An iteration owns only the nodes of its state, as a readout may be made in between."""

    def at(self, node: int) -> CallPosition | None:
        position = super().at(node)
        if position is not None:
            for _, key in position.outputs:
                if isinstance(key, tuple) and key[0] == node:
                    return position
        return None


class _LoopHistory(History):
    def __init__(self) -> None:
        super().__init__()
        self.owners = _StateOwners()

    def forget(self) -> None:
        super().forget()
        self.owners = _StateOwners()


class _StateNames(SignalNames):
    """Names each output after its variable."""

    def __init__(self, states: dict[str, Path]) -> None:
        super().__init__()
        self._states = states

    def name(self, side: Side, path: Path) -> str:
        return self.all(side)[path[0]]

    def all(self, side: Side) -> list[str]:
        if side == "input":
            return []
        return [f"state.{variable}" for variable in self._states]


class Loop(Custom):
    """One loop of the user's code, on one set of weights."""

    kept_on_standby = False

    def __init__(
        self, code: LoopCode, location: LoopLocation, weights: frozenset[LoopWeight]
    ) -> None:
        super().__init__(object(), None)
        self.history = _LoopHistory()
        self.code, self.location, self.weights = code, location, weights
        self.owner = location.owner
        """The module whose code runs it, if any."""
        self.variables: list[Variable] = []
        """The variables that are its state."""
        self.offered_to: weakref.WeakSet[Listener] = weakref.WeakSet()
        """The listeners that have been sent `LoopCalled`."""
        self.leaves = frozenset(weight.leaf for weight in weights)
        """The `id` of each of its weights. If it has none and no owner, of each leaf behind it."""
        self.inner: weakref.WeakSet[Target] = weakref.WeakSet()
        """The modules that its iterations call."""
        self._states: dict[str, Path] = {}

    def path_of(self, variable: str) -> Path:
        """The path under which the calls give a variable."""
        return self._states.setdefault(variable, (len(self._states),))

    def signals(self) -> list[str]:
        names = self.new_names().all("output")
        return [prefix + name for prefix in ("", "reach.", "value.") for name in names]

    def has_numbered_signals(self) -> bool:
        return False

    def new_names(self) -> SignalNames:
        return _StateNames(self._states)


@dataclass(frozen=True, slots=True)
class LoopCalled(TracerEvent):
    """A loop is running that the listener may want to adopt."""

    loop: Loop
    may_have_run_unseen: bool
    """The loop is new, and it may have run earlier while loop tracing was paused."""

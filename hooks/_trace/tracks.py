"""What we know of each module. It is kept here, by identity, and never on the module."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from .._base.trees import Path, tensors_in
from .._replay.families import Family, family_of
from .keeping import Trust
from .sequences import History, Sequence

if TYPE_CHECKING:
    from .._steering.steer import Steering
    from .clients import Client


@dataclass(slots=True)
class Plan:
    """What the open clients want from a module's calls."""

    recorders: list["Client"] = field(default_factory=list)
    steerers: list["Steering"] = field(default_factory=list)
    counters: list["Client"] = field(default_factory=list)
    """If their model is frozen, a gradient at this module's output marks a step."""
    groups: set[str] = field(default_factory=set)
    """The groups of signals that may be recorded."""
    named: bool = False
    """Its calls matter whether or not they form a sequence."""
    timed: bool = False
    """Someone gave it a `time_dim`."""
    routed: bool = False
    statistics: bool = False
    always_copy: bool = False
    active: bool = False


class Track:
    """One module, or one name given to `tap`."""

    def __init__(self, module: nn.Module | None) -> None:
        self.module: Callable[[], Any] = weakref.ref(module) if module is not None else lambda: None
        self.kind: Family | None = None if module is None else family_of(module)
        """Which built-in it is. None for any other module."""
        self.fused = isinstance(module, nn.RNNBase)
        self.stock = self.kind is not None and any(
            getattr(type(module), "forward", None) is base.forward
            for base in (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
        )
        """A built-in whose `forward` is torch's own."""
        self.is_tap = module is None
        self.clients: list[Client] = []
        self.plan: Plan | None = None
        self.history = History()
        self.trust = Trust()
        self.weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By sequence: the weights of its last call, so that a loop keeps them once."""
        self.pending: tuple[Any, ...] = ()
        """A weak memory of the last call's outputs, in case it turns out to begin a sequence."""
        self.input_paths: set[Path] = set()
        self.output_paths: set[Path] = set()
        self._names: dict[tuple[str, Path], str] = {}
        self.repeated: set[Path] = set()
        """Outputs that several calls returned, and none made."""
        self.taps: dict[str, Track] = {}
        self.called = -1
        """How many backward passes had begun when it last ran with gradients, and uncompiled."""
        self.standard = False
        """A subclass with its own `forward` has been found to compute what the built-in does."""
        self.looped = False
        """It is called more than once per call of the module around it."""
        self.caller: tuple[Track, int] | None = None
        self.visible = True
        """Its last call returned a tensor in the graph, in a form that we can read."""
        self.order: Sequence | None = None
        self.order_context: tuple[Any, ...] = ()
        self.discovered = self.claimed = False
        self._eligible = module is None or next(module.parameters(), None) is not None

    @property
    def eligible(self) -> bool:
        """It has parameters or keeps state, and so may be a site without being named."""
        return self._eligible

    def look_for_state(self) -> bool:
        if not self._eligible:
            self._eligible = any(
                tensor.grad_fn is not None
                for module in self.module().modules()
                for value in vars(module).values()
                if value is not None and not isinstance(value, bool)
                for _, tensor in tensors_in(value)
            )
        return self._eligible

    def signal(self, family: str, path: Path) -> str:
        """`output`, or `output.N` by its place among the calls' tensors. A name never changes."""
        if (family, path) not in self._names:
            paths = self.input_paths if family == "input" else self.output_paths
            new = sorted(each for each in paths if (family, each) not in self._names)
            for number, each in enumerate(new, len(paths) - len(new)):
                self._names[family, each] = family if len(paths) == 1 else f"{family}.{number}"
        return self._names[family, path]

    def layers(self) -> list[str]:
        """The endings of its sites' names."""
        module = self.module()
        if not self.fused or self.kind is None or module is None:
            return [""]
        directions = ("", "_reverse") if module.bidirectional else ("",)
        return [f".l{k}{direction}" for k in range(module.num_layers) for direction in directions]


TRACKS: dict[int, Track] = {}
TAPS: dict[str, Track] = {}
"""Those outside any module. The others belong to the outermost module around them."""
REPLICATED: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes of the modules that nn.DataParallel has copied."""
IN_FLIGHT: set["Client"] = set()
"""Clients with a record on its way from a device."""
STALE: list["Client"] = []
"""Clients whose model has gained or swapped a module or a parameter."""


def track_of(module: nn.Module) -> Track:
    key = id(module)
    track = TRACKS.get(key)
    if track is None:
        track = TRACKS[key] = Track(module)
        track.module = weakref.ref(module, lambda _: TRACKS.pop(key, None))
    return track


def every_tap() -> list[Track]:
    return [
        *TAPS.values(),
        *(tap for track in list(TRACKS.values()) for tap in track.taps.values()),
    ]

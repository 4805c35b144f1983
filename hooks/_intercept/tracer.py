"""`TRACER`, which owns our patches and the state that is shared across the process."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._base.private import is_replica, own_parameters, transforming
from .._graph.backward import Passes
from .._graph.events import FunctionalCopyCalled, ModelChanged, Reminder, TracerEvent
from .._graph.loss_scale import LossScales
from .._graph.protocols import Listener, guarded
from .._graph.second_order import CreateGraphPasses
from .._graph.targets import Tap, Target, new_target
from .patches import Function, Patches, WrapperCache, own_forward
from .registry import Entry, Registry
from .running import ThreadState


@dataclass(slots=True)
class DdpPasses:
    """Counts one DDP's forward passes: those that this rank ran, and those `join()` filled in."""

    run: int = 0
    shadowed: int = 0


class Tracer:
    """Patches torch while any listener is attached, and passes on what the patches see.

    Module hooks would not do: they miss direct `.forward()` calls, and are saved with the model.
    """

    wrap_forward: Callable[[Function], Function]
    on_listeners_changed: Callable[[], None]
    """process.py sets these two."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.patches, self.wrappers = Patches(), WrapperCache()
        self.listeners: list[Listener] = []
        self.discoverer: Listener | None = None
        """The launcher, under `sidecar run`. It is told of every target, to find models."""
        self.registry, self.passes, self.thread = Registry(), Passes(), ThreadState()
        self.scales, self.create_graph_passes = LossScales(), CreateGraphPasses()
        self.called_again: weakref.WeakSet[Target] = weakref.WeakSet()
        """The targets with a `time_dim` that have had several calls in one call order."""
        self.has_called_again = False
        self.replicated: weakref.WeakSet[type] = weakref.WeakSet()
        """The classes of the modules that nn.DataParallel has copied."""
        self.checkpoint_frames: weakref.WeakSet[Any] = weakref.WeakSet()
        """The non-reentrant checkpoints whose graph is alive."""
        self.ddp_passes: weakref.WeakKeyDictionary[Any, DdpPasses] = weakref.WeakKeyDictionary()
        """Each DistributedDataParallel that has run."""
        self.tap_names: set[str] = set()
        """Every name that `tap` has been given."""
        self.may_log = True
        """Whether a `CallLog` may replace tracing on the steps that are not recorded."""
        self.outdated: list[Listener] = []
        """The listeners that have yet to be sent `ModelChanged`."""
        self._to_remind: list[Listener] = []
        self._patchers: list[Callable[[], None]] = []
        self._classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._is_patched = False

    @property
    def is_open(self) -> bool:
        """Whether anyone listens."""
        return bool(self.listeners) or self.discoverer is not None

    def everyone(self) -> list[Listener]:
        """The listeners, and last the one that discovers models."""
        return [*self.listeners, *filter(None, [self.discoverer])]

    def active_listeners(self) -> list[Listener]:
        """Those that may record or steer the next backward pass."""
        return [listener for listener in self.listeners if listener.is_active()]

    def attach(self, listener: Listener) -> None:
        """Adds a listener. The first one patches torch."""
        with self.lock:
            self._patch()
            self.listeners.append(listener)
        taps = [target for target in self.registry.targets() if isinstance(target, Tap)]
        self.registry.invalidate(taps)  # so that they are offered to it
        self.on_listeners_changed()

    def detach(self, listener: Listener) -> None:
        """Removes a listener. The last one leaves torch exactly as it was found."""
        with self.lock:
            for waiting in (self.listeners, self.outdated, self._to_remind):
                if listener in waiting:
                    waiting.remove(listener)
            if not self.is_open:
                self._unpatch()
                self.wrappers.trim()
                for key in list(self.registry.entries):
                    self.registry.remove(key)
                self.may_log = True
                self.scales, self.create_graph_passes = LossScales(), CreateGraphPasses()
        self.on_listeners_changed()

    def discover(self, listener: Listener) -> None:
        """Wraps every module class, now and to come, and reports each new target to `listener`."""
        with self.lock, self.unpatched():
            self.discoverer = listener
        self.on_listeners_changed()

    def subscribe(self, listener: Listener, target: Target) -> None:
        """Has a target's calls traced as the listener needs."""
        self.registry.subscribe(listener, target)
        if (module := target.module) is not None:
            self.wrap_class(type(module))

    def wrap_class(self, cls: type) -> None:
        """Wraps each `forward` that the instances of a class can run."""
        with self.lock:
            for base in cls.__mro__:
                if base in self._classes:
                    continue
                self._classes.add(base)
                forward = own_forward(base)
                if forward is not None and self.wrappers.unwrap(forward) is None:
                    self.patches.set(base, "forward", self.wrappers.get(forward, self.wrap_forward))

    @contextmanager
    def unpatched(self) -> Iterator[None]:
        """Takes all patches out for a while. The caller must hold `lock`."""
        classes = list(self._classes)
        self._unpatch()
        try:
            yield
        finally:
            if self.is_open:
                self._patch()
                for cls in classes:
                    self.wrap_class(cls)

    def also_patch(self, patch: Callable[[], None]) -> None:
        """Adds a function that makes `patches`. It is called whenever torch is patched."""
        with self.lock:
            if patch not in self._patchers:
                self._patchers.append(patch)
                if self._is_patched:
                    patch()

    def _patch(self) -> None:
        if not self._is_patched:
            self._is_patched = True
            for patch in self._patchers:
                patch()

    def _unpatch(self) -> None:
        self.patches.undo()
        self._classes.clear()
        self._is_patched = False

    def find(self, module: Any) -> Entry | None:
        """The entry of a module that is being called. None if no listener can want its calls.

        It first sends the events that wait for the next call.
        """
        if self.outdated:
            self.refresh()
        if self._to_remind:
            waiting, self._to_remind = self._to_remind, []
            self.send_event(waiting, Reminder())
        entry = self.registry.entries.get(id(module))
        if entry is None and isinstance(module, nn.Module):
            if is_replica(module):
                self.replicated.add(type(module))
                return None
            if type(next(iter(own_parameters(module).values()), None)) is Tensor:
                self.send_event(self.listeners, FunctionalCopyCalled(module))
            if self.discoverer is not None:
                return self.registry.add(new_target(module), module)
        return entry

    def stop_logging(self) -> None:
        """Turns every `CallLog` off, so that all calls are traced from now on."""
        if self.may_log:
            self.may_log = False
            self.registry.invalidate(self.registry.targets())

    def send_event(self, listeners: list[Listener], event: TracerEvent) -> None:
        """Sends an event to some listeners."""
        for listener in list(listeners):
            guarded(listener, listener.on_event, event)

    def remind(self, listener: Listener) -> None:
        """Sends a listener one `Reminder`, at the next call of any module."""
        if listener not in self._to_remind:
            self._to_remind.append(listener)

    def note_changed(self, entry: Entry) -> None:
        """Queues `ModelChanged` for a module's listeners, until the next call or backward pass."""
        self.outdated += [each for each in entry.listeners if each not in self.outdated]

    def refresh(self) -> None:
        """Sends the queued `ModelChanged` events."""
        while self.outdated and not transforming():
            self.send_event([self.outdated.pop()], ModelChanged())


TRACER = Tracer()

"""The one owner of our patches and of all state that is shared across the process."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from .._base.private import children, is_replica, own_parameters, transforming
from .._graph.backward import BackwardPass, Passes
from .._graph.events import FunctionalCopyCalled, ModelChanged, Reminder, TargetFound, TracerEvent
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.loss_scale import LossScales
from .._graph.protocols import Listener, guarded
from .._graph.second_order import CreateGraphPasses
from .._graph.targets import Target, new_target
from .patches import Function, Patches, WrapperCache, own_forward
from .plans import Plan
from .registry import Entry, Registry
from .running import CallContext, ThreadState


@dataclass(slots=True)
class DdpPasses:
    """Counts one DDP's forward passes: those that this rank ran, and those `join()` filled in."""

    run: int = 0
    shadowed: int = 0


class LoopFinder(Protocol):
    """The interface of `loops.finder.Finder`, which this file cannot import."""

    is_wanted: bool
    """Some listener wants loops traced until the next backward pass."""

    def update(self) -> None:
        """Asks the listeners what they want, and starts or stops tracing."""

    def resume(self) -> None:
        """Resumes loop tracing on this thread, as a forward pass may be about to begin."""

    def session(self) -> Any:
        """This thread's `Session`, resumed if need be. None if loops are not traced."""

    def note_call(self, call: ForwardCall) -> AfterForward | None:
        """Tells the running loops of a module's call. The hook that it returns takes the output."""

    def before_pass(self, backward: BackwardPass) -> None:
        """Stops tracing, and hooks the last iterations."""

    def after_pass(self) -> None:
        """Called when every listener has finished a pass."""


class Tracer:
    """Patches torch while any listener is attached, and passes on what the patches see.

    Module hooks would not do: they miss direct `.forward()` calls, and are saved with the model.
    """

    def __init__(
        self,
        patch_torch: Callable[["Tracer"], None],
        wrap_forward: Callable[["Tracer", Function], Function],
        new_log: Callable[["Tracer", Target, Plan], Function | None],
        new_finder: Callable[["Tracer"], LoopFinder],
    ) -> None:
        self._patchers, self._wrap_forward = [patch_torch], wrap_forward
        self._new_log, self._may_log = new_log, True
        self.lock = threading.RLock()
        self.patches, self.wrappers = Patches(), WrapperCache()
        self.grad_mode_patches = Patches()
        """In place only while `first_passes` is not 0."""
        self.first_passes = 0
        """How many threads are in the first pass of a reentrant checkpoint."""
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
        self.loops = new_finder(self)
        self._classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._is_patched = False
        self.outdated: list[Listener] = []
        """The listeners that have yet to be sent `ModelChanged`."""
        self._to_remind: list[Listener] = []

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
        self.registry.invalidate(self.registry.taps())  # so that they are offered to it
        self.loops.update()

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
                self._may_log = True
                self.scales, self.create_graph_passes = LossScales(), CreateGraphPasses()
        self.loops.update()

    def discover(self, listener: Listener) -> None:
        """Wraps every module class, now and to come, and reports each new target to `listener`."""
        with self.lock, self.unpatched():
            self.discoverer = listener
        self.loops.update()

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
                    wrapper = self.wrappers.get(forward, lambda f: self._wrap_forward(self, f))
                    self.patches.set(base, "forward", wrapper)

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

    def also_patch(self, patch: Callable[["Tracer"], None]) -> None:
        """Has a higher layer's patches made, and undone, with the tracer's own."""
        with self.lock:
            if patch not in self._patchers:
                self._patchers.append(patch)
                if self._is_patched:
                    patch(self)

    def _patch(self) -> None:
        if not self._is_patched:
            self._is_patched = True
            for patch in self._patchers:
                patch(self)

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

    def plan(self, entry: Entry) -> Plan:
        """Computes and caches an entry's plan."""
        target = entry.target
        if self.discoverer is not None and not entry.is_discovered:
            entry.is_discovered = True
            self.send_event([self.discoverer], TargetFound(target))
        plan = entry.plan = Plan.of(target, list(entry.listeners))
        entry.context = CallContext(target, plan)
        entry.log = self._new_log(self, target, plan) if self._may_log else None
        if entry.log is not None or not plan.is_active:
            target.history.forget()  # a sequence must not jump over calls that we did not see
            if not plan.hooks and _is_torch_layer(target.module):
                self.registry.add_route(entry)
        return plan

    def plan_now(self, targets: Iterable[Target]) -> None:
        """Computes the plans of these modules now, so that the next step does not pay for it."""
        for target in targets:
            entry = self.registry.entry_of(target)
            if (
                entry
                and entry.plan is None
                and target.last_called >= 0
                and target.module is not None
            ):
                self.plan(entry)

    def stop_logging(self) -> None:
        """Turns every `CallLog` off, so that all calls are traced from now on."""
        if self._may_log:
            self._may_log = False
            self.registry.invalidate([entry.target for entry in self.registry.entries.values()])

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


def _is_torch_layer(module: nn.Module | None) -> bool:
    """Whether a module runs only torch's code and calls no other, so that it cannot recurse."""
    if module is None or children(module):
        return False
    return str(type(module).__module__).startswith("torch.nn.modules.")

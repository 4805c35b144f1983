"""The listener that gives each model of a launched script a watcher, and its rules."""

import atexit
import multiprocessing.util
import os
from typing import Any

import torch
from torch import nn

from sidecar.client import Link, open_link
from sidecar.client.telling import report
from sidecar.protocol.launch import Launch
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind

from .._base.failures import warn
from .._base.modules import is_scripted
from .._base.options import Options
from .._graph.backward import BackwardPass
from .._graph.events import Event, TargetFound
from .._graph.protocols import Listener
from .._graph.targets import CustomModule, Tap, Target
from .._intercept.process import TRACER
from .._recording.courier import Courier
from .._recording.outlet import Outlet, numbered
from .._recording.watcher import Watcher, names_in_use
from .._sites.select import shortlist
from .._steering.rules import clamp
from .._steering.steering import Steering
from .matches import Matches
from .modules import LiveModules


def activate(launch: Launch) -> None:
    """Called once the script has imported torch. Nothing else happens until a module is called."""
    if TRACER.discoverer is not None:
        return

    def begin_again() -> None:
        """A forked child is a rank only if it runs a backward pass itself."""
        assert isinstance(TRACER.discoverer, Launcher)
        TRACER.discoverer.close_models()
        TRACER.discoverer = Launcher(launch)
        TRACER.registry.forget_discovery()

    TRACER.discover(Launcher(launch))
    os.register_at_fork(after_in_child=begin_again)


class Launcher(Listener):
    """Discovers one process's models. It is also the `Host` of their watchers."""

    is_explicit = False

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._options = Options(
            launch.choice.time_dim, launch.choice.batch_dim, loops=launch.choice.loops
        )
        self._rules = tuple(clamp(c.sites, c.signals, (c.low, c.high)) for c in launch.clamps)
        self._unchecked_rules = list(self._rules)
        self._watchers: list[Watcher] = []
        self._steerings: list[Steering] = []
        self._owners: dict[Target, Watcher] = {}
        """A module that two models share is recorded by the first."""
        self._modules, self._matches = LiveModules(), Matches(launch.choice, self._rules)
        self._names: set[str] = set()
        self._connection: tuple[Link, Courier] | None = None
        self._pid: int | None = None
        """Set when the process becomes a rank, at its first backward pass."""
        self._has_reported = False

    def close_models(self) -> None:
        """Closes every watcher and every set of rules."""
        for listener in self._listeners():
            listener.close()

    def _listeners(self) -> list[Watcher | Steering]:
        return [*self._watchers, *self._steerings]

    def accepts(self, watcher: Watcher, target: Target) -> bool:
        """Whether a target is this watcher's, and not the script's own or another model's."""
        if TRACER.registry.is_claimed(target):
            return False
        return self._owners.setdefault(target, watcher) is watcher

    def outlet_for(self, watcher: Watcher) -> Outlet | None:
        """Names a model, once it turns out to hold a site."""
        if self._connection is None or not (watcher.sites() or watcher.problems.not_captured):
            return None
        destination = self._launch.destination
        name = numbered(watcher.class_name, self._names | names_in_use(destination))
        self._names.add(name)
        self._note_matches()
        return Outlet(name, destination, *self._connection)

    def on_error(self, error: Exception) -> None:
        if self._rules:
            raise error
        warn(f"a model is not recorded: {type(error).__name__}: {error}")

    def on_event(self, event: Event) -> None:
        if not isinstance(event, TargetFound) or _has_found_model(event.target):
            return
        target = event.target
        if isinstance(target, Tap):
            if not target.is_in_module:
                self._adopt_tap(target)
            return
        # A loss or an activation, perhaps made anew at every step, is not worth a scan.
        is_plain = isinstance(target, CustomModule) and not target.has_state
        if not (is_plain and type(target.module).__module__.startswith("torch.nn.")):
            self._add_model(self._modules.outermost(target.module))

    def _adopt_tap(self, tap: Tap) -> None:
        """The taps outside all modules are one model."""
        if all(watcher.index.has_modules for watcher in self._watchers):
            self._add_model({})
        for listener in self._listeners():
            if not listener.index.has_modules:
                listener.index.adopt(tap)

    def _add_model(self, model: Any) -> None:
        if isinstance(model, nn.Module) and _has_found_model(TRACER.registry.target_of(model)):
            return
        self._retire(model)
        self._watchers.append(Watcher(model, self._launch.choice, self._options, self))
        self._watchers[-1].open()
        if self._rules:
            self._steerings.append(Steering(model, self._rules, self._options, is_explicit=False))
            self._steerings[-1].open()

    def _retire(self, model: Any) -> None:
        """Closes what has died, and what a larger model now holds before it has been recorded."""
        held = set(map(id, model.modules())) if isinstance(model, nn.Module) else set()
        for listener in self._listeners():
            roots = listener.index.roots()
            is_recorded = isinstance(listener, Watcher) and listener.outlet is not None
            is_replaced = not is_recorded and any(id(root) in held for root in roots)
            if listener.index.has_modules and (is_replaced or not roots):
                self._note_matches()
                listener.close()
        self._watchers = [each for each in self._watchers if not each.index.is_closed]
        self._steerings = [each for each in self._steerings if not each.index.is_closed]
        self._owners = {t: each for t, each in self._owners.items() if not each.index.is_closed}

    def on_backward(self, backward: BackwardPass) -> None:
        if self._pid is None and torch.utils.data.get_worker_info() is None:
            self._become_rank()
        if self._unchecked_rules and self._pid is not None:
            self._check_rules()

    def _become_rank(self) -> None:
        self._pid = os.getpid()
        # Scripted and compiled models pass no wrapper of ours, but must be named.
        for root in sorted(self._modules.roots(), key=is_scripted, reverse=True):
            known = {key for watcher in self._watchers for key in watcher.index.parameter_ids()}
            # The module that was scripted may still be alive, with the same parameters.
            if set(map(id, root.parameters())) - known:
                self._add_model(root)
        try:
            link = open_link(self._launch.destination, self._launch.choice)
            self._connection = link, Courier(link)
        except Exception as error:
            warn(f"this process is not recorded: {error}")
        atexit.register(self._report)
        multiprocessing.util.Finalize(None, self._report, exitpriority=1)
        self._note_matches()

    def _check_rules(self) -> None:
        """A typo must not train unclamped for a week. But the recurrent model may come later."""
        matched = {rule for each in self._steerings for rule, _ in each.ruleset.all_matches()}
        self._unchecked_rules = [rule for rule in self._unchecked_rules if rule not in matched]
        indexes = [steering.index for steering in self._steerings]
        has_site = any(index.is_default(target) for index in indexes for target in index.paths)
        if self._unchecked_rules and has_site:
            self._note_matches()
            raise UsageError(
                f"--clamp: {self._unchecked_rules[0]!r} matches no site with that signal. The "
                f"models have: {shortlist(self._matches.sites)}"
            )

    def _note_matches(self) -> None:
        self._matches.note(self._watchers, self._steerings)

    def _report(self) -> None:
        """At exit: says which options matched nothing."""
        if self._pid != os.getpid() or self._has_reported:
            return
        self._has_reported = True
        self._note_matches()
        emit = report if self._connection is None else self._connection[0].event
        for detail in self._matches.missing():
            emit(EventKind.NO_MATCH, detail)


def _has_found_model(target: Target) -> bool:
    """Whether a target belongs to a model that has been discovered already."""
    return not all(listener.is_explicit for listener in TRACER.registry.listeners_of(target))

"""`Launcher` gives each model of a script under `sidecar run` a watcher, and its rules."""

import atexit
import multiprocessing.util
import os
import weakref

import torch
from msgspec.structs import replace
from torch import nn

from sidecar.client import Link, open_link
from sidecar.client.reporting import report, stand_down
from sidecar.protocol.launch import Launch
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind
from sidecar.terms.guards import own_errors
from sidecar.terms.reports import ATTACHED, IDLE_SITES
from sidecar.terms.signals import may_choose_loop_state

from .._base.failures import warn
from .._base.modules import is_scripted
from .._base.options import Options
from .._base.self_test import require_supported_torch
from .._compiled.patches import patch_compiler
from .._graph.backward import BackwardPass
from .._graph.events import ChildAdded, LoopsHidden, TargetFound, TracerEvent
from .._graph.protocols import Listener, LoopDemand
from .._graph.targets import CustomModule, Tap, Target
from .._incidents.trace import trace_until_first_pass
from .._intercept.loops.target import Loop, LoopCalled
from .._intercept.process import TRACER
from .._recording.record_copier import RecordCopier
from .._recording.sender import ModelSender, numbered
from .._sites.select import shortlist
from .._steering.rules import clamp
from .._steering.steering import Steering
from .._watching.watcher import Watcher, names_in_use
from .classifier import CopyClassifier, model_wrapped_by, was_called
from .matches import OptionMatches
from .model import Model
from .modules import (
    ModelSignature,
    ModuleParents,
    is_functional,
    live_roots,
    parameter_holders,
    weights,
)

_MOST_DORMANT = 16  # models whose modules have all died, but of which another copy may come
_MOST_WITHOUT_SITE = 16


def activate(launch: Launch) -> None:
    """Called once the script has imported torch. Nothing else happens until a module is called."""
    if TRACER.discoverer is not None:
        return
    require_supported_torch()
    report(ATTACHED, {})

    inherited: list[object] = []

    def begin_again() -> None:
        """Starts afresh in a forked child, which is a rank only if it runs backward itself."""
        assert isinstance(TRACER.discoverer, Launcher)
        # Freeing their pinned memory would record a CUDA event, which aborts a forked child.
        inherited.append((TRACER.discoverer, TRACER.discoverer.watchers()))
        TRACER.discoverer.close_models()
        TRACER.discoverer = Launcher(launch, classifier, parents)
        TRACER.registry.forget_discovery(TRACER.registry.targets())

    classifier, parents = CopyClassifier(), ModuleParents()
    TRACER.also_patch(patch_compiler)
    TRACER.discover(Launcher(launch, classifier, parents))
    if launch.config.trace is not None and launch.config.trace[0] <= launch.config.start_step:
        trace_until_first_pass()
    os.register_at_fork(after_in_child=begin_again)


class Launcher(Listener):
    """Discovers one process's models. It is also the `Host` of their watchers."""

    is_explicit = False

    def __init__(self, launch: Launch, classifier: CopyClassifier, parents: ModuleParents) -> None:
        self._launch, self._classifier, self._parents = launch, classifier, parents
        config = launch.config
        self._options = Options(config.time_dim, config.batch_dim, config.loss_scale, config.loops)
        self._rules = tuple(clamp(c.sites, c.signals, (c.low, c.high)) for c in launch.clamps)
        self._unchecked_rules = list(self._rules)
        self._models: list[Model] = []
        self._outside: list[Watcher | Steering] = []
        """The watcher and rules of the taps and loops outside all modules, which are one model."""
        self._owners: weakref.WeakKeyDictionary[Target, Watcher] = weakref.WeakKeyDictionary()
        """The watcher of each target. A module that two models share is recorded by the first."""
        self._matches = OptionMatches(launch.config, self._rules)
        self._names: set[str] = set()
        self._senders: weakref.WeakKeyDictionary[Watcher, ModelSender] = weakref.WeakKeyDictionary()
        self._connection: tuple[Link, RecordCopier] | None = None
        self._pid: int | None = None
        """Set when the process becomes a rank, at its first backward pass."""
        self._has_reported = False

    def close_models(self) -> None:
        """Closes every watcher and every set of rules."""
        for model in list(self._models):
            self._close(model)
        for listener in self._outside:
            listener.close()

    def watchers(self) -> list[Watcher]:
        """The watcher of each model."""
        outside = [each for each in self._outside if isinstance(each, Watcher)]
        return [*(model.watcher for model in self._models), *outside]

    def _steerings(self) -> list[Steering]:
        listeners = [*(model.steering for model in self._models), *self._outside]
        return [each for each in listeners if isinstance(each, Steering)]

    def accepts(self, watcher: Watcher, target: Target) -> bool:
        """Whether a target is this watcher's, and not the script's own or another model's."""
        if TRACER.registry.is_claimed(target):
            return False
        owner = self._owners.get(target)
        if owner is None or target not in owner.index.paths:
            owner = self._owners[target] = watcher
        return owner is watcher

    def sender_for(self, watcher: Watcher) -> ModelSender | None:
        """None for a model with no site if another has one, as it may be only that one's head."""
        if _has_site(watcher) or not any(map(_has_site, self.watchers())):
            return self.named_sender(watcher)
        return None

    def named_sender(self, watcher: Watcher) -> ModelSender | None:
        """Names a model. A script may make any number that have no site, so only a few get one."""
        if watcher in self._senders or self._connection is None:
            return self._senders.get(watcher)
        if not _has_site(watcher):
            named = {key for each in self._senders for key in each.index.parameter_ids()}
            own = watcher.index.parameter_ids()
            is_twin = bool(own) and own <= named  # as a traced module and its original are
            is_watched = any(map(TRACER.registry.is_claimed, watcher.index.paths))  # by the script
            if is_twin or is_watched or len(self._names) >= _MOST_WITHOUT_SITE:
                return None
        destination = self._launch.destination
        name = numbered(watcher.class_name, self._names | names_in_use(destination))
        self._names.add(name)
        self._note_matches()
        return self._senders.setdefault(watcher, ModelSender(name, destination, *self._connection))

    def on_error(self, error: Exception) -> None:
        if self._rules:
            raise error
        warn(f"a model is not recorded: {type(error).__name__}: {error}")

    def on_event(self, event: TracerEvent) -> None:
        self._classifier.on_event(event)
        if isinstance(event, ChildAdded):
            self._parents.note_child(event.parent, event.child)
        if isinstance(event, LoopCalled) and self._options.loops:
            self._find_model_of(event)
        if isinstance(event, LoopsHidden) and self._options.loops and not self.watchers():
            self._name_hidden_loops(event)
        if not isinstance(event, TargetFound) or _has_found_model(event.target):
            return
        target = event.target
        if isinstance(target, Loop):
            return
        if isinstance(target, Tap):
            if not target.is_in_module:
                self._adopt_tap(target)
            return
        # A loss or an activation, perhaps made anew at every step, is not worth a scan.
        is_plain = isinstance(target, CustomModule) and not target.has_state
        if not (is_plain and type(target.module).__module__.startswith("torch.nn.")):
            self._add_root(self._parents.outermost(target.module))

    def loop_demand(self) -> LoopDemand:
        """Until a model is found, the script may have nothing but a loop on bare tensors."""
        if not self._options.loops:
            return LoopDemand.NONE
        may_be_steered = any(may_choose_loop_state(s) for rule in self._rules for s in rule.signals)
        return LoopDemand.SEARCH if self._pid is None or may_be_steered else LoopDemand.RECORD

    def _find_model_of(self, event: LoopCalled) -> None:
        """Finds a model for a loop that none has adopted, by the weights that the loop uses."""
        loop = event.loop
        if loop.owner is not None or _has_found_model(loop) or TRACER.registry.is_claimed(loop):
            return
        before = list(TRACER.listeners)
        for root in live_roots():
            if not loop.leaves.isdisjoint(map(id, weights(root))):
                self._add_root(root)
        TRACER.send_event([each for each in TRACER.listeners if each not in before], event)
        if not _has_found_model(loop):
            self._open_outside(TRACER.passes.completed if event.may_have_run_unseen else 0)
            for listener in self._outside:
                listener.index.adopt_loop(loop)
                listener.on_event(event)

    def _name_hidden_loops(self, event: LoopsHidden) -> None:
        """Warns of loops that cannot be traced, in a script that has no module with weights."""
        if not any(parameter_holders(root) for root in live_roots()):
            self._open_outside()
            TRACER.send_event([*self._outside], event)

    def _open_outside(self, steps: int = 0) -> None:
        if not self._outside:
            watcher, steering = self._new_listeners({}, steps)
            self._outside = [watcher, *([steering] if steering else [])]
            for listener in self._outside:
                listener.open()

    def _adopt_tap(self, tap: Tap) -> None:
        self._open_outside()
        for listener in self._outside:
            listener.index.adopt(tap)

    def _new_listeners(self, model: object, steps: int = 0) -> tuple[Watcher, Steering | None]:
        config = self._launch.config
        config = replace(config, start_step=config.start_step + steps)
        watcher = Watcher(model, config, self._options, self)
        if not self._rules:
            return watcher, None
        return watcher, Steering(model, self._rules, self._options, is_explicit=False)

    def _add_root(self, root: nn.Module) -> None:
        """Makes an outermost module a new model, or a member of a known one."""
        if _has_found_model(TRACER.registry.target_of(root)):
            return
        if (model := model_wrapped_by(root, self._models)) is not None:
            model.add(root, model.group).has_own_weights = False
        elif (model := self._classifier.model_copied_by(root, self._models)) is not None:
            model.add(root, self._classifier.copy_info(root).group)
        else:
            self._close_superseded(root)
            if not self._is_mere_wrapper(root):
                self._add_model(root)

    def _is_mere_wrapper(self, root: nn.Module) -> bool:
        """Whether all its parameters are those of one known model, which records their calls."""
        inner = parameter_holders(root)
        return bool(inner) and any(all(map(model.has, inner)) for model in self._models)

    def _add_model(self, root: nn.Module, steps: int = 0) -> None:
        """Makes a new model of a module. `steps` is how many it has taken already."""
        signature, group = ModelSignature.of(root), self._classifier.copy_info(root).group
        if is_functional(root) and (source := group.source()) is not None:
            signature = ModelSignature.of(source)  # its class may have been made for this one copy
        if signature in group.models:
            group = self._classifier.copy_info(root, starts_group=True).group
        watcher, steering = self._new_listeners(root, steps)
        watcher.class_name = signature.name
        model = group.models[signature] = Model(root, group, watcher, steering, self._split_off)
        self._models.append(model)

    def _split_off(self, model: Model, copy: nn.Module, steps: int) -> None:
        """Makes a copy that has turned out to keep training into a model of its own."""
        self._add_model(copy, steps)
        if model.watcher.sender is not None:
            name = model.watcher.sender.name
            warn(
                f"a copy of {name!r} keeps training beside it, and is a model of its own from now "
                f"on. Its first {steps} steps were counted as those of {name!r}"
            )

    def _close_superseded(self, root: nn.Module) -> None:
        """Closes the models that have died, and the unrecorded ones that `root` contains."""
        held, dormant = set(map(id, root.modules())), []
        for model in list(self._models):
            parts = model.watcher.index.roots()
            is_recorded = model.watcher.sender is not None and _has_site(model.watcher)
            is_replaced = not is_recorded and any(id(p) in held for p in model.roots())
            if is_replaced and self._is_mere_wrapper(root):
                is_replaced = not any(member.awaits_backward for member in model.members)
            if is_replaced:
                self._close(model)
            elif not parts and model.may_return():
                dormant.append(model)
            elif not parts:
                self._close(model)
        for model in dormant[:-_MOST_DORMANT]:
            self._close(model)

    def _close(self, model: Model) -> None:
        self._matches.note([model.watcher], [model.steering] if model.steering else [])
        self._models.remove(model)
        model.close()
        group = model.group
        group.models = {key: each for key, each in group.models.items() if each is not model}
        for target in [t for t, owner in self._owners.items() if owner is model.watcher]:
            del self._owners[target]

    def on_backward(self, backward: BackwardPass) -> None:
        if self._pid is None and torch.utils.data.get_worker_info() is None:
            self._become_rank()
        if self._unchecked_rules and self._pid is not None:
            self._check_rules()
        for listener in self._outside:
            if listener.index.loops() and not backward.creates_graph:
                # Its weights are bare tensors, which the script may replace at every step.
                backward.trained.setdefault(listener.index.steps, set()).add(None)
        passes = TRACER.passes.begun
        if passes & (passes - 1) == 0:  # at powers of two, as all copies may be gone at exit
            self._note_matches()

    def _become_rank(self) -> None:
        """Connects to the sidecar, at the process's first backward pass."""
        self._pid = os.getpid()
        # Scripted and compiled models pass no wrapper of ours, but must be named.
        for root in sorted(live_roots(), key=is_scripted, reverse=True):
            known = {key for model in self._models for key in model.watcher.index.parameter_ids()}
            # The module that was scripted may still be alive, with the same parameters.
            if set(map(id, weights(root))) - known and not self._is_template(root):
                self._add_root(root)
        try:
            link = open_link(self._launch.destination, self._launch.config)
            self._connection = link, RecordCopier(link)
        except own_errors() as error:
            stand_down(str(error))
        atexit.register(self._report)
        multiprocessing.util.Finalize(None, self._report, exitpriority=1)
        self._note_matches()

    def _is_template(self, root: nn.Module) -> bool:
        """Whether a module is never trained itself, but only copied."""
        copy_info = self._classifier.copy_info(root)
        return not (copy_info.is_copy or was_called(root)) and bool(copy_info.group.models)

    def _check_rules(self) -> None:
        """Raises for a `--clamp` that matches nothing, once some model has a site.

        A typo must not let a job train unclamped for a week.
        """
        matched = {rule for each in self._steerings() for rule, _ in each.ruleset.all_matches()}
        self._unchecked_rules = [rule for rule in self._unchecked_rules if rule not in matched]
        indexes = [steering.index for steering in self._steerings()]
        has_site = any(index.is_default(target) for index in indexes for target in index.paths)
        if self._unchecked_rules and has_site:
            self._note_matches()
            raise UsageError(
                f"--clamp: {self._unchecked_rules[0]!r} matches no site with that signal. The "
                f"models have: {shortlist(self._matches.sites)}"
            )

    def _note_matches(self) -> None:
        self._matches.note(self.watchers(), self._steerings())

    def _report(self) -> None:
        """At exit: says which options matched nothing, and which sites were never trained."""
        if self._pid != os.getpid() or self._has_reported:
            return
        self._has_reported = True
        self._note_matches()
        emit = report if self._connection is None else self._connection[0].event
        for detail in self._matches.missing():
            emit(EventKind.NO_MATCH, detail)
        idle = (model.watcher for model in self._models if not model.has_stepped)
        if sites := [f"{site.name} of {each.class_name}" for each in idle for site in each.sites()]:
            report(IDLE_SITES, {"sites": sites})


def _has_site(watcher: Watcher) -> bool:
    """Whether a model has a site, or would have one if it could be captured."""
    return bool(watcher.site_names() or watcher.problems.not_captured)


def _has_found_model(target: Target) -> bool:
    """Whether a target belongs to a model that has been discovered already."""
    return not all(listener.is_explicit for listener in TRACER.registry.listeners_of(target))

"""One model of a launched script: a watcher and a set of rules, shared by all its copies."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._base.private import Node
from .._base.trees import tensors_in
from .._graph.backward import BackwardPass
from .._graph.events import ModelChanged
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.protocols import AfterPass, Listener, PassListener
from .._graph.spec import CaptureSpec
from .._graph.targets import Target
from .._intercept.process import TRACER
from .._steering.steering import Steering
from .._watching.watcher import Watcher
from .modules import ModelSignature, is_functional, parameter_holders, weights

_FEW_MEMBERS = 8
_LONG_LIFE = 10  # steps
_LONGEST_HOLD = 100  # backward passes


@dataclass(eq=False)
class CopyGroup:
    """A module, the `source`, and all its copies."""

    source: weakref.ref[nn.Module]
    has_copies: bool = False
    is_used: bool = False
    """One of them has been called with gradients."""
    optimized: set[int] | None = None
    """The `id` of each parameter that had an optimizer when the group's training began."""
    models: dict[ModelSignature, "Model"] = field(default_factory=dict)
    """There may be several, as a copy may be wrapped or changed."""


class _Token:
    """Stored in a graph's metadata, so that a weak reference tells when the graph is freed."""


class Member(Listener):
    """One outermost module of a `Model`: the original, a copy, or a wrapper that was made anew.

    It counts the module's steps, and keeps it alive from its forward pass until backward. A script
    may drop a copy as soon as it has called it, and its sites would go with it.
    """

    is_explicit = False

    def __init__(self, root: nn.Module, group: CopyGroup, step_marker: AfterForward) -> None:
        """`step_marker` counts the steps of a functional copy, which has no parameters to hook."""
        self.root, self.group = weakref.ref(root), group
        self.is_functional = is_functional(root)
        self.has_own_weights = not self.is_functional
        self.is_lasting = False
        """It is the script's one long-lived model, so its calls need no hook."""
        self.steps = 0
        self.first_step = self.last_step = self.last_used = TRACER.passes.begun
        """Counted in backward passes since the process began."""
        self._step_marker = step_marker
        self._held: nn.Module | None = None
        self._token: weakref.ref[_Token] | None = None
        self._targets = [
            TRACER.registry.target_of(each) for each in (root, *parameter_holders(root))
        ]
        for target in self._targets:
            TRACER.registry.subscribe(self, target)

    def close(self) -> None:
        """Stops following the module's calls."""
        self._release()
        for target in self._targets:
            TRACER.registry.unsubscribe(self, target)

    @property
    def awaits_backward(self) -> bool:
        """Whether a graph of its calls is alive, and no pass has gone through it."""
        return self._token is not None

    def mark_lasting(self) -> None:
        """Removes the hook from its calls, as the script keeps the module alive itself."""
        self.is_lasting = True
        TRACER.registry.invalidate(self._targets)

    def spec(self, target: Target) -> CaptureSpec:
        return CaptureSpec(hooks=() if self.is_lasting else (self._before_call,))

    def _before_call(self, call: ForwardCall) -> AfterForward | None:
        return self._after_call if self.is_functional or self._token is None else None

    def _after_call(self, call: ForwardCall, output: Any) -> None:
        root = self.root()
        if root is None:
            return
        self.group.is_used, self.last_used = True, TRACER.passes.begun
        if self.is_functional and is_functional(root):  # not so after `functional_call`
            self._step_marker(call, output)
        if self._token is None:
            token = _Token()
            self._held, self._token = root, weakref.ref(token, self._release)
            for _, tensor in tensors_in(output):
                node: Node = tensor.grad_fn
                if node is not None:
                    node.metadata[_Token, id(self)] = token

    def end_pass(self, trained: set[int], retains_graph: bool) -> None:
        """Counts a pass if it trained this module. `trained` has the `id` of each that it did."""
        root, now = self.root(), TRACER.passes.begun
        if root is None:
            return
        if any(id(module) in trained for module in root.modules()):
            if not self.steps:
                self.first_step = now
            self.steps += 1
            self.last_step = self.last_used = now
            if self.has_own_weights and not retains_graph:
                self._release()
        elif self._held is not None and now - self.last_used > _LONGEST_HOLD and _has_graph(root):
            self._held = None  # it holds its own graph, so the token would never die

    def _release(self, _: object = None) -> None:
        self._held = self._token = None

    def on_error(self, error: Exception) -> None:
        raise error


def _has_graph(root: nn.Module) -> bool:
    """Whether a module keeps a tensor of a graph: its state, or a functional copy's weights."""
    values = (value for module in root.modules() for value in vars(module).values())
    return any(tensor.grad_fn is not None for value in values for _, tensor in tensors_in(value))


class Model(Listener):
    """Adds each copy when it is called, and removes it when done, so that memory stays flat."""

    is_explicit = False

    def __init__(
        self,
        root: nn.Module,
        group: CopyGroup,
        watcher: Watcher,
        steering: Steering | None,
        on_split: Callable[["Model", nn.Module, int], None],
    ) -> None:
        """`on_split(model, copy, steps)` is called for a copy that is a model of its own."""
        self.signature, self.group = ModelSignature.of(root), group
        self.watcher, self.steering = watcher, steering
        self._listeners: list[Watcher | Steering] = [watcher, *([steering] if steering else [])]
        self._on_split = on_split
        self.has_stepped = False
        self.follows_optimizers = group.has_copies
        self._has_real_weights = isinstance(next(weights(root), None), nn.Parameter)
        self._longest_life = 0
        """The most steps of a member that has gone."""
        self._prune_at = _FEW_MEMBERS
        self._longest_sequences: dict[str, int] = {}
        self._found: set[str] = set()
        for listener in self._listeners:
            listener.open()
        TRACER.attach(self)  # last, so that a pass frees no copy before it is recorded
        self.members = [Member(root, group, watcher.index.steps.mark_outputs)]

    def close(self) -> None:
        """Stops recording and steering."""
        for member in self.members:
            member.close()
        for listener in self._listeners:
            listener.close()
        TRACER.detach(self)

    def roots(self) -> list[nn.Module]:
        """The modules of the members that are alive."""
        return [root for member in self.members if (root := member.root()) is not None]

    def has(self, module: nn.Module) -> bool:
        """Whether a module is part of this model."""
        return TRACER.registry.target_of(module) in self.watcher.index.paths

    def may_return(self) -> bool:
        """Whether another copy may still come, after all its modules have died."""
        return self.group.has_copies or not self._has_real_weights

    def add(self, root: nn.Module, group: CopyGroup) -> Member:
        """Adds a copy. Its modules inherit what is known of which ones run in loops."""
        if not self.follows_passes:  # it has trained all along
            self.members[0].steps = self.watcher.counter.now.step
            self.members[0].last_step = TRACER.passes.begun
        if len(self.members) >= self._prune_at:
            self._remove([member for member in self.members if member.root() is None])
            self._prune_at = _FEW_MEMBERS + 2 * len(self.members)
        for listener in self._listeners:
            listener.index.add_copy(root)
        for target in map(TRACER.registry.target_of, root.modules()):
            path = self.watcher.index.paths.get(target, "")
            history = target.history
            history.longest = max(history.longest, self._longest_sequences.get(path, 0))
            if path in self._found:
                for listener in self._listeners:
                    listener.index.found.add(target)
        self.members.append(Member(root, group, self.watcher.index.steps.mark_outputs))
        self.follows_passes, self.follows_optimizers = True, self.group.has_copies
        return self.members[-1]

    def is_active(self) -> bool:
        return False

    def on_backward(self, backward: BackwardPass) -> PassListener | None:
        return AfterPass(self.end_pass, backward)

    def end_pass(self, backward: BackwardPass) -> None:
        """Counts each member's steps, and removes the members that are done."""
        if self.watcher.index.is_closed:
            return
        targets = self.watcher.index.steps.trained_in(backward)
        self.has_stepped |= bool(targets)
        trained = {id(target.module) for target in targets if target is not None}
        for member in self.members:
            member.end_pass(trained, backward.retains_graph)
        done = [member for member in self.members if member.root() is None]
        if len(self.members) > _FEW_MEMBERS:  # the script may keep every copy that it has made
            done = [member for member in self.members if member in done or _is_idle(member)]
        splitting = [member for member in self.members if self._is_separate_model(member)]
        if done or splitting or len(self.members) > 1 or self.group.has_copies:
            self._remember_loops()
        self._remove(done, splitting)
        for member in self.members:
            if member.steps > 1 and not (member.is_lasting or self.group.has_copies):
                member.mark_lasting()
        # There is nothing to follow in the usual script, which trains one module for good.
        self.follows_passes = len(self.members) != 1 or not self.members[0].is_lasting

    def _is_separate_model(self, member: Member) -> bool:
        """Whether a copy has trained beside an older member for longer than any task took."""
        long = max(_LONG_LIFE, 2 * self._longest_life)
        if member.steps <= long or member.awaits_backward or not member.has_own_weights:
            return False
        older = self.members[: self.members.index(member)]
        return member.root() is not None and any(
            each.steps >= long and each.last_step > member.first_step for each in older
        )

    def _remember_loops(self) -> None:
        """Remembers by path which modules have run in loops, for the copies to come."""
        for listener in self._listeners:
            for target, path in listener.index.paths.items():
                longest = max(target.history.longest, self._longest_sequences.get(path, 0))
                self._longest_sequences[path] = longest
                if target in listener.index.found:
                    self._found.add(path)

    def _remove(self, done: list[Member], splitting: Iterable[Member] = ()) -> None:
        """Removes members. One that is still alive is discovered again at its next call."""
        leaving = [*done, *splitting]
        if not leaving:
            return
        self._longest_life = max([self._longest_life, *(member.steps for member in done)])
        alive, index = self.roots(), self.watcher.index
        self.members = [member for member in self.members if member not in leaving]
        for member in leaving:
            member.close()
        roots = [*(("", root) for root in self.roots()), *self._parts_outside(alive)]
        before = list(index.paths)
        for listener in self._listeners:
            if splitting:
                listener.index.steps.unhook()
            listener.index.set_roots(roots)
            listener.on_event(ModelChanged())
        TRACER.registry.forget_discovery(target for target in before if target not in index.paths)
        if self.steering is not None:
            _forget_targets(self.steering)
        for member in splitting:
            if (root := member.root()) is not None:
                self._on_split(self, root, member.steps)

    def _parts_outside(self, roots: list[nn.Module]) -> list[tuple[str, nn.Module]]:
        """The modules that have outlived the wrapper around them, which keep their paths."""
        index = self.watcher.index
        inside = {id(module) for root in roots for module in root.modules()}
        parts: dict[Target, nn.Module] = {}
        for target in index.paths:
            module = target.module
            if module is not None and target.key == id(module) and id(module) not in inside:
                parts[target] = module
        return [
            (index.paths[target], module)
            for target, module in parts.items()
            if parts.keys().isdisjoint(index.ancestors(target))
        ]

    def on_optimizer_step(self, optimizer: Any) -> None:
        # The original may never be called, and yet its optimizer is the one that counts.
        if (source := self.group.source()) is not None:
            own = self.watcher.index.parameters
            self.watcher.counter.count_update(optimizer, lambda: [*own(), *weights(source)])

    def on_error(self, error: Exception) -> None:
        (self.steering or self.watcher).on_error(error)


def _is_idle(member: Member) -> bool:
    is_recent = member.last_used >= TRACER.passes.begun - 1
    return not (is_recent or member.awaits_backward or member.is_lasting)


def _forget_targets(steering: Steering) -> None:
    """Forgets the targets that have left, except one per rule, to show that the rule has acted."""
    ruleset, paths = steering.ruleset, steering.index.paths
    ruleset.met.intersection_update(paths)
    gone: dict[Any, Target] = {r: target for r, target in ruleset.applied if target not in paths}
    ruleset.applied = {pair for pair in ruleset.applied if pair[1] in paths} | set(gone.items())

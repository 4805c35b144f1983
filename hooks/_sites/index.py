"""One listener's view of one model: its targets, their paths, and which of them are sites."""

import itertools
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sidecar.terms.errors import UsageError

from .._base.modules import unwrap
from .._base.options import Options
from .._base.private import children, parameter_table
from .._compiled.patches import patch_compiler
from .._graph.events import ModelChanged, TapCalled, TracerEvent
from .._graph.names import SignalNames
from .._graph.protocols import Listener
from .._graph.targets import BareTensor, CustomModule, Tap, Target
from .._intercept.loops.target import Loop, LoopCalled
from .._intercept.process import TRACER
from .steps import StepDetector

_SHORTEST = 3  # calls in a sequence, for a module to be a site without being named


class SiteIndex:
    """Maps one model's targets to their paths, and subscribes one listener to them.

    The constructor changes nothing, so the arguments can be checked first. `open` starts tracing.
    """

    def __init__(
        self, listener: Listener, model: Any, options: Options, named: Iterable[str]
    ) -> None:
        """`named` are the paths that the user gave. A shared module takes one of these."""
        roots, tensors = _modules_and_tensors(model)
        self._listener, self.options = listener, options
        self._roots = [(path, weakref.ref(root)) for path, root in roots.items()]
        # The user may pass a temporary ModuleList, so we hold it. A discovered model may be freed.
        self._held = roots if listener.is_explicit else None
        self.is_dict = not isinstance(model, nn.Module)
        self.has_modules = bool(roots)
        """False for a model of bare tensors and taps."""
        self._preferred = {*named, *options.time_dim}
        self.tensors = {name: BareTensor(tensor) for name, tensor in tensors.items()}
        self.paths: dict[Target, str] = {}
        self.found: set[Target] = set()
        """The modules that have been seen in a loop. They stay sites, so that names are stable."""
        self.since = TRACER.passes.begun
        """A module whose `last_called` is below this has not been seen in the current step."""
        self.steps = StepDetector(lambda: self.paths)
        self.is_closed = False
        self.whole = "model"
        """The site name of the model itself: `model`, or `(model)` if a submodule has that path."""
        self._parents: dict[Target, Target] = {}
        self._names: dict[Target, SignalNames] = {}
        self._rebuild_paths()

    def roots(self) -> list[nn.Module]:
        """The outermost modules that are still alive."""
        return [root for _, ref in self._roots if (root := ref()) is not None]

    def add_copy(self, root: nn.Module) -> None:
        """Makes a copy of the model part of it. Its targets get the paths that the model's have."""
        self._roots.append(("", weakref.ref(root)))
        for target in self._place([("", root)]):
            TRACER.subscribe(self._listener, target)
            self.steps.hook_module(target)

    def set_roots(self, roots: Iterable[tuple[str, nn.Module]]) -> None:
        """Replaces the outermost modules. The listener must then be sent `ModelChanged`."""
        self._roots = [(path, weakref.ref(root)) for path, root in roots]

    def open(self) -> None:
        """Attaches the listener to the tracer, and subscribes it to every target."""
        TRACER.also_patch(patch_compiler)
        TRACER.attach(self._listener)
        self.refresh()
        for bare in self.tensors.values():
            self.steps.hook(bare.tensor, None)

    def close(self) -> None:
        """Undoes `open`."""
        self.is_closed = True
        for target in self.paths:
            TRACER.registry.unsubscribe(self._listener, target)
        self.steps.unhook()
        TRACER.detach(self._listener)

    def refresh(self) -> None:
        """Reads the model's structure again."""
        before = self.paths
        self._rebuild_paths()
        for target in before.keys() - self.paths.keys():
            TRACER.registry.unsubscribe(self._listener, target)
            self.found.discard(target)
            self._names.pop(target, None)
        for target in self.paths:
            TRACER.subscribe(self._listener, target)
            self.steps.hook_module(target)
        self.steps.is_frozen()  # notes which tensor is hooked, before it can be swapped
        self.invalidate()

    def _rebuild_paths(self) -> None:
        """Rebuilds `paths` from the model. Taps and loops stay while they are registered."""
        self.paths = {
            target: name
            for target, name in self.paths.items()
            if isinstance(target, Tap | Loop) and TRACER.registry.entry_of(target) is not None
        }
        owners = {each: owner for each, owner in self._parents.items() if each in self.paths}
        self._parents = {}
        self._place([(path, root) for path, ref in self._roots if (root := ref()) is not None])
        for loop, owner in owners.items():
            if owner in self.paths:
                self._parents[loop] = owner
            else:
                del self.paths[loop]

    def _place(self, roots: list[tuple[str, nn.Module]]) -> list[Target]:
        """Notes the path and the parent of every module under these roots."""
        modules = tree(roots, self._preferred)
        if any(each.path == "model" for each in modules):
            self.whole = "(model)"
        targets = {id(each.module): TRACER.registry.target_of(each.module) for each in modules}
        for path, module, parent in modules:
            self.paths[targets[id(module)]] = path or self.whole
            if parent is not None:
                self._parents[targets[id(module)]] = targets[id(parent)]
        return list(targets.values())

    def invalidate(self) -> None:
        """Makes the tracer ask the listener again about each target."""
        TRACER.registry.invalidate(self.paths)

    def on_event(self, event: TracerEvent) -> bool:
        """Follows changes to the model. Returns whether its targets may have changed."""
        if self.is_closed:
            return False
        if isinstance(event, ModelChanged):
            self.refresh()
            return True
        if isinstance(event, TapCalled) and self._owns_tap(event):
            self.adopt(event.tap)
            return True
        if isinstance(event, LoopCalled) and self._owns_loop(event.loop):
            self.adopt_loop(event.loop)
            return True
        return False

    def _owns_tap(self, event: TapCalled) -> bool:
        """Whether a tap belongs to this model: it does if one of the model's modules calls it.

        A tap from elsewhere goes to every handle that the user opened, unless it is in another
        handle's model, or in a module of the same class as one of ours, such as a target network.
        """
        registry = TRACER.registry
        callers = map(registry.target_of, event.around)
        if any(self._listener in registry.listeners_of(target) for target in callers):
            return True
        classes = set(map(type, event.around))
        is_twin = any(type(target.module) in classes for target in self.paths)
        return self._listener.is_explicit and not (is_twin or event.is_claimed)

    def adopt(self, tap: Tap) -> None:
        """Makes a tap one of the model's targets."""
        if tap not in self.paths:
            self.paths[tap] = tap.name
            TRACER.subscribe(self._listener, tap)

    def _owns_loop(self, loop: Loop) -> bool:
        """A loop is the model's if a module of the model runs it, or it runs on its weights."""
        if not self.options.loops:
            return False
        return loop.owner in self.paths or not loop.leaves.isdisjoint(self.parameter_ids())

    def adopt_loop(self, loop: Loop) -> None:
        """Makes a loop one of the model's targets. That of a copy gets the original's name."""
        if loop in self.paths:
            return
        owner = loop.owner if loop.owner in self.paths else None
        path = self.whole if owner is None else self.paths[owner]
        taken = {
            name
            for other, name in self.paths.items()
            if owner is None or self._parents.get(other) in (owner, None)
        }
        names = (f"{path}.loop{number}" for number in itertools.count())
        self.paths[loop] = next(name for name in names if name not in taken)
        if owner is not None:
            self._parents[loop] = owner
        TRACER.subscribe(self._listener, loop)

    def loops(self) -> list[Loop]:
        """The loops without a module that have been found."""
        return [target for target in self.paths if isinstance(target, Loop)]

    def names(self, target: Target) -> SignalNames:
        """This listener's names for a target's signals."""
        if target not in self._names:
            self._names[target] = target.new_names()
        return self._names[target]

    def find_sites(self) -> bool:
        """Adds to `found` the outermost modules that were called in a loop. True if any are new."""
        count = len(self.found)
        for target in self.paths:
            longest = target.history.longest
            if longest < _SHORTEST or self.is_default(target):
                continue
            if not (isinstance(target, CustomModule) and target.has_state):
                continue
            sites_around = filter(self.is_default, self.ancestors(target))
            if all(outer.history.longest < longest for outer in sites_around):
                self.found.add(target)
        return len(self.found) > count

    def is_default(self, target: Target) -> bool:
        """Whether a target is a site when the user names none."""
        return target.is_always_site or target in self.found

    def is_root(self, target: Target) -> bool:
        """Whether no module of the model holds this one."""
        return target not in self._parents

    def ancestors(self, target: Target) -> list[Target]:
        """The modules that hold a target, innermost first."""
        found = []
        while target in self._parents:
            target = self._parents[target]
            found.append(target)
        return found

    def is_inside(self, target: Target, outer: Target) -> bool:
        """Whether `outer` is the target, or holds it."""
        return target is outer or outer in self.ancestors(target)

    def parameters(self) -> Collection[Tensor]:
        """The model's parameters and bare tensors, each once."""
        found = {}
        for bare in self.tensors.values():
            found[id(bare.tensor)] = bare.tensor
        for target in self.paths:
            if target.module_ref is not None and (module := target.module_ref()) is not None:
                for each in parameter_table(module).values():
                    if each is not None:
                        found[id(each)] = each
        return found.values()

    def parameter_ids(self) -> set[int]:
        """The `id` of each parameter and bare tensor."""
        return set(map(id, self.parameters()))


class Placed(NamedTuple):
    """A module and where it is in the model."""

    path: str
    module: nn.Module
    parent: nn.Module | None


def tree(roots: Iterable[tuple[str, nn.Module]], preferred: Collection[str]) -> list[Placed]:
    """Lists each module once, parents first. A shared one gets a `preferred` path, or its first."""
    found: dict[int, Placed] = {}
    stack = [Placed(path, root, None) for path, root in roots][::-1]
    while stack:
        path, module, parent = stack.pop()
        module = unwrap(module)
        if id(module) not in found or any(f"{name}.".startswith(f"{path}.") for name in preferred):
            found[id(module)] = Placed(path, module, parent)
            for name, child in reversed(list(children(module).items())):
                if child is not None:
                    stack.append(Placed(f"{path}.{name}" if path else name, child, module))
    return list(found.values())


def _modules_and_tensors(model: Any) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """Splits the user's `model` argument into named modules and named tensors."""
    if isinstance(model, nn.Module):
        return {"": unwrap(model)}, {}
    if not isinstance(model, Mapping):
        raise TypeError(
            f"expected an nn.Module, or a dict of named tensors such as {{'w': w}}, "
            f"not a {type(model).__name__}"
        )
    for name, part in model.items():
        if not isinstance(name, str) or not name or not isinstance(part, nn.Module | Tensor):
            raise TypeError(
                f"a dict must map names to tensors or modules, not {name!r} to a "
                f"{type(part).__name__}"
            )
        if isinstance(part, Tensor) and not part.requires_grad:
            raise UsageError(f"the tensor {name!r} has no gradient: call .requires_grad_() on it")
    return (
        {name: part for name, part in model.items() if isinstance(part, nn.Module)},
        {name: part for name, part in model.items() if isinstance(part, Tensor)},
    )

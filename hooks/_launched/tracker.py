"""Which module is a copy of which, and which holds which. It is noted as they are made."""

import functools
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._base.frames import being_copied
from .._base.private import children, eager, eager_shell
from .._intercept.patches import Function, Patches

Value = TypeVar("Value")


class ByModule(Generic[Value]):
    """A value for each module, until it dies. A module may define `__eq__`, so this goes by id."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[nn.Module], Value]] = {}

    def get(self, module: nn.Module) -> Value | None:
        item = self._items.get(id(module))
        return None if item is None else item[1]

    def set(self, module: nn.Module, value: Value) -> None:
        key, items = id(module), self._items
        items[key] = weakref.ref(module, lambda _: items.pop(key, None)), value


@dataclass(eq=False)
class CopyGroup:
    """A module and all its copies."""

    source: "weakref.ref[nn.Module]"
    has_copies: bool = False
    is_used: bool = False
    """One of them has been called with gradients."""
    optimized: set[int] | None = None
    """The `id` of each parameter that had an optimizer when their training began."""
    models: dict[Hashable, Any] = field(default_factory=dict)
    """The models that they make up, by kind: a copy may be wrapped, or changed."""


@dataclass(frozen=True, slots=True)
class CopyInfo:
    """Where a module came from."""

    group: CopyGroup
    is_copy: bool = False
    is_late: bool = False
    """It was copied after the training of its kin had begun."""


class CopyTracker:
    """Sees `copy.deepcopy(a)`, `b.load_state_dict(a.state_dict())`, and modules being nested."""

    def __init__(self) -> None:
        self._tracker: ByModule[CopyInfo] = ByModule()
        self._parents: ByModule[weakref.ref[nn.Module]] = ByModule()
        self._exported: weakref.ref[nn.Module] | None = None
        """The module whose `state_dict` returned last."""
        self._patches = Patches()

    def open(self) -> None:
        """Starts to take notes."""
        patches = self._patches
        patches.wrap(nn.Module, "__setstate__", _followed_by(self._note_restored))
        patches.wrap(nn.Module, "state_dict", _followed_by(self._note_exported))
        patches.wrap(nn.Module, "load_state_dict", _followed_by(self._note_loaded))
        patches.keep(nn.modules.module.register_module_module_registration_hook(self._note_child))

    def close(self) -> None:
        """Undoes `open`."""
        self._patches.undo()

    def of(self, module: nn.Module) -> CopyInfo:
        """A module's origin. One that is no copy is the source of its own kin."""
        return self._tracker.get(module) or self.start_group(module)

    def is_related(self, module: nn.Module) -> bool:
        """Whether a module is a copy, or has been copied."""
        copy_info = self._tracker.get(module)
        return copy_info is not None and copy_info.group.has_copies

    def start_group(self, module: nn.Module) -> CopyInfo:
        """Makes a module the source of a new kin."""
        copy_info = CopyInfo(CopyGroup(weakref.ref(module)))
        self._tracker.set(module, copy_info)
        return copy_info

    def note_copy(self, source: nn.Module, copy: nn.Module) -> None:
        """Adds a module to the kin of the one that it was made from."""
        group = self.of(source).group
        group.has_copies = True
        self._tracker.set(copy, CopyInfo(group, is_copy=True, is_late=group.is_used))

    def parent(self, module: nn.Module) -> nn.Module | None:
        """The last module that was seen to take this one in, if it still holds it."""
        ref = self._parents.get(module)
        parent = None if ref is None else ref()
        if parent is not None and any(child is module for child in children(parent).values()):
            return parent
        return None

    @eager
    def _note_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not is_dynamo_compiling() and child is not None and self.parent(child) is None:
            self._parents.set(child, weakref.ref(parent))

    @eager
    def _note_restored(self, module: nn.Module, *_: Any, **__: Any) -> None:
        if "_modules" in vars(module):
            for name, child in children(module).items():
                self._note_child(module, name, child)
        source = being_copied()
        if type(source) is type(module):
            self.note_copy(source, module)

    @eager
    def _note_exported(self, module: nn.Module, *_: Any, **__: Any) -> None:
        self._exported = weakref.ref(module)

    @eager
    def _note_loaded(self, module: nn.Module, state_dict: Any, *_: Any, **__: Any) -> None:
        source = None if self._exported is None else self._exported()
        if source is None or source is module or type(source) is not type(module):
            return
        # A target network is loaded again and again, and stays what it was.
        copy_info = self._tracker.get(module)
        if not (copy_info and copy_info.group.models) and _holds_weights_of(state_dict, source):
            self.note_copy(source, module)


def _followed_by(note: Function) -> Function:
    """Makes wrappers that call a method of a module, and then `note` with the same arguments."""

    def wrap(method: Function) -> Function:
        @eager_shell
        def call_and_note(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if not is_dynamo_compiling():
                note(*args, **kwargs)
            return result

        return functools.update_wrapper(call_and_note, method)

    return wrap


def _holds_weights_of(state: Any, module: nn.Module) -> bool:
    """Whether a state dict is the module's live one, and not a checkpoint of it."""
    if not isinstance(state, Mapping):
        return False
    for name, parameter in module.named_parameters():
        given = state.get(name)
        if type(given) is not Tensor or type(parameter) is not nn.Parameter or given.is_sparse:
            return False
        return not given.is_meta and given.data_ptr() == parameter.data_ptr()
    return False

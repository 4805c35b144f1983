"""The private APIs of Dynamo, the tracer behind `torch.compile`.

Importing it takes seconds, so nothing here may be called until `is_loaded`. Reading must not change
the graph: a lazy variable that is looked into becomes an input, and gets a guard.
tests/hooks/base/test_private_compiler.py pins each fact.
"""

import dis
import re
import sys
import weakref
from collections import defaultdict, deque
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Node

from .frames import stack, variables_of
from .private_loops import MODULE_INTERNALS, buffers_and_children, compiled_from

Translator: TypeAlias = Any
"""Dynamo's interpreter of one frame. It has `f_code`, `f_globals`, `symbolic_locals`, `output`."""
Source: TypeAlias = Any
"""Dynamo's expression for an object, such as `L['self'].cell`."""

SEEN_COMPILING: weakref.WeakSet[CodeType] = weakref.WeakSet()
"""The functions that Dynamo has compiled under our patches. Like its cache, it outlasts them."""
_torch: Any = torch
ENTER_AUTOCAST, EXIT_AUTOCAST = _torch.amp._enter_autocast, _torch.amp._exit_autocast
_DEEPEST = 6


def is_loaded() -> bool:
    """Whether the script has imported Dynamo."""
    return "torch._dynamo.symbolic_convert" in sys.modules


def compile_function() -> tuple[Any, str]:
    """The function that does all the work of compiling one frame."""
    return _torch._dynamo.convert_frame, "_compile"


def step_method() -> tuple[type, str]:
    """The method that interprets one instruction."""
    return _torch._dynamo.symbolic_convert.InstructionTranslatorBase, "step"


def backend_method() -> tuple[type, str]:
    """The method that hands `(graph module, inputs)` to the backend, and returns what will run."""
    return _torch._dynamo.output_graph.OutputGraph, "call_user_compiler"


def missing_name() -> str | None:
    """The first of Dynamo's classes and methods that this file needs, and that is not there."""
    for name in (
        "convert_frame._compile",
        "symbolic_convert.InstructionTranslatorBase.step",
        "output_graph.OutputGraph.call_user_compiler",
        "output_graph.OutputGraph.is_root_tracer",
        "variables.LazyVariableTracker.is_realized",
        "variables.UserDefinedObjectVariable._base_vt",
        "variables.CellVariable",
        "source.LocalSource.get_value",
        "guards._get_closure_vars",
        "config.compiled_autograd",
    ):
        found = _torch._dynamo
        for part in name.split("."):
            if not hasattr(found, part):
                return f"torch._dynamo.{name}"
            found = getattr(found, part)
    return None


def is_for_export(output: Any) -> bool:
    """Whether Dynamo's graph will be saved, and so must not be wrapped."""
    return bool(output.export or output.package is not None)


def is_running(tx: Translator) -> bool:
    """Whether a frame has neither returned nor raised."""
    return tx in tx.output._current_tx


def replaces_c_function(tx: Translator | None) -> bool:
    """Whether a frame is one of Dynamo's versions in Python of functions such as `reduce`."""
    return tx is not None and "_dynamo.polyfills" in str(tx.f_globals.get("__name__"))


def original_offsets(tx: Translator) -> list[int | None]:
    """The offset in the code of each of `tx.instructions`, which Dynamo has rewritten."""
    offsets: dict[Any, deque[int]] = defaultdict(deque)
    start = None
    for each in dis.get_instructions(tx.f_code):
        start = each.offset if start is None else start
        if each.opname != "EXTENDED_ARG":
            offsets[each.opname, each.positions].append(start)
            start = None
    alike = (offsets[each.opname, each.positions] for each in tx.instructions)
    return [queue.popleft() if queue else None for queue in alike]


def last_node(tx: Translator) -> Node | None:
    """The node that was added to the graph last."""
    return next(iter(reversed(tx.output.graph.nodes)), None)


def surviving(node: Node | None) -> Node | None:
    """A node or, if Dynamo has since erased it, the nearest one before it."""
    while node is not None and node._erased:
        node = node.prev
    return node


def _unwrapped(output: Any, variable: Any) -> Any:
    """What a variable holds, if it is a closure's cell or a lazy variable that has been read."""
    kinds = _torch._dynamo.variables
    if type(variable) is kinds.CellVariable:
        assigned = output.side_effects.store_attr_mutations.get(variable, {})
        variable = assigned.get("cell_contents", variable.pre_existing_contents)
    return variable.unwrap() if _is_lazy(variable) else variable


def _is_lazy(variable: Any) -> bool:
    return issubclass(type(variable), _torch._dynamo.variables.LazyVariableTracker)


def module_source(tx: Translator, name: str) -> tuple[nn.Module, Source] | None:
    """The module in a local variable, and how the compiled function finds it."""
    variable = _unwrapped(tx.output, tx.symbolic_locals.get(name))
    if variable is None or variable.source is None:
        return None
    value = variable.peek_value() if _is_lazy(variable) else vars(variable).get("value")
    return (value, variable.source) if issubclass(type(value), nn.Module) else None


def contents(output: Any, variable: Any, depth: int = _DEEPEST) -> Any:
    """What a variable holds now, as nested lists, tuples and dicts with a node for each tensor.

    An object is a dict of its attributes. A lazy variable is left in, to be read again later.
    """
    kinds, variable = _torch._dynamo.variables, _unwrapped(output, variable)
    kind = type(variable)
    if _is_lazy(variable):
        return variable
    if issubclass(kind, kinds.TensorVariable):
        return variable.proxy.node
    if not depth:
        return None
    if issubclass(kind, kinds.lists.BaseListVariable):
        items = [contents(output, each, depth - 1) for each in variable.items]
        return tuple(items) if issubclass(kind, kinds.TupleVariable) else items
    if issubclass(kind, kinds.ConstDictVariable):
        keys = (_constant(output, key.vt) for key in variable.items)
        pairs = zip(keys, variable.items.values(), strict=True)
        return {key: contents(output, each, depth - 1) for key, each in pairs}
    if not issubclass(kind, kinds.UserDefinedObjectVariable):
        return _constant(output, variable)
    if variable._base_vt is None:
        return _attributes(output, variable, depth - 1)
    items = contents(output, variable._base_vt, depth)
    fields = getattr(vars(variable).get("tuple_cls"), "_fields", None)
    return dict(zip(fields, items, strict=True)) if fields else items


def _constant(output: Any, variable: Any) -> int | str | None:
    variable = _unwrapped(output, variable)
    if type(variable) is not _torch._dynamo.variables.ConstantVariable:
        return None
    return variable.value if type(variable.value) in (int, str) else None


def _attributes(output: Any, variable: Any, depth: int) -> dict[str, Any]:
    """The attributes that the traced code has assigned and, for a module, those it has read."""
    effects, found = output.side_effects, {}
    if issubclass(type(module := variable.value), nn.Module):
        buffers, children = buffers_and_children(module)
        if id(buffers) in effects.id_to_variable:
            found = contents(output, effects.id_to_variable[id(buffers)], 1)
        for name, value in (vars(module) | children).items():
            if name not in MODULE_INTERNALS and id(value) in effects.id_to_variable:
                found[name] = contents(output, effects.id_to_variable[id(value)], depth)
    assigned = effects.store_attr_mutations.get(variable, {})
    return found | {name: contents(output, each, depth) for name, each in assigned.items()}


def compiled_frame() -> FrameType:
    """The frame of Dynamo's version of a function, which has just called its graph."""
    return next(each for each in stack(sys._getframe(1)) if compiled_from(each.f_code))


def evaluate(sources: list[Source]) -> list[Any]:
    """The objects that the sources name in this call. Modules that are alike share a graph."""
    if not sources:
        return []
    frame = compiled_frame()
    code, cache = frame.f_code, dict[Any, Any]()
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    scope = {"L": variables_of(frame, names), "G": frame.f_globals}
    helpers = dict(_torch._dynamo.guards._get_closure_vars())
    return [source.get_value(scope, helpers, cache) for source in sources]


def was_traced(module: nn.Module | None) -> bool:
    """Whether Dynamo has met a module, or one around it."""
    return module is not None and any(map(is_part_of_module, module.parameters()))


def is_part_of_module(value: Any) -> bool:
    """Whether Dynamo has met a value as a parameter or a buffer."""
    return hasattr(value, "_dynamo_static_input_type")


def function_name(code: CodeType) -> str:
    """The name of the user's function, even if the code is its part after a graph break."""
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", code.co_name)


def compiles_backward() -> bool:
    """Whether compiled autograd is on, which would trace the nodes that we add."""
    dynamo = _torch._dynamo
    return bool(
        dynamo.config.compiled_autograd or dynamo.compiled_autograd.compiled_autograd_enabled
    )


def example_of(node: Node) -> Tensor | None:
    """The fake tensor that a node gave while it was traced."""
    value = node.meta.get("example_value")
    return value if isinstance(value, Tensor) else None


def example_bytes(example: Tensor) -> int:
    """The size of a fake tensor. `nbytes` would add a guard for each size that may change."""
    size = example.element_size()
    for each in example.shape:
        size *= each if isinstance(each, int) else (each.node.hint or 1)
    return size


def same_view_of(view: Tensor, base: Tensor) -> Tensor:
    """Takes from `base` the view that `view` is of its own base."""
    return view._view_func(base)  # type: ignore[attr-defined,no-any-return]


def hide_last_edge(function: Any) -> None:
    """Makes the nodes of a Function show Python no edge to their last input. The engine sees it."""
    edges = _torch._C._FunctionBase.next_functions.__get__
    function._backward_cls.next_functions = property(lambda node: (*edges(node)[:-1], (None, 0)))


def with_generator(operation: Any) -> Any:
    """The overload of a random operation that takes the same arguments and a generator, if any."""
    names = {each.name for each in operation._schema.arguments} | {"generator"}
    packet = operation.overloadpacket
    for other in (operation, *(getattr(packet, name) for name in packet.overloads())):
        if {each.name for each in other._schema.arguments} == names:
            return other
    return None


def argument_of(operation: Any, name: str, args: Any, kwargs: Any) -> Any:
    """What an operation was given for one of its parameters. None if it has no such parameter."""
    for position, each in enumerate(operation._schema.arguments):
        if each.name == name:
            return args[position] if position < len(args) else kwargs.get(name, each.default_value)
    return None


def fused_dropout(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A GPU's `native_dropout`, with a generator."""
    output, mask = _torch._fused_dropout(x, keep, generator)
    return output, mask.bool()

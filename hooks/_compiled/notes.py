"""Notes, while Dynamo traces, what its graph will not show: modules' calls, and loops."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch.fx import Node

from .._base import private_compiler as dynamo
from .._base.private_compiler import Source, Translator
from .._graph.targets import Builtin, new_target
from .._intercept.loops.bytecode import LoopCode
from .._intercept.loops.frames import CodeInfo
from .._intercept.taps import tap


class Enter(NamedTuple):
    """A function begins that is a method of a module, has a loop, or is `tap`."""

    code: CodeType
    globals: dict[str, Any]
    module: int | None
    """The number of its module among the graph's."""
    is_call: bool
    """It is that module's `forward`, and the tracer has not seen it begin."""
    values: Any
    """Its arguments, after `self`."""

    @property
    def is_tap(self) -> bool:
        return self.code is tap.__code__


class Move(NamedTuple):
    """The running function enters or leaves a loop, or comes to the start of an iteration."""

    offsets: tuple[int, int]
    """Of the instruction that it has run, and of the next one."""
    is_head: bool
    values: Any
    """The loops' variables, by name."""


class Leave(NamedTuple):
    """The running function returns."""

    values: Any
    """Its result."""


Note = Enter | Move | Leave


@dataclass(slots=True)
class FrameCopy:
    """Stands for a frame that `torch.compile` has removed, where loops are traced."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_back: Any = None
    variables: Callable[[], dict[str, Any]] = dict

    @property
    def f_locals(self) -> dict[str, Any]:
        return self.variables()


@dataclass(slots=True)
class _Function:
    """A function that Dynamo is tracing."""

    tx: Translator
    is_noted: bool = False
    loops_at: dict[int, tuple[LoopCode, ...]] = field(default_factory=dict)
    offsets: list[int | None] = field(default_factory=list)
    offset: int = -1


class Notes:
    """The notes on one graph, each with the node that it follows."""

    def __init__(self) -> None:
        self.notes: list[tuple[Node | None, Note]] = []
        self.modules: dict[Source, int] = {}
        self.called: set[int] = set()
        """The modules whose `forward` is part of the graph."""
        self.with_weights: set[int] = set()
        self.has_builtin = False
        self._functions: list[_Function] = []
        self._infos: dict[CodeType, CodeInfo] = {}

    def before_instruction(self, tx: Translator) -> None:
        """Called for each instruction that Dynamo interprets."""
        if tx.instruction_pointer is None or tx.f_code.co_flags & inspect.CO_GENERATOR:
            return
        functions = self._functions
        if not functions or functions[-1].tx is not tx:
            while functions and not dynamo.is_running(functions[-1].tx):
                self._leave(None)  # it has raised
            if not functions or functions[-1].tx is not tx:
                functions.append(self._enter(tx))
        function = functions[-1]
        if function.offsets and (offset := function.offsets[tx.instruction_pointer]) is not None:
            self._move(function, offset)
        operation = tx.instructions[tx.instruction_pointer].opname
        if operation in ("RETURN_VALUE", "RETURN_CONST") and tx.parent is not None:
            self._leave(tx.stack[-1] if operation == "RETURN_VALUE" else None)

    def _add(self, tx: Translator, note: Note) -> None:
        self.notes.append((dynamo.last_node(tx), note))

    def _enter(self, tx: Translator) -> _Function:
        code, function = tx.f_code, _Function(tx)
        if code not in self._infos:
            self._infos[code] = CodeInfo(FrameCopy(code, tx.f_globals))  # type: ignore[arg-type]
        info, (module, is_call) = self._infos[code], self._module_of(tx)
        is_tap = code is tap.__code__
        # The body of a checkpoint or of an autograd.Function is a graph of its own.
        if not ((module is not None or info.has_loops or is_tap) and tx.output.is_root_tracer()):
            return function
        values = _arguments(tx)[is_call:] if is_call or is_tap else ()
        self._add(tx, Enter(code, tx.f_globals, module, is_call, values))
        function.is_noted = True
        if info.has_loops:
            function.loops_at, function.offsets = info.loops_at, dynamo.original_offsets(tx)
        return function

    def _module_of(self, tx: Translator) -> tuple[int | None, bool]:
        """The module whose method is traced, and whether this is a call of it inside the graph."""
        code = tx.f_code
        is_forward = code.co_name == "forward"
        is_torch = str(tx.f_globals.get("__name__")).startswith("torch.")
        is_our_proxy = "_original_" in code.co_freevars
        if not code.co_argcount or is_our_proxy or (is_torch and not is_forward):
            return None, False
        if (found := dynamo.module_source(tx, code.co_varnames[0])) is None:
            return None, False
        module, source = found
        number = self.modules.setdefault(source, len(self.modules))
        is_call = is_forward and tx.parent is not None
        if is_call and number not in self.called:
            self.called.add(number)
            self.has_builtin |= isinstance(new_target(module), Builtin)
            if next(module.parameters(), None) is not None:
                self.with_weights.add(number)
        return number, is_call

    def _move(self, function: _Function, offset: int) -> None:
        tx, last, function.offset = function.tx, function.offset, offset
        before, loops = function.loops_at.get(last, ()), function.loops_at.get(offset, ())
        is_head = any(offset in loop.heads for loop in loops)
        if is_head or loops is not before:
            names = {name for loop in (*before, *loops) for name in (*loop.carried, *loop.assigned)}
            known = tx.symbolic_locals
            values = {name: dynamo.contents(tx.output, known[name]) for name in names & set(known)}
            self._add(tx, Move((last, offset), is_head, values))

    def _leave(self, result: Any) -> None:
        function = self._functions.pop()
        if function.is_noted:
            self._add(function.tx, Leave(dynamo.contents(function.tx.output, result)))

    def finish(self) -> None:
        """Called when the graph is complete."""
        while self._functions:
            self._leave(None)


def _arguments(tx: Translator) -> tuple[Any, ...]:
    """Those of a function that has just begun, in the order of its signature."""

    def value(name: str) -> Any:
        return dynamo.contents(tx.output, tx.symbolic_locals.get(name))

    names, rest, keywords = inspect.getargs(tx.f_code)
    values, count = list(map(value, names)), tx.f_code.co_argcount
    if rest is not None:
        values[count:count] = value(rest)
    return (*values, *(value(keywords).values() if keywords is not None else ()))

"""Notes, while Dynamo traces, what its graph will not show: modules' calls, and loops."""

import inspect
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from .._base import private_compiler as dynamo
from .._base.private_compiler import Source, Translator
from .._graph.targets import Builtin, new_target
from .._intercept.loops.bytecode import LoopCode
from .._intercept.loops.frames import CodeInfo, FrameCopy
from .._intercept.taps import tap


class Enter(NamedTuple):
    """A function begins that is a method of a module, has a loop, is folded over, or is `tap`."""

    number: int
    code: CodeType
    globals: dict[str, Any]
    module: int | None
    """The number of its module among the graph's."""
    is_call: bool
    """It is that module's `forward`, and the tracer has not seen it begin."""
    fold: tuple[int, int] | None
    """If `reduce` or the like calls it: the number of that one's caller, and the place in it."""
    values: Any
    """Its arguments, after `self`."""

    @property
    def is_tap(self) -> bool:
        return self.code is tap.__code__

    @property
    def is_generator(self) -> bool:
        """If so, it runs in turns with other functions, and has no `Leave`."""
        return bool(self.code.co_flags & inspect.CO_GENERATOR)


class Move(NamedTuple):
    """A function enters or leaves a loop, comes to the start of an iteration, or yields."""

    number: int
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
class _Function:
    """A function that Dynamo is tracing."""

    tx: Translator
    number: int | None = None
    """None if it is not noted."""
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
        self.with_state: set[int] = set()
        """Those of them that have parameters, or keep a tensor of the graph as an attribute."""
        self.has_builtin = False
        self._functions: list[_Function] = []
        self._generators: dict[Translator, _Function] = {}
        self._infos: dict[CodeType, CodeInfo] = {}

    def before_instruction(self, tx: Translator) -> None:
        """Called for each instruction that Dynamo interprets."""
        if (at := tx.instruction_pointer) is None:
            return
        functions = self._functions
        while functions and functions[-1].tx is not tx and not dynamo.is_running(functions[-1].tx):
            self._leave(None)  # it has raised
        if tx.f_code.co_flags & inspect.CO_GENERATOR:
            if tx not in self._generators:
                self._generators[tx] = self._enter(tx)
        elif not functions or functions[-1].tx is not tx:
            functions.append(self._enter(tx))
        function, operation = self._generators.get(tx) or functions[-1], tx.instructions[at].opname
        if function.offsets and (offset := function.offsets[at]) is not None:
            self._move(function, offset, is_yield=operation == "YIELD_VALUE")
        is_inlined = function is functions[-1] and tx.parent is not None
        if is_inlined and operation in ("RETURN_VALUE", "RETURN_CONST"):
            self._leave(tx.stack[-1] if operation == "RETURN_VALUE" else None)

    def _add(self, tx: Translator, note: Note) -> None:
        self.notes.append((dynamo.last_node(tx), note))

    def _info(self, tx: Translator) -> CodeInfo:
        if tx.f_code not in self._infos:
            self._infos[tx.f_code] = CodeInfo(FrameCopy(tx.f_code, tx.f_globals))
        return self._infos[tx.f_code]

    def _enter(self, tx: Translator) -> _Function:
        code, function, info = tx.f_code, _Function(tx), self._info(tx)
        (module, is_call), is_tap = self._module_of(tx), code is tap.__code__
        fold = self._fold_of(tx) if info.as_fold else None
        is_of_interest = module is not None or info.has_loops or info.has_folds or fold or is_tap
        # The body of a checkpoint or of an autograd.Function is a graph of its own.
        if not (is_of_interest and tx.output.is_root_tracer()):
            return function
        values = _arguments(tx)[module is not None :] if is_call or is_tap or fold else ()
        function.number = len(self.notes)
        self._add(tx, Enter(function.number, code, tx.f_globals, module, is_call, fold, values))
        if info.has_loops:
            function.loops_at, function.offsets = info.loops_at, dynamo.original_offsets(tx)
        return function

    def _fold_of(self, tx: Translator) -> tuple[int, int] | None:
        if dynamo.replaces_c_function(tx.parent):
            for caller in reversed(self._functions):
                if caller.number is not None and self._info(caller.tx).has_folds:
                    return caller.number, caller.tx.instruction_pointer
        return None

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
        is_call = is_forward and tx.parent is not None and not code.co_flags & inspect.CO_GENERATOR
        if is_call and number not in self.called:
            self.called.add(number)
            self.has_builtin |= isinstance(new_target(module), Builtin)
            if next(module.parameters(), None) is not None:
                self.with_state.add(number)
        return number, is_call

    def _move(self, function: _Function, offset: int, is_yield: bool) -> None:
        tx, last, function.offset = function.tx, function.offset, offset
        before, loops = function.loops_at.get(last, ()), function.loops_at.get(offset, ())
        is_head = any(offset in loop.heads for loop in loops)
        if function.number is not None and (is_head or is_yield or loops is not before):
            names = {name for loop in (*before, *loops) for name in (*loop.carried, *loop.assigned)}
            values = {name: _value(tx, name) for name in names & tx.symbolic_locals.keys()}
            self._add(tx, Move(function.number, (last, offset), is_head, values))

    def _leave(self, result: Any) -> None:
        function = self._functions.pop()
        if function.number is None:
            return
        tx, enter = function.tx, self.notes[function.number][1]
        self._add(tx, Leave(dynamo.contents(tx.output, result)))
        assert isinstance(enter, Enter)
        if enter.is_call and enter.module is not None and enter.module not in self.with_state:
            kept = nodes_in(_value(tx, tx.f_code.co_varnames[0]))
            if any(node.op != "placeholder" for node in kept):
                self.with_state.add(enter.module)

    def finish(self) -> None:
        """Called when the graph is complete."""
        while self._functions:
            self._leave(None)


def nodes_in(value: Any) -> list[Node]:
    """The nodes in nested lists, tuples and dicts, in order."""
    found: list[Node] = []
    map_arg(value, found.append)
    return found


def _value(tx: Translator, name: str) -> Any:
    return dynamo.contents(tx.output, tx.symbolic_locals.get(name))


def _arguments(tx: Translator) -> tuple[Any, ...]:
    """Those of a function that has just begun, in the order of its signature."""
    names, rest, keywords = inspect.getargs(tx.f_code)
    values, count = [_value(tx, name) for name in names], tx.f_code.co_argcount
    if rest is not None:
        values[count:count] = _value(tx, rest)
    return (*values, *(_value(tx, keywords).values() if keywords is not None else ()))

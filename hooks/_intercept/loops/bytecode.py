"""Finds the loops in a code object, and the variables that they carry, from its bytecode."""

import dis
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType
from typing import TypeVar

_BACKWARD_JUMPS = frozenset(
    opcode
    for name, opcode in dis.opmap.items()
    if "JUMP_BACKWARD" in name and "NO_INTERRUPT" not in name
)
_NO_FALLING_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_")
_VARIABLE_KINDS = ("FAST", "NAME", "DEREF", "GLOBAL")
_T = TypeVar("_T")


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """The vertices of a graph that can be reached from `starts`, those included."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


@dataclass(frozen=True, eq=False)
class LoopCode:
    """One `for` or `while` statement, a comprehension, or a function given to `reduce` (a fold)."""

    code: CodeType
    carried: tuple[str, ...]
    """The variables whose value one iteration may take from the one before."""
    assigned: tuple[str, ...] = ()
    """The variables that its body assigns."""
    attributes: frozenset[str] = frozenset()
    """The names of the attributes that it mentions."""
    heads: frozenset[int] = frozenset()
    """The offsets at which an iteration begins."""
    body: frozenset[int] = frozenset()
    """The offsets of its instructions."""
    is_for: bool = False
    """A `for` loop jumps back to its head after its last iteration too."""
    is_one_line: bool = False
    """It is all on one line, so Python reports no event until its first iteration is over."""
    is_fold: bool = False
    """It is a whole function, and each call of that is one iteration."""


def has_loop(code: CodeType) -> bool:
    """Whether code has a backward jump. It may still have no loop, but a `try`."""
    return not _BACKWARD_JUMPS.isdisjoint(code.co_code[::2])


def loops_in(code: CodeType) -> list[LoopCode]:
    """Finds each loop. Its body is all that lies on a path from a jump's target to the jump."""
    flow = _Flow(code)
    statements: dict[tuple[bool, int], tuple[set[int], set[int]]] = {}
    for jump in flow.instructions.values():
        head = jump.argval
        if jump.opcode not in _BACKWARD_JUMPS or not (body := flow.body(jump.offset, head)):
            continue
        # A `while` has a second head if it has a `continue`. Both include the statement's line.
        statement = False, min(flow.lines[offset] or sys.maxsize for offset in body)
        if flow.operation_at(head) == "FOR_ITER":
            statement = True, head
        heads, whole = statements.setdefault(statement, (set(), set()))
        heads.add(head)
        whole |= body
    return [flow.loop(heads, body, is_for) for (is_for, _), (heads, body) in statements.items()]


class _Flow:
    """The control-flow graph of a code object: which instructions can run just before which."""

    def __init__(self, code: CodeType) -> None:
        self._code, bytecode = code, dis.Bytecode(code)
        self.instructions = {each.offset: each for each in bytecode}
        self.lines = {
            offset: each.positions and each.positions.lineno
            for offset, each in self.instructions.items()
        }
        self._before: dict[int, set[int]] = defaultdict(set)
        for offset, following in pairwise(self.instructions):
            if not self.instructions[offset].opname.startswith((*_NO_FALLING_THROUGH, "RERAISE")):
                self._before[following].add(offset)
        for offset, each in self.instructions.items():
            if each.opcode in dis.hasjrel:
                self._before[each.argval].add(offset)
        for handler in bytecode.exception_entries:  # type: ignore[attr-defined]
            guarded = range(handler.start, handler.end, 2)
            self._before[handler.target] |= self.instructions.keys() & guarded

    def operation_at(self, offset: int) -> str:
        while self.instructions[offset].opname == "EXTENDED_ARG":
            offset += 2
        return self.instructions[offset].opname

    def body(self, jump: int, head: int) -> set[int]:
        """The offsets on a path from `head` to `jump`. Empty if it only ends an `except` block."""
        body = {head} | reachable([jump], lambda offset: self._before[offset] - {head})
        return set() if 0 in body else body

    def loop(self, heads: set[int], body: set[int], is_for: bool) -> LoopCode:
        lines = {line for offset in body if (line := self.lines[offset])} or {0}
        # The lines before a `break` never lead back, but they are part of the last iteration.
        inside = range(min(lines) + 1, max(lines) + 1)
        body |= {at for at, line in self.lines.items() if at > min(heads) and line in inside}
        uses: dict[str, dict[int, str]] = defaultdict(dict)
        assigned: dict[str, None] = {}
        attributes = set()
        for each in map(self.instructions.__getitem__, sorted(body)):
            if each.opname.endswith(("_ATTR", "_METHOD")):
                attributes.add(each.argval)
            for verb, name in _uses_of_variables(each):
                uses[name].setdefault(each.offset, verb)
                if verb == "STORE":
                    assigned[name] = None
        carried = [name for name in uses if self._is_read_first(uses[name], heads, body)]
        # An inner function may read and assign these.
        carried += [name for name in self._code.co_cellvars if name not in carried]
        return LoopCode(
            self._code,
            tuple(carried),
            tuple(assigned),
            frozenset(attributes),
            frozenset(heads),
            frozenset(body),
            is_for,
            is_one_line=len(lines) == 1,
        )

    def _is_read_first(self, uses: dict[int, str], heads: set[int], body: set[int]) -> bool:
        """Whether an iteration can read a variable before assigning it."""
        reads = [offset for offset, verb in uses.items() if verb == "LOAD"]
        others = body - uses.keys()
        return not heads.isdisjoint(reachable(reads, lambda offset: self._before[offset] & others))


def _uses_of_variables(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Each "LOAD" or "STORE" with its variable. STORE_FAST_LOAD_FAST, for one, has two."""
    operation, names = instruction.opname, instruction.argval
    if operation == "IMPORT_NAME" or not any(kind in operation for kind in _VARIABLE_KINDS):
        return []
    verbs = [word for word in operation.split("_") if word in ("LOAD", "STORE")]
    return list(zip(verbs, names if isinstance(names, tuple) else (names,), strict=False))

"""Runs a copy of a `torch.compile` FX graph eagerly, so that its timesteps can be recorded.

The copy (a `Program`) runs after the compiled graph, not instead of it. Its "notes" (`Enter`,
`Move`, `Leave`) mark the module calls and loop iterations that Dynamo inlined.
"""

from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg

from .._base import private_compiler as dynamo
from .._base.private import KERNELS
from .._base.trees import tensors_in
from .._intercept.forward import ForwardHandler
from .._intercept.loops.cursor import Cursor
from .._intercept.loops.frames import FrameCopy
from .._intercept.loops.session import Session
from .._intercept.loops.settrace import without_line_tracing
from .._intercept.taps import tap_inside
from .._replay.families import FAMILIES
from .notes import Enter, Leave, Move, nodes_in
from .program import Program
from .random_draws import Draws

_KERNEL_NAMES = {
    getattr(torch, name): name for each in FAMILIES for name in (each.kernel, f"{each.kernel}_cell")
}


class Interpreter:
    """Runs only the graph's operations, unseen by the tracer, as a trial of the copy."""

    def __init__(self, program: Program, inputs: list[Any], draws: Draws) -> None:
        """`inputs` holds the graph's inputs and then its constants. `draws` replays the RNG."""
        self._program, self._draws = program, draws
        self._values = dict(zip((*program.inputs, *program.constants), inputs, strict=True))
        self._steps = zip(program.steps, program.frees, strict=True)
        self._autocasts: list[Any] = []
        self.random: set[Node] = set()
        """The operations that have drawn random numbers."""

    def run(self) -> Any:
        """Runs the graph and returns its outputs. Always restores grad mode and autocast."""
        try:
            with torch.enable_grad(), without_line_tracing():
                self._run_steps()
            return map_arg(self._program.outputs, self._values.__getitem__)
        finally:
            self._values.clear()
            while self._autocasts:
                dynamo.EXIT_AUTOCAST(self._autocasts.pop())

    def _run_steps(self) -> None:
        for step, frees in self._steps:
            if isinstance(step, Node):
                count = self._draws.count
                self._compute(step, step.target, may_draw=True)
                if self._draws.count > count:
                    self.random.add(step)
            for node in frees:
                self._values.pop(node, None)

    def _compute(self, node: Node, function: Any, may_draw: bool) -> None:
        values = self._values
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if type(function) is str:
            function, args = getattr(args[0], function), args[1:]
        if may_draw:
            values[node] = self._draws.call(function, args, kwargs)
        else:
            values[node] = function(*args, **kwargs)
        if function is dynamo.ENTER_AUTOCAST:
            self._autocasts.append(values[node])
        elif function is dynamo.EXIT_AUTOCAST:
            self._autocasts.pop()


class TracedInterpreter(Interpreter):
    """Also reports each module call to the tracer, and each loop iteration to the `Session`."""

    def follow(
        self, session: Session | None, modules: list[nn.Module], random: Container[Node]
    ) -> Any:
        """Runs the copy with tracing. Only the operations in `random` may use random numbers."""
        self._session, self._modules, self._random = session, modules, random
        self._frame: Any = dynamo.compiled_frame()
        self._handlers: dict[Any, ForwardHandler] = {}
        self._calls: list[Enter] = []
        self._cursors: dict[int, tuple[Cursor, Any]] = {}
        """By number: each function whose loops are traced, with its frame."""
        self._result: Any = None
        """The nodes that the last function returned."""
        try:
            outputs = self.run()
            for cursor, frame in reversed(self._cursors.values()):  # those of generators
                cursor.close(frame)
            return outputs
        finally:
            self._handlers.clear()  # they refer to `self`
            self._frame = None

    def _run_steps(self) -> Any:
        """Runs until the present function returns, and gives its result."""
        values = self._values
        for step, frees in self._steps:
            if type(step) is Node:
                name = _KERNEL_NAMES.get(step.target)
                function = step.target if name is None else getattr(KERNELS, name)
                self._compute(step, function, may_draw=step in self._random)
            elif type(step) is Enter:
                self._enter(step)
            elif type(step) is Move and step.number in self._cursors:
                cursor, frame = self._cursors[step.number]
                frame.variables = map_arg(step.values, values.get)
                for offset in step.offsets:
                    cursor.at(frame, offset)
            elif type(step) is Leave:
                self._result = step.values
                return map_arg(step.values, values.get)
            for node in frees:
                values.pop(node, None)
        return None

    def _enter(self, note: Enter) -> None:
        args = map_arg(note.values, self._values.get)
        if note.is_generator:
            self._new_frame(note)
            return
        if note.is_call:
            if note.code not in self._handlers:  # the tracer tells `super().forward` by identity
                self._handlers[note.code] = ForwardHandler(partial(self._forward))
            assert note.module is not None
            self._calls.append(note)
            result = self._handlers[note.code].call(self._modules[note.module], *args)
        else:
            result = self._run_function(note)
        if note.is_tap:
            result = tap_inside(self._frame, *args)
        self._replace(self._result, result)

    def _forward(self, module: nn.Module, *args: Any) -> Any:
        """Runs in place of a module's `forward`. A hook may have replaced its arguments."""
        note = self._calls.pop()
        originals = self._replace(note.values, args)
        result = self._run_function(note)
        self._values |= {node: each for node, each in originals.items() if node in self._values}
        return result

    def _replace(self, nodes: Any, new: Any) -> dict[Node, Any]:
        """Sets the values of `nodes` to the tensors in `new`. Returns the values it replaced."""
        found, values = nodes_in(nodes), self._values
        tensors = [tensor for _, tensor in tensors_in(new)]
        if len(found) != len(tensors):
            return {}
        pairs = zip(found, tensors, strict=True)
        changed = {node: each for node, each in pairs if values.get(node, each) is not each}
        originals = {node: values[node] for node in changed}
        values |= changed
        return originals

    def _new_frame(self, note: Enter) -> Any:
        """Fakes a frame for the loop variables, under a parent frame that holds the module."""
        outer = FrameCopy(note.code, note.globals, self._frame)
        if note.module is not None:
            outer.variables[note.code.co_varnames[0]] = self._modules[note.module]
        frame = FrameCopy(note.code, note.globals, outer)
        session = self._session
        if session is not None and session.follows(info := session.info_of(frame)):
            self._cursors[note.number] = Cursor(session, info), frame
        return frame

    def _run_function(self, note: Enter) -> Any:
        caller, frame = self._frame, self._new_frame(note)
        fold_cursor, callee = None, frame.f_back
        if note.fold is not None and note.fold[0] in self._cursors and self._session is not None:
            fold_cursor, fold_caller = self._cursors[note.fold[0]]
            body = self._session.info_of(callee).as_fold
            assert body is not None
            fold_caller.f_lasti = note.fold[1]
            callee.variables[body.carried[0]] = map_arg(note.values[0], self._values.get)
            fold_cursor.before_fold(fold_caller, callee, body)
        self._frame = frame
        result = self._run_steps()
        self._frame = caller
        if note.number in self._cursors:
            self._cursors.pop(note.number)[0].close(frame)
        if fold_cursor is not None:
            fold_cursor.after_fold(callee, result)
        return result

"""The patches to Dynamo. They are made only once the script has imported it."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sidecar.terms.guards import own_errors
from sidecar.terms.terminal import say

from .._base import private_compiler as dynamo
from .._base.private import eager_shell
from .._base.self_test import compiler_failure
from .._intercept.loops.settrace import without_line_tracing
from .._intercept.patches import Function
from .._intercept.process import TRACER
from .graph import CompiledGraph
from .notes import Notes
from .program import Program

_NOTES = "sidecar_notes"  # on Dynamo's object for one graph


def patch_compiler() -> None:
    """Has each graph that is compiled from now on wrapped in a `CompiledGraph`."""
    if dynamo.is_loaded():
        return _patch_dynamo()
    compile_ = torch.compile

    @functools.wraps(compile_)
    @eager_shell
    def compile_and_patch(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_(*args, **kwargs)
        if not is_dynamo_compiling() and TRACER.is_open and dynamo.is_loaded():
            with TRACER.lock:
                _patch_dynamo()
        return compiled

    TRACER.patches.set(torch, "compile", compile_and_patch)


@functools.cache
def _stand_down(change: str) -> None:
    say(
        f"what runs inside torch.compile is not recorded, as torch {torch.__version__} has "
        f"changed its compiler ({change}). Training goes on"
    )


def _patch_dynamo() -> None:
    if (change := compiler_failure()) is not None:
        _stand_down(change)
        return
    for (owner, name), wrap in (
        (dynamo.compile_function(), _wrap_compile),
        (dynamo.step_method(), _wrap_step),
        (dynamo.backend_method(), _wrap_backend),
    ):
        if (original := getattr(owner, name)).__module__ != __name__:
            wrapper: Any = wrap(original)
            wrapper.__wrapped__ = original
            TRACER.patches.set(owner, name, wrapper)


def _wrap_compile(compile_frame: Function) -> Function:
    def compile_untraced(*args: Any, **kwargs: Any) -> Any:
        with without_line_tracing():
            return compile_frame(*args, **kwargs)

    return compile_untraced


def _wrap_step(step: Function) -> Function:
    def note_and_step(tx: dynamo.Translator) -> Any:
        state = vars(tx.output)
        if _NOTES not in state:
            state[_NOTES] = Notes()
            dynamo.SEEN_COMPILING.add(tx.f_code)
        try:
            if state[_NOTES] is not None:
                state[_NOTES].before_instruction(tx)
        except own_errors() as error:
            state[_NOTES] = None
            _stand_down(f"{type(error).__name__}: {error}")
        return step(tx)

    return note_and_step


def _wrap_backend(call_backend: Function) -> Function:
    def copy_and_compile(output: Any, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        notes, program = vars(output).get(_NOTES), None
        setattr(output, _NOTES, None)
        try:
            if notes is not None and not dynamo.is_for_export(output) and _trains(module):
                notes.finish()
                program, code = Program(notes, output, module, inputs), output.root_tx.f_code
        except own_errors() as error:
            _stand_down(f"{type(error).__name__}: {error}")
        real = call_backend(output, module, inputs, *args, **kwargs)
        if program is None:
            return real
        # Once `capture` has closed, Dynamo may compile the function again. That graph would also
        # serve the next `capture`, so it needs a copy too.
        for method in (dynamo.step_method(), dynamo.backend_method()):
            TRACER.patches.make_lasting(*method)
        return CompiledGraph(code, program, real)

    return copy_and_compile


def _trains(module: torch.fx.GraphModule) -> bool:
    """Whether any output of a graph has a gradient."""
    examples = map(dynamo.example_of, module.graph.output_node().all_input_nodes)
    return any(each is not None and each.requires_grad for each in examples)

"""What runs in the place of a compiled graph: the graph itself and, on some steps, its copy."""

import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from sidecar.terms.guards import own_errors
from sidecar.terms.terminal import say

from .._base import private_compiler as dynamo
from .._base.devices import capturing
from .._base.private import (
    hidden_from_modes,
    is_plain,
    next_node_id,
    node_id,
    readable,
    version,
    without_function_modes,
)
from .._base.private_kernels import is_ordinary
from .._graph.events import CallHidden, GraphCalled, LoopsHidden, Obstacle
from .._graph.targets import Builtin, CustomModule, Target
from .._intercept.contexts import plan_for
from .._intercept.loops.finder import LOOP_FINDER
from .._intercept.loops.frames import FrameCopy
from .._intercept.loops.known import location_of
from .._intercept.loops.session import Session
from .._intercept.plans import Plan
from .._intercept.process import TRACER
from . import join
from .interpreter import Interpreter, TracedInterpreter
from .program import Program
from .random_draws import CannotDraw, Draws, generator_states

_UNCOMPILE = "Put @torch.compiler.disable on the function with the loop"
_CHECKPOINT = (
    "its torch.compile graph runs under a checkpoint or a saved-tensor hook, whose savings "
    f"recording would undo. {_UNCOMPILE}"
)
_FOUND_LATE = (
    "its torch.compile graph turned out to be one timestep of a loop, after the first had run. It "
    "is recorded from the next step on"
)
_APPROXIMATE = (
    "a torch.compile graph gives other outputs than the eager copy from which it is recorded, "
    "because {}. Those records are marked approximate"
)


def _cannot_copy(cause: str) -> str:
    return f"its torch.compile graph cannot be run a second time, as {cause}. {_UNCOMPILE}"


class _GraphCall(NamedTuple):
    """A call of a graph since the last backward pass."""

    first_node: int
    is_copied: bool


class _GraphCalls:
    """The calls of all graphs. A function may have several, as its first call gets no state."""

    def __init__(self) -> None:
        self._pass = -1
        self._latest: dict[tuple[int, int], _GraphCall] = {}
        self._weights: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self.timesteps: weakref.WeakSet[CodeType] = weakref.WeakSet()
        """The functions that have been seen to be one timestep of a loop."""

    def before(self, step: int, code: CodeType, args: Any) -> _GraphCall | None:
        """This step's last call of a function on these weights, if this one may continue it."""
        if step != self._pass:
            self._pass, self._latest, self._weights = step, {}, weakref.WeakValueDictionary()
        nodes = [each.grad_fn for each in args if isinstance(each, Tensor)]
        newest = max(map(node_id, filter(None, nodes)), default=-1)
        calls = filter(None, map(self._latest.get, _keys(code, args)))
        return next((call for call in calls if call.first_node <= newest), None)

    def note(self, code: CodeType, args: Any, call: _GraphCall) -> None:
        """Notes a call that is about to be made."""
        self._latest |= dict.fromkeys(_keys(code, args), call)

    def copy_input(self, tensor: Tensor) -> Tensor:
        """The timesteps of a loop share one copy of each parameter."""
        if not isinstance(tensor, nn.Parameter):
            return join.copy_input(tensor) if tensor.requires_grad else tensor.clone()
        key = id(tensor), version(tensor), tensor.requires_grad
        if (copy := self._weights.get(key)) is None:
            copy = join.copy_input(tensor) if tensor.requires_grad else tensor.detach().clone()
            self._weights[key] = copy
        return copy


def _keys(code: CodeType, args: Any) -> list[tuple[int, int]]:
    weights = [id(each) for each in args if isinstance(each, nn.Parameter)]
    return [(id(code), weight) for weight in weights or [0]]


_CALLS = _GraphCalls()


class _Job(NamedTuple):
    """All that is decided and kept before the real graph runs."""

    modules: list[nn.Module]
    targets: dict[Target, Plan]
    session: Session | None
    inputs: list[Any]
    """Those that need no gradient are copies already, as the graph may change them."""
    nodes: list[tuple[Tensor, Any]]
    """Each of the script's tensors, with its `grad_fn`."""
    random_states: dict[torch.device, Tensor]
    first_node: int


class CompiledGraph:
    """Calls a compiled graph, and on recorded steps its copy. It outlives all handles."""

    def __init__(self, code: CodeType, program: Program, real: Any) -> None:
        self._code, self._program, self._real = code, program, real
        self._is_new = True
        self._obstacle = program.foreign and _cannot_copy(f"it calls {program.foreign}")
        self._random: set[Node] | None = None
        """The copy's random operations. None until its trial run."""
        self._like_inductor = self._has_differed = False

    def __call__(self, *args: Any) -> Any:
        job = None
        is_recorded, has_rules = self._is_new and TRACER.discoverer is not None, False
        for listener in TRACER.listeners:
            is_recorded = is_recorded or listener.follows_compiled()
            has_rules |= listener.has_rules
        if is_recorded or (has_rules and self._program.loops):
            job = self._attempt(self._prepare, args, is_recorded)
        outputs = self._real(*args)
        if job is not None:
            return self._attempt(self._run_copy, job, outputs) or outputs
        if TRACER.listeners and self._program.sources and not TRACER.thread.calls:
            self._attempt(self._show_boundary, args, outputs)
        return outputs

    def _show_boundary(self, args: Any, outputs: Any) -> None:
        """Sends `GraphCalled`: the function's inputs and outputs count as the hidden model's."""
        (module,) = dynamo.evaluate(self._program.sources[:1])
        if (entry := TRACER.find(module)) is not None and is_ordinary() and not capturing():
            data = tuple(each for each in args if not dynamo.is_part_of_module(each))
            name = dynamo.function_name(self._code)
            TRACER.send_event(entry.listeners, GraphCalled(name, data, outputs))

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        """Runs our own work. A failure only warns, even under rules, as they never act here."""
        try:
            with without_function_modes():
                return hidden_from_modes(work, *args)
        except own_errors() as error:
            for listener in list(TRACER.listeners):
                if not listener.has_rules:
                    listener.on_error(error)
            return None

    def _prepare(self, args: Any, is_recorded: bool) -> _Job | None:
        """Decides whether the copy is to run, and keeps what it will need. None if it is not."""
        program, self._is_new = self._program, False
        modules = dynamo.evaluate(program.sources)
        targets = self._targets(modules)
        session = LOOP_FINDER.session()
        earlier = _CALLS.before(TRACER.passes.begun, self._code, args)
        has_loop = session is not None and self._has_loop(session)
        if earlier is not None:
            _CALLS.timesteps.add(self._code)
        is_wanted = has_loop or self._code in _CALLS.timesteps or self._has_site(targets)
        obstacle = self._find_obstacle(args, targets, has_loop, earlier) if is_wanted else None
        is_copied = is_recorded and is_wanted and obstacle is None
        _CALLS.note(self._code, args, _GraphCall(next_node_id(), is_copied))
        if obstacle is not None:
            self._report_obstacle(obstacle, modules, targets, session)
        if not is_copied:
            return None
        given = [*args, *program.constants.values()]
        nodes = [(each, each.grad_fn) for each in given if isinstance(each, Tensor)]
        inputs = [
            _CALLS.copy_input(each) if isinstance(each, Tensor) and not each.requires_grad else each
            for each in given
        ]
        states = generator_states(program.devices if self._random != set() else ())
        return _Job(modules, targets, session, inputs, nodes, states, next_node_id())

    def _targets(self, modules: list[nn.Module]) -> dict[Target, Plan]:
        """The targets that the graph calls, each with its plan."""
        program, targets = self._program, {}
        for number, module in enumerate(modules):
            if (entry := TRACER.find(module)) is None:
                continue
            target, is_called = entry.target, number in program.called
            if is_called and target.kept_on_standby:
                target.kept_on_standby = False
                TRACER.registry.invalidate([target])
            if isinstance(target, CustomModule) and number in program.with_state:
                target.has_state = True
            plan = plan_for(entry)  # under `sidecar run`, this finds the model
            if is_called:
                targets[target], target.why_not_copied = plan, None
        return targets

    def _has_loop(self, session: Session) -> bool:
        """Whether the graph has a loop that is a site, or is being looked for."""
        frames = (FrameCopy(function.code, function.globals) for function in self._program.loops)
        return any(session.follows(session.info_of(frame)) for frame in frames)

    def _has_site(self, targets: dict[Target, Plan]) -> bool:
        """Whether the graph calls a site. An unknown module is tried once, if cheap or likely."""
        program, step = self._program, TRACER.passes.begun
        may_try = program.has_cell or program.is_small
        for target, plan in targets.items():
            if plan.is_active and not plan.spec.is_standby:
                if isinstance(target, Builtin) or plan.spec.named or target.history.longest > 1:
                    return True
                if may_try and target.last_called in (-1, step):
                    return True
        return program.has_tap

    def _find_obstacle(
        self, args: Any, targets: dict[Target, Plan], has_loop: bool, earlier: _GraphCall | None
    ) -> str | None:
        program = self._program
        with_rules = [each for each in TRACER.listeners if each.has_rules]
        if any(plan.steerers for plan in targets.values()) or (program.has_tap and with_rules):
            return Obstacle.COMPILED_RULE
        if has_loop and any(each.loop_demand() for each in with_rules):
            return Obstacle.COMPILED_RULE
        if capturing():
            return Obstacle.CUDA_GRAPH
        if not is_ordinary() or TRACER.thread.first_pass or not torch.is_grad_enabled():
            return _CHECKPOINT
        if dynamo.compiles_backward():
            return _cannot_copy("compiled autograd is on")
        for each in args:
            is_number = type(each) in (int, float, bool)
            if not (is_number or (isinstance(each, Tensor) and is_plain(each))):
                return _cannot_copy(f"an input, of type {type(each).__name__}, is no plain tensor")
        # The modules would lack their first timestep. Inside a `forward`, they are only its parts.
        is_late = earlier is not None and not earlier.is_copied and self._code.co_name != "forward"
        return self._obstacle or (_FOUND_LATE if is_late and targets else None)

    def _report_obstacle(
        self, obstacle: str, modules: Any, targets: dict[Target, Plan], session: Session | None
    ) -> None:
        """Warns that the built-ins are not recorded, else the loops, else the outermost module."""
        has_builtin = any(isinstance(each, Builtin) for each in targets)
        loops = [] if session is None else self._program.loops
        for target, plan in targets.items():
            TRACER.send_event(list(plan.recorders), CallHidden(target, obstacle))  # if it is a site
            if isinstance(target, Builtin) or not (has_builtin or loops):
                target.why_not_copied = obstacle
        is_named = has_builtin or any(target.history.longest > 1 for target in targets)
        if session is None or (is_named and obstacle is not Obstacle.COMPILED_RULE):
            return
        caller = location_of(dynamo.compiled_frame()).owner
        for function in loops:
            entry = None if function.module is None else TRACER.find(modules[function.module])
            session.hide(LoopsHidden(entry.target if entry else caller, obstacle))

    def _run_copy(self, job: _Job, outputs: Any) -> Any:
        """Runs the copy. Returns the outputs that the script is to get, or None for its own."""
        program = self._program
        if any(tensor.grad_fn is not node for tensor, node in job.nodes):
            self._obstacle = _cannot_copy("it writes a value with a gradient into an input")
        elif self._random is None:
            self._obstacle = self._try_out(job, outputs)
        if self._obstacle is not None or self._random is None:
            return self._report_obstacle(
                self._obstacle or "", job.modules, job.targets, job.session
            )
        with torch.enable_grad():
            inputs = [
                _CALLS.copy_input(each) if getattr(each, "requires_grad", False) else each
                for each in job.inputs
            ]
            copy = TracedInterpreter(program, inputs, Draws(job.random_states, self._like_inductor))
            copies = copy.follow(job.session, job.modules, self._random)
            pairs = join.pairs_of(outputs, copies, job.first_node)
            differs: Any = join.distance(pairs, program.is_half) > 1
            if readable(differs) and (differs := bool(differs)) and not self._has_differed:
                self._has_differed = True
                cause = "it draws other random numbers" if self._random else "it rounds differently"
                say(_APPROXIMATE.format(cause))
            return join.joined(outputs, pairs, TRACER.passes, differs)

    def _try_out(self, job: _Job, outputs: Any) -> str | None:
        """Runs the copy forward and backward by itself, and returns why that failed, if it did.

        A failure in the script's own backward pass would stop training. This also finds the random
        operations, and whether the backend draws as inductor does.
        """
        try:
            random, distance = self._trial_run(job, outputs, like_inductor=False)
            if random and distance > 0:
                self._like_inductor = bool(self._trial_run(job, outputs, True)[1] < distance)
        except CannotDraw as error:
            return _cannot_copy(f"{error} would draw from the script's generator")
        except join.CannotJoin as error:
            return _cannot_copy(str(error))
        except own_errors() as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            return _cannot_copy(f"it fails without the compiler ({summary})")
        self._random = random
        return None

    def _trial_run(self, job: _Job, outputs: Any, like_inductor: bool) -> tuple[set[Node], Tensor]:
        inputs, leaves = list(job.inputs), []
        with torch.enable_grad(), TRACER.passes.paused():
            for k, each in enumerate(inputs):
                if isinstance(each, Tensor):
                    leaves.append(each.detach().requires_grad_(each.requires_grad))
                    inputs[k] = leaves[-1].clone()
            copy = Interpreter(self._program, inputs, Draws(job.random_states, like_inductor))
            pairs = join.pairs_of(outputs, copy.run(), job.first_node)
            if roots := [each.copy for each in pairs if each.copy.requires_grad]:
                torch.autograd.backward(roots, list(map(torch.zeros_like, roots)))
        return copy.random, join.distance(pairs, self._program.is_half)

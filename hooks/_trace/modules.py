"""What happens around each call of a module's `forward`."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._base.private import cached_weights, eager, transforming
from .._base.trees import Path, outputs_in, positions, swap, tensors_in, unswap
from .._steering.splices import Splice, snapshot
from . import lookalikes, placing, plans
from .generic import GenericCall, is_plain_linear
from .graph import CACHED, CACHED_KINDS, key_of
from .parameters import mark_outputs
from .plans import thread
from .sequences import Place
from .tracks import Plan, Track

_serials = itertools.count()


class Frame:
    """A call in progress."""

    __slots__ = (
        *("args", "context", "inputs", "kernel", "keys", "kwargs", "lo", "plan", "serial"),
        *("function", "slots", "splice", "swapped", "track"),
    )

    def __init__(
        self, track: Track, plan: Plan | None, function: Any, args: Any, kwargs: Any
    ) -> None:
        self.function, self.swapped = function, list[Any]()
        self.track, self.plan, self.args, self.kwargs = track, plan, args, kwargs
        self.serial = next(_serials)
        self.kernel = False
        """It ran a built-in's kernel, which is then the site."""
        self.context: list[Any] | None = None
        self.splice: Splice | None = None

    def prepare(self, plan: Plan) -> None:
        self.lo = placing.now()
        self.slots = positions(self.function, len(self.args), self.kwargs) if self.kwargs else []
        self.inputs = tensors_in(self.args)
        for slot, value in zip(self.slots, self.kwargs.values(), strict=True):
            self.inputs += tensors_in(value, (slot,))
        if "inputs" in plan.groups:
            self.keys = [(path, key_of(x)) for path, x in self.inputs if x.requires_grad]
        if not plan.steerers:
            return
        if any(steerer.needs_context(self.track) for steerer in plan.steerers):
            self.context = [snapshot(self.arguments()), None]
        if not self.track.stock and (plan.named or self.track.eligible):
            self.splice = Splice(self.track, plan, [] if thread.segment else self.inputs)
            self.args, self.kwargs = swap((self.args, self.kwargs), self.splice.given, self.swapped)

    def arguments(self) -> tuple[Any, ...]:
        """All arguments, those given by keyword in the order of the signature."""
        named = sorted(zip(self.slots, self.kwargs, strict=True))
        return (*self.args, *(self.kwargs[name] for _, name in named))


@eager
def begin(function: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Frame | None:
    """None if the call is to run plainly."""
    track = plans.find(module)
    if track is None:
        return None
    standing = track.plan or plans.plan_of(track)
    plan = None if track.stock and not standing.steerers else plans.plan_for(track)
    if plan is None and not (
        standing.counters and any(c.parameters.frozen() for c in standing.counters)
    ):
        return None
    for outer in thread.frames:
        if outer.track is track:
            if outer is thread.frames[-1] and outer.function is not function:
                return None  # `super().forward()`
            track.looped = track.history.spans.recursive = True
    frame = Frame(track, plan, function, args, kwargs)
    if plan is not None:
        try:
            frame.prepare(plan)
        except Exception as error:
            plans.failed(plan, error)
            return None
    thread.frames.append(frame)
    return frame


@eager
def abandon() -> None:
    unswap(thread.frames.pop().swapped)


@eager
def finish(frame: Frame, output: Any) -> Any:
    track, plan = frame.track, frame.plan
    try:
        if plan is not None:
            if frame.context is not None:
                frame.context[1] = snapshot(output)
            if not (frame.kernel or track.stock):
                output = _observe(frame, plan, output)
        if track.plan is not None and track.plan.counters and not transforming():
            mark_outputs(track.plan.counters, output)
    except Exception as error:
        plans.failed(plan or Plan(), error)
    finally:
        abandon()
    return output


def _observe(frame: Frame, plan: Plan, output: Any) -> Any:
    track = frame.track
    if track.kind is not None:
        adopted = lookalikes.adopt(track, plan, frame.lo, frame.arguments(), output, frame.context)
        if adopted is not None:
            return adopted
    if frame.splice is not None and thread.segment is None:
        output = frame.splice.returned(output, frame.lo)
    outputs = outputs_in(output)
    if frame.splice is not None and frame.splice.adds_gradient and thread.segment is not None:
        made = [tensor for _, tensor in outputs]
        thread.segment.tie(made, [*made, *(tensor for _, tensor in frame.inputs)])
    for weight in cached_weights().values():
        if weight is not None and (node := weight.grad_fn) is not None:
            CACHED_KINDS.add(type(node))
            node.metadata[CACHED] = True  # type: ignore[index]
    if not (plan.named or track.look_for_state()):
        return output
    place = locate(track, plan, frame.lo, frame.inputs, outputs, search=_may_lead(frame, plan))
    if place is None or thread.segment is not None:
        return output
    call = GenericCall(track, plan, place)
    call.context = frame.context
    if frame.splice is not None:
        frame.splice.connect(call)
    if "inputs" in plan.groups:
        place.inputs = frame.keys + ([] if frame.splice is None else frame.splice.keys)
    if "params" in plan.groups:
        _note_parameters(call, frame)
    call.observe([(path, tensor) for path, tensor in outputs if tensor.grad_fn is not None])
    return output


def locate(
    track: Track,
    plan: Plan,
    lo: float,
    inputs: list[tuple[Path, Tensor]],
    outputs: list[tuple[Path, Tensor]],
    search: bool,
) -> Place | None:
    track.input_paths.update(path for path, _ in inputs)
    track.output_paths.update(path for path, _ in outputs)
    edges = [placing.edge_of(tensor) for _, tensor in outputs]
    shapes = [
        () if t.is_nested else tuple(t.shape)
        for (_, t), edge in zip(outputs, edges, strict=True)
        if edge
    ]
    track.visible = bool(shapes)
    return placing.place(
        track,
        plan,
        (lo, placing.now()),
        shapes[0] if shapes else None,
        (placing.edge_of(tensor) for _, tensor in inputs if search),
        edges if search else (),
    )


def _may_lead(frame: Frame, plan: Plan) -> bool:
    """A module called once per call of the one around it has no longer sequence than that one."""
    track, around = frame.track, thread.frames[-2] if len(thread.frames) > 1 else None
    if plan.named or track.looped or around is None:
        return True
    before, track.caller = track.caller, (around.track, around.serial)
    if before is not None:
        track.looped = before[0] is not around.track or before[1] == around.serial
    return track.looped or not (around.track.visible and around.track.eligible)


def _note_parameters(call: GenericCall, frame: Frame) -> None:
    """Read during the call: FSDP and `functional_call` put other tensors there afterwards."""
    module, place = call.track.module(), call.place
    trained = ((name, p) for name, p in module.named_parameters() if p.requires_grad)
    place.parameters = {key_of(parameter): name for name, parameter in trained}
    for prefix, inner in module.named_modules() if cached_weights() else ():
        prefix += "." * bool(prefix)
        for (owner, name), weight in cached_weights().items():
            if owner == id(inner) and weight is not None and weight.requires_grad:
                # The calls use the cached weight, and only its sum reaches the original.
                original = f"{prefix}parametrizations.{name}."
                kept = {k: n for k, n in place.parameters.items() if not n.startswith(original)}
                place.parameters = kept | {key_of(weight): prefix + name}
    if call.plan.timed and is_plain_linear(module) and frame.inputs:
        call.linear = call.keeper.keep(frame.inputs[0][1])

"""Explains why a module's calls were not seen, and how the user can fix that."""

from torch import nn

from .._base.modules import class_name, has_own_forward, is_scripted
from .._base.private import has_compiled
from .._base.private_compiler import was_traced
from .._graph.events import Obstacle
from .._graph.targets import Builtin, CustomModule, Target
from .._intercept.process import TRACER
from .index import SiteIndex

COPIED = (
    "a copy of it is trained, and `watch` and `steer` follow only the module that they are given. "
    "Give them each copy, or use `sidecar run`, which follows copies"
)
_TORCH_LAYERS = frozenset(dir(nn))


def why_unseen(index: SiteIndex, target: Target, is_for_rule: bool = False) -> str | None:
    """The cause and the fix, or None if nothing is known to hide the calls of this step."""
    module = target.module
    if is_scripted(module):
        if not is_for_rule and _is_in_recorded_loop(index, target):
            return None
        return "TorchScript hides its calls; use the module unscripted"
    if target.last_called >= index.since:
        if isinstance(target, CustomModule) and not target.has_visible_output:
            return "it returns no tensor that has a gradient, or none that can be found"
        return None
    if type(module) in TRACER.replicated:
        return "nn.DataParallel runs copies of it; use DistributedDataParallel"
    if not isinstance(target, Builtin) and has_own_forward(module):
        return (
            "its `forward` is replaced on the instance by one that hides its calls; replace "
            "it only after `capture`, `watch` or `steer` has begun"
        )
    if target.why_not_copied is None and not (has_compiled() and was_traced(module)):
        return None
    if is_for_rule:
        return Obstacle.COMPILED_RULE
    if target.why_not_copied is None and target.kept_on_standby:  # no graph of ours has it
        return Obstacle.COMPILED_EARLIER
    return target.why_not_copied


def _is_in_recorded_loop(index: SiteIndex, target: Target) -> bool:
    """Whether a module is a timestep, or part of one, of a loop whose state is recorded."""
    around = (target, *index.ancestors(target))
    in_loops = any(each in loop.inner for loop in index.loops() for each in around)
    return in_loops or not index.found.isdisjoint(around)


def may_hide_loop(target: Target) -> bool:
    """Whether an unseen module could be recurrent. A Linear or LayerNorm is not worth a warning."""
    module = target.module
    if is_scripted(module):
        name = class_name(module)
        return any(kind in name for kind in ("LSTM", "GRU", "RNN")) or name not in _TORCH_LAYERS
    return not type(module).__module__.startswith("torch.")

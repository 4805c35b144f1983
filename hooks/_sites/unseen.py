"""Why a module's calls are hidden from us."""

from torch import nn

from .._base.modules import class_name, has_own_forward, is_scripted
from .._base.private import has_compiled
from .._graph.targets import Builtin, CustomModule, Target
from .._intercept.process import TRACER
from .index import SiteIndex

COPIED = (
    "a copy of it is trained, and `watch` and `steer` follow only the module that they are given. "
    "Give them each copy, or use `sidecar run`, which follows copies"
)
_TORCH_LAYERS = frozenset(dir(nn))


def why_unseen(index: SiteIndex, target: Target) -> str | None:
    """The cause and the fix, or None if nothing is known to hide the calls of this step."""
    module = target.module
    if is_scripted(module):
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
    if has_compiled():
        return (
            "it runs inside a torch.compile graph; compile the modules around it, or put "
            "@torch.compiler.disable on the function with the loop"
        )
    return None


def may_hide_loop(target: Target) -> bool:
    """A hidden Linear or LayerNorm is hardly a recurrence, and naming each would bury the rest."""
    module = target.module
    if is_scripted(module):
        name = class_name(module)
        return any(kind in name for kind in ("LSTM", "GRU", "RNN")) or name not in _TORCH_LAYERS
    return not type(module).__module__.startswith("torch.")

"""Counts the forward passes of each DistributedDataParallel, and those that `join()` fills in."""

import functools
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from .._base import private
from .._base.private_distributed import JOIN_HOOK
from .._graph.events import Joined
from .patches import Function
from .tracer import DdpPasses, Tracer


def patch_data_parallel(tracer: Tracer) -> None:
    """Keeps `tracer.ddp_passes` up to date, and sends `Joined`."""

    def passes_of(ddp: DistributedDataParallel) -> DdpPasses:
        return tracer.ddp_passes.setdefault(ddp, DdpPasses())

    notify = Join.notify_join_context

    @functools.wraps(notify)
    @private.eager
    def count_and_notify(joinable: Any) -> Any:
        """DDP calls this in every forward pass, within `join()` or not."""
        if not is_dynamo_compiling() and isinstance(joinable, DistributedDataParallel):
            passes_of(joinable).run += 1
        return notify(joinable)

    def wrap_main(main_hook: Function) -> Function:
        def shadow_and_count(hook: Any) -> None:
            main_hook(hook)
            passes_of(hook.ddp).shadowed += 1

        return shadow_and_count

    def wrap_post(post_hook: Function) -> Function:
        def finish_and_notify(hook: Any, is_last_joiner: bool) -> None:
            post_hook(hook, is_last_joiner)
            tracer.send_event(tracer.listeners, Joined())

        return finish_and_notify

    tracer.patches.set(Join, "notify_join_context", staticmethod(count_and_notify))
    tracer.patches.wrap(JOIN_HOOK, "main_hook", wrap_main)
    tracer.patches.wrap(JOIN_HOOK, "post_hook", wrap_post)

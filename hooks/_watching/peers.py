"""Works out which ranks and steps a model's steps are aggregated with, using no collective.

By default they are all ranks' steps of the same number. That is wrong for DDP over a subgroup, and
after a `join()` in which this rank ran out of inputs first.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from sidecar.terms.events import EventKind
from sidecar.terms.terminal import say
from sidecar.terms.words import shortlist

from .._base.private_distributed import has_subgroups
from .._intercept.process import TRACER
from .._intercept.tracer import DdpPasses
from .._recording.sender import IN_GROUP, LazySender

_NO_DDP = (
    "the job has process subgroups, and no one DDP group holds this model. Its aggregate takes "
    "all ranks for copies of one model; if they are not, read each rank's own rows in `stats`"
)
_UNEVEN = (
    "join() let other ranks go on, and this rank cannot tell by how many steps. From here on its "
    "aggregate may pair unrelated steps; read each rank's own rows in `stats`"
)


class Peers:
    """Follows the DDP wrapper around one model, to see its process group and its `join()`."""

    def __init__(
        self,
        parameter_ids: Callable[[], set[int]],
        lazy_sender: LazySender,
        emit: Callable[[EventKind, dict[str, Any]], None],
        is_explicit: bool,
    ) -> None:
        self._parameter_ids, self._lazy_sender, self._emit = parameter_ids, lazy_sender, emit
        self._passes: DdpPasses | None = None
        self._groups: set[tuple[int, ...]] = set()
        self._other_ddps: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counted = DdpPasses()
        # Every rank calls `watch` at the same point, but `sidecar run` finds a model when it runs.
        self._before = {
            id(each): replace(each) for each in TRACER.ddp_passes.values() if is_explicit
        }
        self._fewest_forwards: int | None = None
        self._has_checked_group = False
        self.is_needed = True
        """Whether `before_step` must be called on steps that are not recorded too."""
        self._said: set[str] = set()

    def before_step(self) -> None:
        """Called for each step, before anything of it is sent. It may rename the model."""
        if (passes := self._find()) is not None:
            forwards, self._counted.run = passes.run - self._counted.run, passes.run
            if self._fewest_forwards is None or forwards < self._fewest_forwards:
                self._fewest_forwards = forwards  # the fewest, since evaluation adds to some
            if passes.shadowed > self._counted.shadowed:  # before the model's first forward pass
                self._counted.shadowed = passes.shadowed
                self._warn(_UNEVEN)
        if not self._has_checked_group and self._lazy_sender.connect() is not None:
            self._rename_if_in_subgroup()
        self.is_needed = bool(TRACER.ddp_passes) or not self._has_checked_group

    def steps_missed(self) -> int:
        """Called when a `join()` ends. The steps that other ranks took while this one waited."""
        if (passes := self._find()) is None or passes.shadowed == self._counted.shadowed:
            return 0
        missed, self._counted.shadowed = passes.shadowed - self._counted.shadowed, passes.shadowed
        if self._fewest_forwards not in (None, 1):
            self._warn(_UNEVEN)
            return 0
        self._emit(EventKind.JOINED_EARLY, {"steps": missed})
        return missed

    def _find(self) -> DdpPasses | None:
        """The pass counts of the first DDP that has run with the model's parameters."""
        if self._passes is not None:
            return self._passes
        for ddp, passes in list(TRACER.ddp_passes.items()):
            if ddp in self._other_ddps:
                continue
            if self._parameter_ids().isdisjoint(map(id, ddp.module.parameters())):
                self._other_ddps.add(ddp)
                continue
            self._groups.add(tuple(dist.get_process_group_ranks(ddp.process_group)))
            if self._passes is None:
                self._passes, self._has_checked_group = passes, False
                self._counted = self._before.get(id(passes), self._counted)
        return self._passes

    def _rename_if_in_subgroup(self) -> None:
        """Renames a model that only some ranks share, so that it is aggregated apart."""
        self._has_checked_group, sender = True, self._lazy_sender.sender
        if sender is None or not has_subgroups():
            return
        if len(self._groups) != 1:
            self._warn(_NO_DDP, aloud=dist.get_rank() == 0)
            return
        [ranks] = self._groups
        if len(ranks) == dist.get_world_size():
            return
        name = f"{sender.name}{IN_GROUP}{min(ranks)}"
        self._lazy_sender.sender = replace(sender, name=name)
        sender.link.subgroup(name, len(ranks))
        self._emit(EventKind.SUBGROUP, {"ranks": ranks})
        if dist.get_rank() == min(ranks):
            say(f"{sender.name} of ranks {shortlist(ranks, 8)} is recorded apart, as {name}")

    def _warn(self, reason: str, aloud: bool = True) -> None:
        """Marks the run, and says once that its aggregate may be wrong."""
        if reason in self._said:
            return
        self._said.add(reason)
        self._emit(EventKind.RANKS_UNPAIRED, {"reason": reason})
        if aloud and (sender := self._lazy_sender.sender) is not None:
            say(f"rank {sender.link.rank}: {sender.name}: {reason}")

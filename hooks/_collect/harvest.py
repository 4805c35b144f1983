"""All that is collected from one backward pass, for one destination."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.private import without_autocast
from .._replay.scan import plain_maths
from .._sites import Site
from .._trace.passes import Arrival, Graph, Pass
from .._trace.sequences import Sequence
from .._trace.tracks import Track
from . import builtin, generic, loops
from .edges import Edges
from .entering import Entering, of_one_call
from .pieces import Sink
from .uses import Uses


class Harvest:
    def __init__(
        self,
        sink: Sink,
        now: Pass,
        sites: list[Site],
        tensors: list[tuple[Site, Tensor]],
        groups: set[str],
    ) -> None:
        self.sink, self.sites, self._now = sink, sites, now
        self._readers: list[Edges | Uses] = [Uses(sink, site, now, x) for site, x in tensors]
        self._followers: list[Any] = []
        self._entering: dict[Track, Entering] = {}
        for site in sites:
            track = site.track
            now.recorded.add(track)
            if not track.history.spans.starts:
                continue
            if track.kind is None and not track.is_tap and groups & {"inputs", "params"}:
                self._readers.append(Edges(sink, site, now))
            looped = not track.fused or track.history.longest > 1
            if looped and sink.statistics and "state" in groups and track not in self._entering:
                self._entering[track] = Entering(site, now)
        self._reaching = [site for site in sites if "reach" in groups and self._follows(site)]
        self.extend(now.graph)

    def _follows(self, site: Site) -> bool:
        track = site.track
        if track.kind is None:
            return self.sink.asked_by_name("reach.output")
        return track.history.indirect and any(self.sink.wants(site, f"reach.{s}") for s in "hc")

    def extend(self, graph: Graph) -> None:
        for reader in self._readers:
            reader.attach(graph)
        for site in self._reaching:
            self._followers += loops.follow(self.sink, site, self._now, graph)

    def finish(self, owner: object) -> set[Track]:
        """Hands every piece to the sink. Returns the sites that the pass reached."""
        reached: dict[Track, list[tuple[Any, Arrival]]] = {site.track: [] for site in self.sites}
        for call, arrival in self._now.arrivals.items():
            if call.track in reached and owner in call.plan.recorders and arrival.grads:
                reached[call.track].append((call, arrival))
                call.keeper.check()
                if call.differentiated:
                    arrival.second_order = self._now.second_order(call)
        with torch.no_grad(), without_autocast():
            for site in self.sites:
                if calls := reached[site.track]:
                    collector = generic if site.track.kind is None else builtin
                    with plain_maths():
                        collector.collect(self.sink, site, calls, partial(self._count, site, calls))
            for reader in (*self._readers, *self._followers):
                reader.finish()
        return {track for track, calls in reached.items() if calls}

    def _count(self, site: Site, calls: list[Any], sequence: Sequence) -> Tensor | None:
        if not self.sink.statistics:
            return None
        if site.track.fused and len(sequence.shapes) == 1:
            return next(of_one_call(site, c, a) for c, a in calls if c.place.sequence is sequence)
        entering = self._entering.get(site.track)
        return None if entering is None else entering.counts(sequence)

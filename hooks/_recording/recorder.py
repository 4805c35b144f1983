"""The engine behind `capture` and `watch`: what to record, and what could not be."""

from typing import Any

from torch import nn

from sidecar.terms.signals import groups_of, matches

from .. import _sites
from .._base.failures import warn
from .._base.options import Options, Scale
from .._collect.harvest import Harvest
from .._collect.pieces import Piece
from .._sites import Site
from .._trace import models, patches
from .._trace.clients import ONLY_IN_BACKWARD, Client
from .._trace.keeping import ChangedInPlace
from .._trace.passes import Graph, Pass
from .._trace.tracks import Plan, Track

EARLY = "its forward pass ran before it was due"
UNREACHED = "the backward pass reached no site"
_CHANGED = "a tensor was changed in place before it was read; later steps copy it"
_GRAPHED = "it runs inside a CUDA graph, which recording would break"
_TORCH_LAYERS = frozenset(dir(nn))


class Take:
    """What one pass gives one recorder. A subclass decides what to keep of each piece."""

    statistics = False

    def __init__(self, recorder: "Recorder", scale: Scale) -> None:
        self._recorder, self.scale = recorder, scale
        self.wants, self.asked_by_name = recorder.wants, recorder.asked_by_name
        self.missed: list[str] = []
        self._pieces: list[tuple[Piece, Any]] = []

    def keep(self, piece: Piece) -> Any:
        raise NotImplementedError

    def add(self, piece: Piece) -> None:
        self._pieces.append((piece, self.keep(piece)))

    def miss(self, site: Site, signal: str, reason: str) -> None:
        self.missed.append(reason)
        self._recorder.not_captured(site.name, f"{signal}: {reason}")

    def numbered(self) -> list[tuple[Piece, int, Any]]:
        """Each piece with the number of its sequence, in the order of the forward pass."""
        serials: dict[Track, set[int]] = {}
        for piece, _ in self._pieces:
            serials.setdefault(piece.site.track, set()).add(piece.sequence.serial)
        numbers = {s: n for some in serials.values() for n, s in enumerate(sorted(some))}
        starts = {track: min(some) for track, some in serials.items()}
        found = [(piece, numbers[piece.sequence.serial], kept) for piece, kept in self._pieces]
        return sorted(found, key=lambda x: (starts[x[0].site.track], x[0].site.layer, x[1]))


class Recorder(Client):
    statistics = False

    def __init__(
        self, model: Any, sites: tuple[str, ...] | None, signals: tuple[str, ...], options: Options
    ) -> None:
        super().__init__(model, options)
        self.patterns, self.signals = sites, signals
        self.preferred.update(sites or ())
        self.groups = {group for signal in signals for group in groups_of(signal)}
        self.misses: dict[tuple[str, str], None] = {}
        self._errors: set[str] = set()
        self._wanted: dict[tuple[str, bool], bool] = {}
        self._candidates: dict[Track, list[Site]] = {}
        self._bare = [
            (Site(name, Track(None), named=True), tensor)
            for name, tensor in self.tensors.items()
            if (sites is None or any(_sites.chooses(pattern, name) for pattern in sites))
            and any(matches(signal, "param") or signal == "param.*" for signal in signals)
        ]
        self._trouble: str | None = None

    def check(self, model: Any) -> None:
        try:
            self.survey()
            _sites.check_sites(self, model, "sites", self.patterns or ())
            _sites.check_dims(self, model)
            _sites.check_signals(self, self.patterns, self.signals)
        except BaseException:
            patches.uninstall()
            raise

    def survey(self) -> None:
        super().survey()
        self._candidates.clear()

    def candidates(self, track: Track) -> list[Site]:
        known = self._candidates.get(track)
        if known is None or (track.kind is None and not track.stock):
            known = self._candidates[track] = _sites.candidates(self, track, self.patterns)
        return known

    def sites_of(self, track: Track) -> list[Site]:
        return [site for site in self.candidates(track) if site.named or track in self.found]

    def sites(self) -> list[Site]:
        likely = (t for t in self.paths if self.is_default(t) or self._is_named(t))
        return [site for track in likely for site in self.sites_of(track)]

    def _is_named(self, track: Track) -> bool:
        path = self.paths[track]
        return path in (self.patterns or ()) or path in self.options.time_dim

    def wants(self, site: Site, signal: str) -> bool:
        key = (signal, site.track.kind is None and signal.startswith("reach."))
        if key not in self._wanted:
            # Backward runs twice through a module that is not built in, so "all" leaves that out.
            patterns = [p for p in self.signals if not (key[1] and p in ("all", "*"))]
            self._wanted[key] = any(matches(pattern, signal) for pattern in patterns)
        return self._wanted[key]

    def asked_by_name(self, signal: str) -> bool:
        return any(p not in ("all", "*") and "reach" in groups_of(p) for p in self.signals)

    def contribute(self, track: Track, plan: Plan) -> None:
        super().contribute(track, plan)
        candidates = self.candidates(track)
        if not self.armed or (track.kind is not None and self.patterns and not candidates):
            return
        # With exact paths alone, no other module's loops matter.
        if not candidates and all(p in self.paths.values() for p in self.patterns or ()):
            return
        plan.recorders.append(self)
        if candidates:
            plan.groups |= self.groups
            plan.named |= any(site.named for site in candidates)
            plan.timed |= any(site.time_dim is not None for site in candidates)
            plan.statistics |= self.statistics
            plan.always_copy |= not self.statistics

    def take(self, scale: Scale) -> Take:
        raise NotImplementedError

    def begin(self, now: Pass) -> None:
        try:
            if self.armed and self.find_sites():
                self.invalidate()
            if now.capturing:  # chosen or not: its replays will run no Python
                self._trouble = _GRAPHED if self.armed else None
                for site in self.sites():
                    self.not_captured(site.name, _GRAPHED)
            elif self.armed:
                take = self.take(self.options.scale(now.scale))
                now.state[self] = Harvest(take, now, self.sites(), self._bare, self.groups)
        except Exception as error:
            self.fail(error)

    def extend(self, now: Pass, graph: Graph) -> None:
        try:
            if self in now.state:
                now.state[self].extend(graph)
        except Exception as error:
            now.failure = error

    def gather(self, now: Pass) -> Take | str:
        """What the pass gave, or the reason why it gave nothing."""
        harvest: Harvest | None = now.state.pop(self, None)
        if harvest is not None and now.failure is not None:
            self.fail(now.failure)
        trouble, self._trouble = self._trouble, None
        if now.raised:
            return "the backward pass raised an exception"
        if harvest is None or trouble is not None:
            return trouble or EARLY
        try:
            reached = harvest.finish(self)
        except ChangedInPlace:
            return _CHANGED
        except Exception as error:
            self.fail(error)
            trouble, self._trouble = self._trouble, None
            return str(trouble)
        take: Take = harvest.sink  # type: ignore[assignment]
        reasons = self._explain(now, {site.track for site in harvest.sites}, reached)
        if take.numbered():
            if EARLY in reasons.values():
                for track in (track for track in reasons if reasons[track] == EARLY):
                    self.not_captured(self.paths[track], EARLY)
            return take
        if not (reasons or take.missed or any(self in c.plan.recorders for c in now.arrivals)):
            return EARLY
        return next(iter([*reasons.values(), *take.missed]), UNREACHED)

    def _explain(self, now: Pass, sites: set[Track], reached: set[Track]) -> dict[Track, str]:
        """The modules whose parameters got a gradient from calls that we did not see."""
        reasons: dict[Track, str] = {}
        fired = [track for track in now.fired.get(self, ()) if track is not None]
        for track, path in self.paths.items():
            if (
                track in reached
                or (track.called >= self.since and track not in sites)
                or not self.candidates(track)
            ):
                continue
            # Mixed-precision libraries replace the whole model's `forward`, which hides no site.
            wrapped = (
                reached and track not in self._parents and models.has_own_forward(track.module())
            )
            suspect = track in sites or (_may_loop(track) and not wrapped)
            reason = self.why_unseen(track) if suspect else None
            if reason is None and (track not in sites or track.history.last is not None):
                continue
            if not any(self.inside(inner, track) for inner in fired):
                continue
            if reason is None:
                known = next((why for name, why in self.misses if name == path), None)
                reasons[track] = known or EARLY
            elif track in sites or not any(self.inside(track, outer) for outer in reasons):
                reasons[track] = reason
                self.not_captured(path, reason)
        return reasons

    def called_in_backward(self, track: Track) -> None:
        if self.sites_of(track):
            self.not_captured(self.paths[track], ONLY_IN_BACKWARD)

    def called_in_capture(self, track: Track) -> None:
        if self.sites_of(track):
            self.not_captured(self.paths[track], _GRAPHED)

    def not_captured(self, site: str, reason: str) -> None:
        if (site, reason) not in self.misses:
            self.misses[site, reason] = None
            warn(f"site {site!r} is not captured: {reason}")
            self.tell("not_captured", {"site": site, "reason": reason})

    def fail(self, error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        self._trouble = f"recording failed with {text}"
        if type(error).__name__ not in self._errors:
            self._errors.add(type(error).__name__)
            warn(f"{self._trouble}. Training goes on")
            self.tell("capture_error", {"error": text})

    def tell(self, kind: str, detail: dict[str, Any]) -> None:
        """Stores an event, where there is a place for one."""


def _may_loop(track: Track) -> bool:
    """A hidden Linear or LayerNorm is hardly a recurrence, and naming each would bury the rest."""
    module = track.module()
    if module is not None and models.is_scripted(module):
        name = models.class_name(module)
        return any(kind in name for kind in ("LSTM", "GRU", "RNN")) or name not in _TORCH_LAYERS
    return not type(module).__module__.startswith("torch.")

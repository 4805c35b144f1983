"""A process under `sidecar run`: it finds the script's models as they are called."""

import atexit
import gc
import multiprocessing.util
import os
import time
from typing import Any

import torch
from torch import nn

from sidecar.client import Link, open_link
from sidecar.client.telling import report
from sidecar.protocol.launch import Launch

from . import _sites
from ._base.failures import warn
from ._base.options import Options
from ._matches import Matches
from ._recording.courier import Courier
from ._recording.watch import Watch, class_name, names_at, numbered
from ._sites import Site
from ._steering.rules import clamp
from ._steering.steer import Steering
from ._trace import backward, models, patches, plans
from ._trace.tracks import TAPS, TRACKS, Track, every_tap, track_of

_FREE_SCANS, _SCAN_SHARE = 20, 0.02  # after that many, scans may take this share of the time


class _Found(Watch):
    """A model that nobody named. It stays silent unless it turns out to hold a site."""

    explicit = False

    def __init__(self, launcher: "_Launcher", model: Any) -> None:
        super().__init__(model, launcher.launch.choice, launcher.options)
        self._launcher, self._class = launcher, class_name(model)

    def candidates(self, track: Track) -> list[Site]:
        ours = not track.claimed and self._launcher.owners.setdefault(track, self) is self
        return super().candidates(track) if ours else []

    def speaks(self) -> bool:
        if self.link is None and (self.sites() or self.misses):
            self._launcher.enrol(self, self._class)
        return self.link is not None and bool(self.sites() or self.misses)

    def tell(self, kind: str, detail: dict[str, Any]) -> None:
        self.speaks()
        super().tell(kind, detail)

    def adopt(self, tap: Track, name: str) -> None:
        super().adopt(tap, name)
        tap.discovered = True


class _Clamping(Steering):
    explicit = False


def _is_ours(track: Track) -> bool:
    return not all(client.explicit for client in track.clients)


class _Launcher:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.options = Options(launch.choice.time_dim, launch.choice.batch_dim)
        self.rules = tuple(clamp(c.sites, c.signals, (c.low, c.high)) for c in launch.clamps)
        self.watches: list[_Found] = []
        self.steerings: list[Steering] = []
        self.reset()

    def reset(self) -> None:
        """Also in a forked child, which is a rank only if it runs a backward pass itself."""
        for client in (*self.watches, *self.steerings):
            client.close()
        self.watches, self.steerings = [], []
        self.owners: dict[Track, _Found] = {}
        self._link: Link | None = None
        self._courier: Courier | None = None
        self._names: set[str] = set()
        self._matches = Matches(self.launch.choice, self.rules)
        self._scans, self._scanning, self._born = 0, 0.0, time.monotonic()
        self._pid: int | None = None
        self._unchecked = list(self.rules)
        for track in (*TRACKS.values(), *every_tap()):
            track.discovered, track.plan = False, None

    def discover(self, track: Track) -> None:
        track.discovered = True
        try:
            if _is_ours(track):
                return
            if track.is_tap:
                self._adopt_tap(track)
            else:
                module = track.module()
                # A loss or an activation, perhaps made anew at every step, is not worth a scan.
                if track.eligible or not type(module).__module__.startswith("torch.nn."):
                    self._add(self._outermost(module))
        except Exception as error:
            if self.rules:
                raise
            warn(f"a model is not recorded: {type(error).__name__}: {error}")

    def _adopt_tap(self, track: Track) -> None:
        name = next((name for name, tap in TAPS.items() if tap is track), None)
        if name is None:
            return  # it is inside a module that holds no parameters
        if all(watch.has_modules for watch in self.watches):
            self._add({})
        for client in (*self.watches, *self.steerings):
            if not client.has_modules:
                client.adopt(track, name)

    def _modules(self) -> list[nn.Module]:
        """Not a registration hook: that gives wrong names after a deepcopy or a load."""
        started = time.monotonic()
        if self._scans >= _FREE_SCANS and self._scanning > _SCAN_SHARE * (started - self._born):
            return []
        found = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
        self._scans, self._scanning = self._scans + 1, self._scanning + time.monotonic() - started
        return [module for module in found if "_modules" in vars(module)]

    def _outermost(self, module: nn.Module) -> nn.Module:
        parents: dict[int, nn.Module] = {}
        for parent in self._modules():
            for child in parent.children():
                parents.setdefault(id(child), parent)
        while id(module) in parents:
            module = parents.pop(id(module))
        return models.unwrap(module)

    def _add(self, model: Any) -> None:
        if isinstance(model, nn.Module) and _is_ours(track_of(model)):
            return
        self._retire(model)
        watch = _Found(self, model)
        watch.open()
        self.watches.append(watch)
        if self.rules:
            self.steerings.append(_Clamping(model, self.rules, self.options))
            self.steerings[-1].open()

    def _retire(self, model: Any) -> None:
        """Closes what has died, and what a larger model now holds before it has been recorded."""
        held = {id(module) for module in model.modules()} if isinstance(model, nn.Module) else set()
        for client in (*self.watches, *self.steerings):
            roots = client.roots()
            inside = any(id(root) in held for root in roots) and not getattr(client, "name", "")
            if client.has_modules and (not roots or inside):
                self._note_matches()
                client.close()
        self.watches = [watch for watch in self.watches if not watch.closed]
        self.steerings = [steering for steering in self.steerings if not steering.closed]
        self.owners = {track: w for track, w in self.owners.items() if not w.closed}

    def before_backward(self) -> None:
        if self._pid is None and torch.utils.data.get_worker_info() is None:
            try:
                self._become_rank()
            except Exception as error:
                if self.rules:
                    raise
                warn(f"this process is not recorded: {type(error).__name__}: {error}")
        if self._unchecked and self._pid is not None:
            self._check_rules()

    def _become_rank(self) -> None:
        self._pid = os.getpid()
        # Scripted and compiled models pass no wrapper of ours, but must be named.
        modules = self._modules()
        inner = {id(child) for module in modules for child in module.children()}
        roots = [models.unwrap(module) for module in modules if id(module) not in inner]
        for root in sorted(roots, key=models.is_scripted, reverse=True):
            known = {key for watch in self.watches for key in watch.parameters.ids()}
            # The module that was scripted may still be alive, with the same parameters.
            if {id(parameter) for parameter in root.parameters()} - known:
                self._add(root)
        try:
            self._link = open_link(self.launch.destination, self.launch.choice)
            self._courier = Courier(self._link)
        except Exception as error:
            warn(f"this process is not recorded: {error}")
        atexit.register(self._report)
        multiprocessing.util.Finalize(None, self._report, exitpriority=1)
        self._note_matches()

    def _check_rules(self) -> None:
        """A typo must not train unclamped for a week. But the recurrent model may come later."""
        self._unchecked = [
            rule
            for rule in self._unchecked
            if not any(r is rule for s in self.steerings for t in s.paths for r, _ in s.targets(t))
        ]
        if self._unchecked and any(
            s.is_default(track) for s in self.steerings for track in s.paths
        ):
            self._note_matches()
            raise ValueError(
                f"--clamp: {self._unchecked[0]!r} matches no site with that signal. The models "
                f"have: {_sites.shortlist(self._matches.sites)}"
            )

    def enrol(self, watch: _Found, base: str) -> None:
        watch.name = numbered(base, self._names | names_at(self.launch.destination))
        self._names.add(watch.name)
        watch.link, watch.courier = self._link, self._courier
        watch.destination = self.launch.destination
        self._note_matches()

    def _note_matches(self) -> None:
        self._matches.note(self.watches, self.steerings)

    def _report(self) -> None:
        if self._pid != os.getpid():
            return
        self._pid = -1
        self._note_matches()
        for detail in self._matches.missing():
            (report if self._link is None else self._link.event)("no_match", detail)


def activate(launch: Launch) -> None:
    """Called once the script has imported torch. Nothing else happens until a module is called."""
    if plans.discover is not None:
        return
    launcher = _Launcher(launch)
    plans.discover, backward.first_backward = launcher.discover, launcher.before_backward
    os.register_at_fork(after_in_child=launcher.reset)
    patches.reinstall()

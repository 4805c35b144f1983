"""What `capture`, `watch` and `steer` have in common: a model, and the sites in it."""

import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from torch import nn

from .._base.options import Options
from .._base.private import has_compiled
from . import models, passes
from .parameters import Parameters
from .passes import Graph, Pass
from .tracks import REPLICATED, Plan, Track, every_tap, track_of

OPEN: list["Client"] = []
ONLY_IN_BACKWARD = "it runs only during backward. Of all checkpoints, use torch.utils.checkpoint"
_SHORTEST = 3  # calls in a sequence, for a module to be a site without being named


class Client:
    explicit = True
    """The user made it, and not the launcher."""

    def __init__(self, model: Any, options: Options) -> None:
        roots, self.tensors = models.parts(model)
        self._roots = {path: weakref.ref(root) for path, root in roots.items()}
        self._held = roots if self.explicit else None  # it may be a ModuleList made for the call
        self.options = options
        self.armed, self.closed = True, False
        self.paths: dict[Track, str] = {}
        self.found: set[Track] = set()
        """The modules that have been seen in a loop. They stay sites, so that names are stable."""
        self._parents: dict[Track, Track] = {}
        self.since = passes.begun
        """A module last called before this many passes took no visible part in the current step."""
        self.preferred: set[str] = set(options.time_dim)
        """The paths that the user gave, for a module that has several."""
        self.parameters = Parameters(self)

    @property
    def has_modules(self) -> bool:
        return bool(self._roots)

    def roots(self) -> list[nn.Module]:
        """Those that are still alive."""
        return [root for ref in self._roots.values() if (root := ref()) is not None]

    def survey(self) -> None:
        """Reads the model's structure. It changes nothing, so a wrong argument can still raise."""
        roots = {path: root for path, ref in self._roots.items() if (root := ref()) is not None}
        paths = {track: name for track, name in self.paths.items() if track.is_tap}
        modules = list(models.tree(roots, self.preferred))
        whole = "(model)" if any(path == "model" for path, _, _ in modules) else "model"
        for path, module, parent in modules:
            track = track_of(module)
            paths[track] = path or whole
            if parent is None:
                track.looped = True  # whatever calls it is not ours to compare it with
            else:
                self._parents[track] = track_of(parent)
        for track in self.paths.keys() - paths.keys():
            self._leave(track)
        self.paths = paths

    def open(self) -> None:
        from . import patches

        patches.install()
        OPEN.append(self)
        self.refresh()
        for tap in every_tap():
            tap.plan = None  # so that it is offered to us
        for tensor in self.tensors.values():
            self.parameters.hook(tensor, None)

    def refresh(self) -> None:
        from . import patches

        if self.closed:
            return
        self.survey()
        for track in self.paths:
            if self not in track.clients:
                track.clients.append(self)
            if (module := track.module()) is not None:
                patches.wrap_class(type(module))
                self.parameters.hook_module(track)
        self.parameters.frozen()
        self.invalidate()

    def invalidate(self) -> None:
        for track in self.paths:
            track.plan = None

    def adopt(self, tap: Track, name: str) -> None:
        if tap not in self.paths:
            self.paths[tap] = name
            tap.clients.append(self)
            tap.plan = None

    def _leave(self, track: Track) -> None:
        if self in track.clients:
            track.clients.remove(self)
        track.plan = None

    def close(self) -> None:
        from . import patches

        if self.closed:
            return
        self.closed, self.armed = True, False
        if self in OPEN:
            OPEN.remove(self)
        for track in self.paths:
            self._leave(track)
        self.parameters.unhook()
        patches.uninstall()

    def find_sites(self) -> bool:
        """Adds the outermost modules whose calls have formed a sequence. True if there is one."""
        count = len(self.found)
        for track in self.paths:
            longest = track.history.longest
            if longest < _SHORTEST or not track.eligible or self.is_default(track):
                continue
            around = self._parents.get(track)
            while around is not None:
                if self.is_default(around) and around.history.longest >= longest:
                    break
                around = self._parents.get(around)
            else:
                self.found.add(track)
        return len(self.found) > count

    def is_default(self, track: Track) -> bool:
        return track.kind is not None or track.is_tap or track in self.found

    def inside(self, track: Track, outer: Track) -> bool:
        around: Track | None = track
        while around is not None and around is not outer:
            around = self._parents.get(around)
        return around is outer

    def why_unseen(self, track: Track) -> str | None:
        """Why a module's calls are hidden from us, if they are."""
        module = track.module()
        if module is not None and models.is_scripted(module):
            return "TorchScript hides its calls; use the module unscripted"
        if track.called >= self.since:
            unread = track.kind is None and not track.visible
            return (
                "it returns no tensor that has a gradient, or none that can be found"
                if unread
                else None
            )
        if type(module) in REPLICATED:
            return "nn.DataParallel runs copies of it; use DistributedDataParallel"
        if track.kind is None and models.has_own_forward(module):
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

    def contribute(self, track: Track, plan: Plan) -> None:
        """Says what it wants from a module's calls."""
        self.parameters.hook_module(track)  # FSDP shows the real ones only during a call

    def poll(self) -> None: ...
    def begin(self, now: Pass) -> None: ...
    def extend(self, now: Pass, graph: Graph) -> None: ...
    def end(self, now: Pass) -> None: ...
    def verify(self, now: Pass) -> None: ...
    def optimizer_stepped(self, optimizer: Any) -> None: ...
    def called_in_backward(self, track: Track) -> None: ...
    def called_in_capture(self, track: Track) -> None: ...
    def called_in_transform(self, track: Track) -> None: ...

    def fail(self, error: Exception) -> None:
        """A recorder goes on after any failure of ours. Steering does not."""
        raise error

    def safely(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.fail(error)


class Handle:
    """What the user holds."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def close(self) -> None:
        """Stops it. The model is then as it was."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

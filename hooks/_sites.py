"""Choosing sites and signals by name, and refusing names that can never match."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from sidecar.terms.signals import GROUPS, groups_of, matches

from ._trace import models
from ._trace.clients import Client
from ._trace.sequences import Place, Sequence
from ._trace.tracks import Track

_LISTED = 40


@dataclass(frozen=True, slots=True)
class Site:
    name: str
    track: Track
    layer: int = 0
    """In a fused module, counting both directions."""
    named: bool = False
    time_dim: int | None = None
    batch_dim: int | None = None

    def locate(self, place: Place) -> tuple[Sequence, int, int]:
        """A call's sequence, its first timestep, and how many it has."""
        sequence, index = place.position(self.named)
        first = sequence.start(index, self.time_dim)
        return sequence, first, sequence.start(index + 1, self.time_dim) - first


def candidates(client: Client, track: Track, patterns: tuple[str, ...] | None) -> list[Site]:
    """The sites of a module that the patterns choose. Those not `named` must be default sites."""
    path = client.paths[track]
    if track.kind is not None:
        return [
            Site(path + ending, track, layer, True, 0 if track.fused else None)
            for layer, ending in enumerate(track.layers())
            if patterns is None
            or any(chooses(p, path) or chooses(p, path + ending) for p in patterns)
        ]
    options = client.options
    named = track.is_tap or path in (patterns or ()) or path in options.time_dim
    if patterns is not None and not any(chooses(pattern, path) for pattern in patterns):
        return []
    return [Site(path, track, 0, named, *options.dims(path))]


def chooses(pattern: str, name: str) -> bool:
    return pattern == name or fnmatchcase(name, pattern)


def listing(client: Client) -> list[str]:
    """Every name that could be given as a site, the built-in ones first."""
    tracks = sorted(client.paths, key=lambda track: not client.is_default(track))
    names = [client.paths[t] + ending for t in tracks if _callable(t) for ending in t.layers()]
    return [*client.tensors, *names]


def shortlist(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return (", ".join(names[:_LISTED]) or "none") + more


def exists(client: Client, pattern: str) -> bool:
    return any(chooses(pattern, name) for name in client.tensors) or any(
        _callable(track) and candidates(client, track, (pattern,)) for track in client.paths
    )


def check_sites(client: Client, model: Any, option: str, patterns: Iterable[str]) -> None:
    from ._trace.taps import may_be_tapped

    for pattern in patterns:
        if not exists(client, pattern) and not may_be_tapped(pattern, model):
            raise ValueError(
                f"{option}: no site matches {pattern!r}. This model has: "
                f"{shortlist(listing(client))}"
            )


def check_dims(client: Client, model: Any) -> None:
    for option in ("time_dim", "batch_dim"):
        dims = getattr(client.options, option)
        check_sites(client, model, option, [site for site in dims if site != "*"])


def could_give(client: Client, patterns: tuple[str, ...] | None, signal: str) -> bool:
    """Whether any chosen site could have a signal. What a module returns is not yet known."""
    if signal in ("all", "params", "param") and client.tensors:
        return True
    for track in client.paths:
        if not (_callable(track) and candidates(client, track, patterns)):
            continue
        if any(matches(signal, name) for name in signals_of(track)):
            return True
        numbered = signal.removeprefix("reach.").partition(".")[0] in ("input", "output")
        if numbered and not track.stock and groups_of(signal):
            return True
    # A tap may yet appear.
    taps = patterns is None or not all(exists(client, pattern) for pattern in patterns)
    return taps and any(matches(signal, name) for name in ("output", "reach.output"))


def signals_of(track: Track) -> list[str]:
    module = track.module()
    names = [] if track.kind is None else track.kind.signals(module)
    if not track.stock:
        names += ["output", "reach.output"]
        if module is not None:
            names += ["input", *(f"param.{name}" for name, _ in module.named_parameters())]
    return names


def check_signals(client: Client, sites: tuple[str, ...] | None, signals: tuple[str, ...]) -> None:
    """A group may be empty for this model, as long as something else is not."""
    missing = [signal for signal in signals if not could_give(client, sites, signal)]
    wrong = missing if len(missing) == len(signals) else [s for s in missing if s not in GROUPS]
    if wrong:
        chosen = [t for t in client.paths if _callable(t) and candidates(client, t, sites)]
        chosen = [track for track in chosen if track.kind is not None] or chosen
        names = [*(name for track in chosen for name in signals_of(track))]
        names += ["param"] * bool(client.tensors)
        raise ValueError(f"no site here has the signal {wrong[0]!r}. They have: {shortlist(names)}")


def _callable(track: Track) -> bool:
    """Not a mere container, such as a ModuleList."""
    module = track.module()
    if module is None or models.is_scripted(module):
        return True
    return models.has_own_forward(module) or any(
        "forward" in vars(cls) for cls in type(module).__mro__ if cls.__name__ != "Module"
    )

"""`watch`: records a model's steps into a run."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from sidecar.client import open_link
from sidecar.client.reporting import stand_down
from sidecar.protocol.descriptors import TooManyOpenFiles
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.terms.errors import UsageError
from sidecar.terms.incidents import parse_trace
from sidecar.terms.sizes import AUTO, parse_max_size

from .._base.options import Dims, LossScale, Names, Options, site_patterns, whole_number
from .._base.self_test import require_supported_torch
from .._base.versions import UnsupportedTorch
from .._graph.targets import Target
from .._intercept.process import TRACER
from .._recording.capture import chosen_signals
from .._recording.record_copier import RecordCopier
from .._recording.sender import ModelSender, numbered
from .._sites.copies import CopyGuard
from .._sites.handle import Handle
from .._sites.unseen import COPIED, may_hide_loop
from .watcher import Watcher, names_in_use


@dataclass
class _OwnLink:
    """The host of a watcher that the user made. It gives the watcher a link of its own."""

    destination: Destination
    config: RecordConfig
    name: str | None
    is_explicit: bool = True

    def accepts(self, watcher: Watcher, target: Target) -> bool:
        return True

    def sender_for(self, watcher: Watcher) -> ModelSender:
        taken = names_in_use(self.destination)
        if self.name in taken:
            raise UsageError(
                f"another model is already watched as {self.name!r}. Choose another name="
            )
        link = open_link(self.destination, self.config)
        name = self.name or numbered(watcher.class_name, taken)
        return ModelSender(name, self.destination, link, RecordCopier(link))

    named_sender = sender_for


class Recording(Handle):
    """What `watch` returns. Closing it waits until the sidecar has stored every step."""

    def __init__(self, watcher: Watcher, sender: ModelSender) -> None:
        super().__init__(watcher.close)
        self._watcher, self._sender = watcher, sender
        self._guard = CopyGuard(watcher, watcher.index, self._may_record, self._on_copy)
        if TRACER.discoverer is None:  # `sidecar run` records the copies
            self._guard.open()

    def _may_record(self, target: Target) -> bool:
        """Whether a target is a site, or might prove to be one if it were called."""
        watcher = self._watcher
        if watcher.sites():
            return bool(watcher.sites_of(target))
        return bool(watcher.candidates(target)) and may_hide_loop(target)

    def _on_copy(self, target: Target, is_certain: bool) -> None:
        self._watcher.problems.miss(self._watcher.index.paths[target], COPIED)

    def close(self) -> None:
        self._guard.close()
        super().close()
        self._sender.link.close()


def watch(
    model: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    connect: str | None = None,
    sites: Names | None = None,
    signals: Names | None = None,
    time_dim: Dims = None,
    batch_dim: Dims = None,
    loss_scale: LossScale = None,
    every: int | None = None,
    max_size: int | str | None = AUTO,
    tensors: bool = False,
    on_full: Literal["drop", "block"] = "drop",
    start_step: int = 0,
    name: str | None = None,
    job: str | None = None,
    key: str | os.PathLike[str] | None = None,
    resume: bool = False,
    incidents: Literal["off", "locate", "save"] = "locate",
    trace: int | tuple[int, int] | range | str | None = None,
    health: bool = True,
    loops: bool = True,
) -> Handle:
    """Records every `every`th backward pass of a model, until closed or until the process ends.

    With `out`, a sidecar is started that writes to that folder. With `connect`, records go to one
    that `sidecar serve` runs. `signals` defaults to "state", and `every` to 10. `max_size`, such
    as "2GB" or None, limits the folder. It defaults to 10GB, unless `every` is given.
    """
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= 200):
        raise UsageError(f"name must be a text of 1 to 200 characters, not {name!r}")
    if on_full not in ("drop", "block"):
        raise UsageError(f"on_full must be 'drop' or 'block', not {on_full!r}")
    if incidents not in ("off", "locate", "save"):
        raise UsageError(f"incidents must be 'off', 'locate' or 'save', not {incidents!r}")
    if trace is not None and incidents == "off":
        raise UsageError("trace needs incidents. Leave out incidents='off'")
    options = Options.of(time_dim, batch_dim, loss_scale, loops)
    config = RecordConfig(
        sites=None if sites is None else site_patterns(sites),
        signals=chosen_signals(model, signals),
        time_dim=dict(options.time_dim),
        batch_dim=dict(options.batch_dim),
        every=RecordConfig().every if every is None else whole_number("every", every, 1),
        max_size=parse_max_size(max_size, has_every=every is not None),
        tensors=bool(tensors),
        start_step=whole_number("start_step", start_step, 0),
        incidents=incidents,
        trace=None if trace is None else parse_trace(trace),
        health=bool(health),
        loops=options.loops,
    )
    destination = Destination(
        out=None if out is None else os.fspath(out),
        connect=connect,
        key=None if key is None else os.fspath(key),
        job=job,
        resume=bool(resume),
        on_full=on_full,
    )
    try:
        require_supported_torch()
        watcher = Watcher(model, config, options, _OwnLink(destination, config, name))
        watcher.check_names()
        sender = watcher.connect()
    except (UnsupportedTorch, TooManyOpenFiles) as error:  # no fault of the arguments
        stand_down(str(error))
        return Handle(lambda: None)
    assert sender is not None
    watcher.open()
    TRACER.registry.claim(watcher.index.paths)
    return Recording(watcher, sender)

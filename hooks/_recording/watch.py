"""`watch`: counts a model's steps, and sends the chosen ones to a sidecar."""

import os
import time
import weakref
from typing import Any, Literal

from torch import nn

from sidecar.client import Link, open_link
from sidecar.protocol.launch import Choice, Destination
from sidecar.protocol.record import Record

from .._base.options import Dims, LossScale, Names, Options, Scale, site_patterns, whole_number
from .._trace import clients, models, passes
from .._trace.clients import Handle
from .._trace.passes import Pass
from .._trace.tracks import IN_FLIGHT, Plan, Track
from .capture import chosen_signals
from .courier import Courier
from .payload import Reducing
from .recorder import EARLY, UNREACHED, Recorder, Take


class Watch(Recorder):
    statistics = True

    def __init__(self, model: Any, choice: Choice, options: Options) -> None:
        super().__init__(model, choice.sites, choice.signals, options)
        self.choice, self.name = choice, ""
        self.destination: Destination | None = None
        self.link: Link | None = None
        self.courier: Courier | None = None
        self.step, self.update, self.micro = choice.start_step, 0, 0
        self.armed = self.step % choice.every == 0
        self._ended = self.since
        self.told: list[str] = []
        self._optimizers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def take(self, scale: Scale) -> Take:
        return Reducing(self, scale, self.choice.tensors)

    def contribute(self, track: Track, plan: Plan) -> None:
        super().contribute(track, plan)
        if self.sites_of(track):
            plan.counters.append(self)

    def begin(self, now: Pass) -> None:
        self.poll()
        super().begin(now)

    def end(self, now: Pass) -> None:
        stepped = self in now.fired
        if not stepped and self.armed and now.recorded and self.parameters.frozen():
            stepped = any(self in c.plan.recorders and self.sites_of(c.track) for c in now.arrivals)
        if not stepped or self.closed:
            return
        owed = False
        try:
            if self.armed:
                owed = self._deliver(now)
        except Exception as error:
            self.fail(error)
        self.step, self.micro = self.step + 1, self.micro + 1
        self.since, self._ended = self._ended, passes.begun  # a forward pass may be a step early
        armed = owed or self.step % self.choice.every == 0
        if armed != self.armed:
            self.armed = armed
            self.invalidate()

    def _deliver(self, now: Pass) -> bool:
        """True if the next forward pass is to be recorded in this one's place."""
        take = self.gather(now)
        chosen = self.step % self.choice.every == 0
        # Two kinds of pass may alternate, and `every` must not always pick the one without sites.
        owed = take == EARLY or (take == UNREACHED and bool(self.sites()))
        if not self.speaks():
            return owed
        assert self.link is not None and self.courier is not None
        sites = [site.name for site in self.sites()] + list(self.tensors)
        if sites != self.told:
            self.told = sites
            self.tell("sites", {"sites": sites})
        if isinstance(take, Reducing):
            try:
                blocks, parts, size = take.lay_out()
            except Exception as error:  # out of memory, most likely
                self.fail(error)
                take = f"recording failed with {type(error).__name__}"
            else:
                scaler = take.scale is not None and not isinstance(self.options.loss_scale, float)
                when = (self.step, time.time(), self.update, self.micro)
                self.courier.send(Record(self.name, *when, size, blocks, scaler), parts)
                IN_FLIGHT.add(self)
                self.poll()
        if isinstance(take, str) and (chosen or not owed):
            self.link.drop(self.name, self.step, self.update, self.micro, take)
        return owed

    def speaks(self) -> bool:
        return self.link is not None

    def tell(self, kind: str, detail: dict[str, Any]) -> None:
        if self.link is not None:
            self.link.event(kind, {"model": self.name, **detail}, self.step)

    def optimizer_stepped(self, optimizer: Any) -> None:
        """Two optimizers for one model, or one inside another, make one update."""
        if self.micro and not self._optimizers.get(optimizer):
            ours = self.parameters.ids()
            groups = optimizer.param_groups
            theirs = (id(parameter) for group in groups for parameter in group["params"])
            # Taps alone have no parameters by which to know their optimizer.
            self._optimizers[optimizer] = not ours or not ours.isdisjoint(theirs)
        if self.micro and self._optimizers[optimizer]:
            self.update, self.micro = self.update + 1, 0
        self.poll()

    def poll(self) -> None:
        if self not in IN_FLIGHT:
            return
        try:
            if self.courier is None or not self.courier.poll():
                IN_FLIGHT.discard(self)
        except Exception as error:
            IN_FLIGHT.discard(self)
            self.fail(error)

    def close(self) -> None:
        link = None if self.closed else self.link
        super().close()
        IN_FLIGHT.discard(self)
        if link is not None and self.explicit:
            link.close()


def class_name(model: Any) -> str:
    return models.class_name(models.unwrap(model)) if isinstance(model, nn.Module) else "model"


def names_at(destination: Destination) -> set[str]:
    """The names of the models that this process is sending to a run."""

    def run_of(place: Destination) -> str | None:
        return os.path.realpath(place.out) if place.out else place.connect

    watches = (client for client in clients.OPEN if isinstance(client, Watch))
    return {
        w.name for w in watches if w.destination and run_of(w.destination) == run_of(destination)
    }


def numbered(base: str, taken: set[str]) -> str:
    names = (base if count == 1 else f"{base}_{count}" for count in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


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
    every: int = 10,
    tensors: bool = False,
    on_full: Literal["drop", "block"] = "drop",
    start_step: int = 0,
    name: str | None = None,
    job: str | None = None,
    key: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Handle:
    """Records every `every`th backward pass of a model, until closed or until the process ends.

    With `out`, a sidecar is started that writes to that folder. With `connect`, records go to one
    that `sidecar serve` runs. `signals` defaults to "state".
    """
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= 200):
        raise ValueError(f"name must be a text of 1 to 200 characters, not {name!r}")
    if on_full not in ("drop", "block"):
        raise ValueError(f"on_full must be 'drop' or 'block', not {on_full!r}")
    options = Options.of(time_dim, batch_dim, loss_scale)
    choice = Choice(
        sites=None if sites is None else site_patterns(sites),
        signals=chosen_signals(model, signals),
        time_dim=dict(options.time_dim),
        batch_dim=dict(options.batch_dim),
        every=whole_number("every", every, 1),
        tensors=bool(tensors),
        start_step=whole_number("start_step", start_step, 0),
    )
    destination = Destination(
        out=None if out is None else os.fspath(out),
        connect=connect,
        key=None if key is None else os.fspath(key),
        job=job,
        resume=bool(resume),
        on_full=on_full,
    )
    client = Watch(model, choice, options)
    client.check(model)
    taken = names_at(destination)
    if name in taken:
        raise ValueError(f"another model is already watched as {name!r}. Choose another name=")
    client.link = open_link(destination, choice)
    client.name, client.destination = name or numbered(class_name(model), taken), destination
    for track in client.paths:
        track.claimed = True  # `sidecar run` leaves it to us
    client.courier = Courier(client.link)
    client.open()
    return Handle(client)

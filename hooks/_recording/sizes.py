"""Predicts the size of a record with `tensors=True` from shapes, before any of it is computed."""

from collections import Counter

from torch import Tensor

from sidecar.protocol.notes import MAX_RECORD
from sidecar.terms.signals import group_of

from .._base.private import node_id
from .._graph.backward import Graph
from .._graph.builtin_call import FusedCall
from .._graph.targets import Builtin, CustomModule
from .._signals.blocks import SignalBlock
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.site import Site


class RecordSize:
    """The bytes that each signal will take. A signal is counted whole when its first part comes."""

    def __init__(self) -> None:
        self._bytes: dict[tuple[str, str, int], int] = {}
        self._total = 0

    @property
    def is_too_large(self) -> bool:
        """Whether no record could hold it."""
        return self._total > MAX_RECORD

    def expect_builtins(self, tape: Tape, signals: SignalChoice) -> None:
        """Counts the signals of a pass's built-ins, none of which has been computed yet."""
        reached = tape.reached()
        for site in tape.sites:
            if not isinstance(site.target, Builtin):
                continue
            sizes: Counter[tuple[str, str, int]] = Counter()
            wanted = [each for each in site.target.signals() if signals.wants(site, each)]
            for call, gradients in reached.get(site.target, ()):
                grad = next(iter(gradients.grads.values()))
                steps, batch = 1, len(grad)
                if isinstance(call, FusedCall):
                    steps, batch = call.layout.steps, call.layout.batch
                for signal in wanted:
                    elements = steps * _elements(site, signal, batch)
                    key = site.name, signal, call.position.sequence.serial
                    sizes[key] += elements * max(4, grad.element_size())
            self._add(sizes)

    def expect_shares(self, graph: Graph, sites: list[Site], signals: SignalChoice) -> None:
        """Counts custom modules' per-timestep parameter gradients, before the pass makes them."""
        for site in sites:
            target = site.target
            if not isinstance(target, CustomModule) or "params" not in signals.groups:
                continue
            parameters = dict(target.module.named_parameters())
            owners = graph.owners(target)
            sizes: Counter[tuple[str, str, int]] = Counter()
            for position in filter(None, {owners.at(node_id(node)) for node in graph.nodes}):
                sequence, _, steps = site.locate(position)
                for name, _ in position.parameters:
                    if name in parameters and signals.wants(site, f"param.{name}"):
                        key = site.name, f"param.{name}", sequence.serial
                        sizes[key] += steps * _stored_bytes(parameters[name])
            self._add(sizes)

    def expect_rest_of(self, block: SignalBlock) -> None:
        """Counts a signal over its whole sequence, from some of its timesteps."""
        values, key = block.values, (block.site.name, block.signal, block.sequence.serial)
        self._add({key: _stored_bytes(values[:1]) * block.length})

    def _add(self, sizes: dict[tuple[str, str, int], int]) -> None:
        """Takes bytes by site, signal and sequence. One that is counted already is left out."""
        for key, size in sizes.items():
            if key not in self._bytes:
                self._bytes[key] = size
                self._total += size

    def advice(self, as_flags: bool) -> str:
        """The message for a record that is too large, which says which option to change."""
        by_group: Counter[str] = Counter()
        for (_, signal, _), size in self._bytes.items():
            by_group[str(group_of(signal))] += size
        [(group, _)] = by_group.most_common(1)
        tensors, signals, sites = "tensors=True", "signals=", "sites="
        if as_flags:
            tensors, signals, sites = "--tensors", "--signals", "--sites"
        return (
            f"with {tensors} a step would take at least {self._total / 2**30:.1f} GiB, and the "
            f"limit is {MAX_RECORD / 2**30:g} GiB, so such steps are dropped as too_large. Most of "
            f"it is `{group}`: leave that out of {signals}, choose fewer {sites}, or do without "
            f"{tensors}"
        )


def _stored_bytes(like: Tensor) -> int:
    return like.numel() * max(4, like.element_size())


def _elements(site: Site, signal: str, batch: int) -> int:
    """A signal's elements per timestep. It reads no weight, as that could draw a dropout mask."""
    assert isinstance(site.target, Builtin)
    module, gates = site.target.module, len(site.target.family.gates)
    hidden: int = module.hidden_size
    output: int = getattr(module, "proj_size", 0) or hidden
    directions = 2 if getattr(module, "bidirectional", False) else 1
    inputs: int = module.input_size if site.layer < directions else directions * output
    shares = {
        "param.weight_ih": gates * hidden * inputs,
        "param.weight_hh": gates * hidden * output,
        "param.weight_hr": output * hidden,
    }
    if signal.startswith("param."):
        return shares.get(signal, gates * hidden)
    sizes = {"h": output, "reach.h": output, "value.h": output, "input": inputs}
    return batch * sizes.get(signal, hidden)

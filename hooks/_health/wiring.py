"""Measures that show mistakes in how the loss reads a site. docs/findings.md lists them.

Examples are `output[-1]` with `batch_first=True`, and padding between the loss and the data.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._base.devices import send
from .._base.private import LEAF, gradient_metadata, node_id, readable
from .._graph.backward import Graph
from .._graph.builtin_call import BuiltinCall, FusedCall, direction_rows
from .._graph.calls import Call
from .._graph.module_call import ModuleCall
from .._graph.nodes import next_edges
from .._graph.targets import Cell, CustomModule, Fused
from .._replay.scan import Incoming
from .._signals.collector import Reached, SitePass
from .._signals.entering import Entering
from .check import HealthCollector
from .windows import MOST_TIMESTEPS, samples_for

_SHORTEST = 3
_FEWEST_SAMPLES, _FEWEST_TIMESTEPS = 3, 4
_INDEXING = ("SelectBackward0", "SliceBackward0")
_MOST_NODES, _MOST_FEATURES, _MOST_STACKED = 256, 8, 1 << 20
_PADDING_FEATURES = 64
_NEARLY_ALL, _FAINT = 0.9, 0.01
_TOLERANCE = 1e-4  # equal rows that went through a matrix product may differ by rounding


class Wiring(HealthCollector):
    """Looks at the longest sequence of a site. Of a fused stack, it looks at the top layer."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._entering = Entering(at.site, at.backward, is_wanted=True)
        self._indexed: set[tuple[torch.Size, int]] = set()
        """For each indexing between the site and the loss: the shape, and the elements taken."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Fused):
            directions = 2 if target.module.bidirectional else 1
            return bool(at.site.layer // directions == target.module.num_layers - 1)
        return isinstance(target, Cell | CustomModule) and at.site.time_dim is None

    def attach(self, graph: Graph) -> None:
        """Notes the indexing near the loss that comes after the site's last call."""
        last = self.at.site.target.history.last
        if last is None:
            return
        self.check.guarded(self.sites, self._note_indexing, graph, last.end_node)

    def _note_indexing(self, graph: Graph, end_node: int) -> None:
        nodes, seen = [edge[0] for edge, _ in graph.roots], set()
        for node in nodes:
            if node is None or node in seen or not end_node <= node_id(node) != LEAF:
                continue
            seen.add(node)
            edges = next_edges(node)
            if len(seen) < _MOST_NODES:
                nodes += [source for source, _ in edges]
            if node.name() in _INDEXING:
                whole = gradient_metadata(edges[0][0])[edges[0][1]]
                if not whole.is_nested_tensor:
                    part = torch.Size(gradient_metadata(node)[0].shape)
                    self._indexed.add((torch.Size(whole.shape), part.numel()))

    def reduce(self, calls: Reached) -> None:
        if calls:
            self.check.guarded(self.sites, self._measure, calls)

    def _measure(self, calls: Reached) -> None:
        site = self.at.site
        sequences = {call.position.sequence for call, _ in calls}
        longest = max(sequences, key=lambda each: (each.length(site.time_dim), each.serial))
        own = [pair for pair in calls if pair[0].position.sequence is longest]
        own.sort(key=lambda pair: pair[0].position.index)
        call, gradients = own[-1]
        if isinstance(call, FusedCall) and len(longest.shapes) == 1:
            incoming = call.incoming(site.layer, gradients.grads)
            if incoming is not None and call.layers:
                self._measure_fused(call, incoming)
        elif _SHORTEST <= len(longest.shapes) == longest.length(site.time_dim):
            sizes = self._entering.by_sample(longest, _largest)
            if sizes is not None:
                self._measure_loop([call for call, _ in own], sizes)

    def _measure_fused(self, call: FusedCall, incoming: Incoming) -> None:
        layout, direction = call.layout, self.at.site.layer % call.directions
        sizes = _entering_sizes(call, incoming, is_reverse=bool(direction))
        if layout.dense and incoming.rows[0] is not None:
            self._measure_indexed(sizes)
            outputs = direction_rows(call.layers[-1].output, direction, call.directions)
            self._measure_pooled(layout.pad(incoming.rows[0]), layout.pad(outputs))
        if layout.steps < _SHORTEST:
            return
        some = samples_for(layout.steps, fewest=4)
        if layout.mask is None:
            padding = _Padding.of_inputs(
                _narrowed(layout.pad(call.layers[0].x.flatten(0, -2))[:, :some])
            )
        else:
            after = layout.steps - layout.mask[:, :some].sum(0)
            padding = _Padding(torch.zeros_like(after), after)
            # The last row of an unpacked output is zero for all but the longest samples.
            live = sizes.any(0)
            reads_last_row = ~sizes[:-1].any() & (live == layout.mask[-1]).all()
            self.report("read_past_end", (~live).float().mean() * reads_last_row, layout.batch)
        sizes = sizes[:, :some]
        if direction:
            padding, sizes = _Padding(padding.after, padding.before), sizes.flip(0)
        if layout.mask is None:
            _measure_padding(self, padding, sizes)
        if call.directions > 1:
            has_gradient, from_end = (sizes != 0).flip(0).max(0)
            counts = has_gradient & (padding.before + padding.after <= layout.steps - _SHORTEST)
            at_start, samples = from_end + padding.before >= layout.steps - 1, counts.sum()
            self.report("read_at_start", (counts & at_start).sum() / samples.clamp(1), samples)

    def _measure_loop(self, calls: list[Call], sizes: Tensor) -> None:
        """`calls` are the reached ones of a sequence, in order, and each is one timestep."""
        self._measure_indexed(sizes)
        if not self.at.backward.retains_graph:  # or each timestep may have a pass of its own
            self.report("read_at_start", sizes[0].any() & ~sizes[1:].any(), sizes.shape[1])
        if len(calls) < len(sizes) or calls[0].position.sequence.is_large:
            return
        # A custom cell's first call does not know which of its arguments is the state.
        calls = calls[1:][-MOST_TIMESTEPS:]
        try:
            inputs = [self._input_of(call) for call in calls]
        except NoSuchAxis:
            return
        if len({x.shape for x in inputs}) == 1 and len(inputs[0]) == sizes.shape[1]:
            some = samples_for(len(calls), fewest=4)
            if inputs[0].numel() * len(inputs) <= _MOST_STACKED:
                x = _narrowed(torch.stack(inputs)[:, :some])
            else:
                x = torch.stack([_narrowed(each[:some]) for each in inputs])
            _measure_padding(self, _Padding.of_inputs(x), sizes[:, :some])

    def _input_of(self, call: Call) -> Tensor:
        """One timestep's input, as `[samples, features]`."""
        if isinstance(call, BuiltinCall) and call.layers:
            return call.layers[0].x.flatten(0, -2)
        cell_input = call.cell_input if isinstance(call, ModuleCall) else None
        if (
            cell_input is None
            or cell_input.layout is not torch.strided
            or cell_input.is_nested
            or not cell_input.numel()
        ):
            raise NoSuchAxis
        if cell_input.dim() == 1 and not cell_input.is_floating_point():  # a token for each sample
            return cell_input[:, None]
        return batched(cell_input[None], None, self.at.site.batch_dim)[0].unsqueeze(-1).flatten(1)

    def _measure_indexed(self, sizes: Tensor) -> None:
        """Reports how many samples the loss reads, if those are only the last few or the first.

        They must be taken by an index. A mask that leaves only those is no mistake.
        """
        steps, batch = sizes.shape
        if batch < _FEWEST_SAMPLES:
            return
        counts = {
            taken * batch // shape.numel()
            for shape, taken in self._indexed
            if sorted(shape[:2]) == sorted((steps, batch)) and taken
        }
        found: Tensor | int = 0
        for count in sorted(count for count in counts if 1 <= count <= batch // 3):
            is_so = sizes[:, -count:].all() & ~sizes[:, :-count].any()
            # With a pass for each sample, the first check would see the first sample alone.
            if count == 1 and not self.at.backward.retains_graph:
                is_so |= sizes[:, 0].all() & ~sizes[:, 1:].any()
            found = torch.where(is_so, count, found)
        self.report("samples_indexed", found, batch)

    def _measure_pooled(self, grad: Tensor, outputs: Tensor) -> None:
        """`samples_pooled` and `samples_picked`, from `[timesteps, samples, features]`."""
        steps, batch, _ = grad.shape
        if batch >= _FEWEST_SAMPLES and steps >= _FEWEST_TIMESTEPS:
            grad, outputs = grad[..., :_MOST_FEATURES], outputs[..., :_MOST_FEATURES]
            self.report("samples_pooled", _is_pooled(grad, outputs), batch)
            self.report("samples_picked", _is_picked(grad != 0), batch)


def _is_pooled(grad: Tensor, outputs: Tensor) -> Tensor:
    """Whether samples that differ get one gradient, which differs from timestep to timestep."""
    is_shared = (grad == grad[:, :1]).all() & (outputs != outputs[:, :1]).any()
    changes = grad[1:, 0] - grad[:-1, 0]
    # A linear loss with a discount in time also treats all samples alike, but goes one way.
    least, most = changes.aminmax(dim=0)
    return is_shared & changes.any(1).all() & ((least < 0) & (most > 0)).any()


def _is_picked(hits: Tensor) -> Tensor:
    """Whether each timestep has one sample read, as by a maximum or a gather over the samples."""
    is_one_each = (hits.sum(1).amax(1) == 1).all()
    times_read = hits.sum(0).amax(1)
    # With one timestep read of every sample, that may be chance.
    return is_one_each & (times_read != 1).any() & (times_read.count_nonzero() > 2)


def _entering_sizes(call: FusedCall, incoming: Incoming, is_reverse: bool) -> Tensor:
    """`[timesteps, samples]`: the size of the gradient that comes into a layer from outside it."""
    layout, rows = call.layout, incoming.rows[0]
    if rows is None:
        sizes = torch.zeros(layout.rows, dtype=torch.float32, device=layout.device)
    else:
        sizes = _largest(rows, 1)
    for grad in incoming.final:
        if grad is not None:
            sizes.index_add_(0, layout.final_rows(is_reverse), _largest(grad, 1))
    return layout.pad(sizes)


def _largest(grads: Tensor, lead: int) -> Tensor:
    """The greatest magnitude past the first `lead` axes, in float32."""
    flat = grads.unsqueeze(-1).flatten(lead)
    if flat.is_complex():
        flat = flat.abs()
    return torch.maximum(flat.amax(-1), -flat.amin(-1)).float()


class _Padding(NamedTuple):
    """How many timesteps of padding each sample has, in the order in which the site ran."""

    before: Tensor
    after: Tensor

    @classmethod
    def of_inputs(cls, x: Tensor) -> "_Padding":
        """Finds the padding in `[timesteps, samples, features]`: one row repeated at either end.

        A run of equal rows is not padding if it is one row long, fills the whole sample, is also
        common inside the data, or differs from sample to sample.
        """
        ends = x[:: len(x) - 1]
        if readable(x) and not (_is_like(x[1], x[0]) | _is_like(x[-2], x[-1])).any():
            return cls(*x.new_zeros((2, x.shape[1]), dtype=torch.int64))
        from_start, from_end = _is_like(x, ends[:, None])
        is_like = torch.stack((from_start, from_end.flip(0)))
        run = is_like.cumprod(1).sum(1)
        within_data = is_like.sum(1) - run
        has_run = (run > 1) & (run.add(within_data, alpha=4) < len(x))
        longest = (run * has_run).argmax(1)[:, None, None].expand(-1, 1, x.shape[-1])
        alike = has_run & _is_like(ends, ends.gather(1, longest))
        is_shared = alike.sum(1, keepdim=True) >= _NEARLY_ALL * has_run.sum(1, keepdim=True)
        return cls(*run * (alike & is_shared))


def _narrowed(x: Tensor) -> Tensor:
    """Reduces the last axis to a few features. Rows that were equal stay equal.

    A weighted sum stands for a row whose first features are zeros, as a one-hot token's are.
    """
    if x.is_complex():
        x = x.abs()
    first = x[..., :_PADDING_FEATURES].float()
    if x.shape[-1] <= _PADDING_FEATURES:
        return first
    if not x.is_floating_point():
        x = x.float()
    weights = torch.linspace(1, 2, x.shape[-1], device=x.device).to(x.dtype)
    whole = (x @ weights).float()[..., None].masked_fill_(first.any(-1, keepdim=True), 0)
    return torch.cat((first, whole), -1)


def _is_like(x: Tensor, row: Tensor) -> Tensor:
    """Whether each row of `x` is `row`, but for the zeros that dropout puts into either."""
    shared = x.logical_and(row)
    compared = shared >= shared.any(-1, keepdim=True)
    return (x - row).abs_().mul_(compared).amax(-1) <= row.abs().amax(-1).mul_(_TOLERANCE)


def _measure_padding(site: HealthCollector, padding: _Padding, sizes: Tensor) -> None:
    """Reports the median, least and most padding that the samples' gradients must cross.

    `sizes` are the magnitudes of the gradients that enter the site, in the order in which it ran.
    Very small ones are ignored, since a module below another gets some gradient at every timestep.
    """
    has_gradient, earliest = (sizes > _FAINT * sizes.amax(0)).max(0)
    crossed = (earliest + padding.after).sub(len(sizes) - 1.0).clamp_min_(0)
    in_order = crossed.where(has_gradient, len(sizes)).sort().values
    samples = has_gradient.sum(dtype=torch.float32)
    places = send([0.5, 0, 1], torch.float32, sizes.device) * (samples - 1).clamp_min_(0)
    names = "padding", "padding_least", "padding_most"
    for name, value in zip(names, in_order.gather(0, places.long()), strict=True):
        site.report(name, value, samples)

"""The blocks of each signal group, from the gradients that were found for one segment."""

from collections.abc import Callable

from torch import Tensor

from .._replay.backends.interface import StateGradients
from .._replay.families import Family
from .._replay.scan import LayerGrads, as_delivered, joined
from .._replay.weights import factors, input_gradient
from .blocks import SignalBlock
from .collector import SitePass
from .segments import CallSegment
from .shares import add_products


class SegmentBlocks:
    """Turns a segment's rows into padded blocks, in the caller's order of samples."""

    def __init__(
        self, at: SitePass, segment: CallSegment, family: Family, scans: list[LayerGrads]
    ) -> None:
        self._at, self._segment, self._family, self._scans = at, segment, family, scans
        self._gates: tuple[Tensor, ...] = ()
        call = segment.calls[0][0]
        self._dtype = call.layers[at.site.layer // call.directions].output.dtype

    def add_state(self, signal: str, found: list[StateGradients], entering: Tensor | None) -> None:
        """Adds `h` or `c`."""
        k = self._family.states.index(signal)
        block = self._block(signal, self._pad([each.grads[k] for each in found]))
        if self._at.sink.statistics:
            values = [each.values[k] for each in found if each.values is not None]
            block.state = self._pad(values) if values else block.values[:, :0]
            if entering is not None:
                block.entering = entering[block.first : block.first + len(block.values)]
        self._at.sink.add(block)

    def add_input(self) -> None:
        """Adds what the segment sends to its input."""
        self._at.sink.add(self._block("input", self._of_scans(input_gradient)))

    def add_gate(self, signal: str) -> None:
        """Adds one gate. All come from one tensor, which is made once."""
        gates = self._family.gates
        if not self._gates:
            self._gates = self._of_scans(lambda scan: scan.rows("input_side")).chunk(len(gates), -1)
        self._at.sink.add(self._block(signal, self._gates[gates.index(signal)]))

    def add_share(self, signal: str) -> None:
        """Adds one weight's share at each timestep."""
        layout = self._segment.layout
        pairs = [factors(scan, signal.removeprefix("param.")) for scan in self._scans]
        left = self._delivered(self._pad([left for left, _ in pairs]))
        rights = [right for _, right in pairs if right is not None]
        right = self._pad(rights) if rights else None
        dtype = self._scans[0].replay.tape.weights.weight_ih.dtype
        timesteps = self._segment.timesteps
        add_products(self._at, signal, timesteps, left, right, layout.batch, layout.mask, dtype)

    def _delivered(self, grad: Tensor) -> Tensor:
        """Under rules the replay is the backward pass, so its precision is the real one."""
        return grad if self._segment.steered_scans() else as_delivered(grad, self._dtype)

    def _of_scans(self, rows: Callable[[LayerGrads], Tensor]) -> Tensor:
        return self._pad([rows(scan) for scan in self._scans])

    def _pad(self, parts: list[Tensor]) -> Tensor:
        return self._segment.layout.pad(joined(parts))

    def _block(self, signal: str, values: Tensor) -> SignalBlock:
        site, segment = self._at.site, self._segment
        layout, (sequence, first, _) = segment.layout, segment.timesteps
        block = SignalBlock(site, signal, sequence, first, values, layout.batch, layout.mask)
        block.values, block.dtype = self._delivered(values), self._dtype
        changes = [each.changed.get((site.layer, signal)) for _, each in segment.calls]
        if all(changed is not None for changed in changes):
            block.changed = self._pad(changes)  # type: ignore[arg-type]
        return block

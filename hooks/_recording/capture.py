"""`capture`: the gradients of the latest backward pass, in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors
from sidecar.terms.reasons import DropReason
from sidecar.terms.signals import group_of, parse_signals
from sidecar.terms.words import LOOKED_FOR

from .._base.options import Dims, LossScale, Names, Options, Scale, site_patterns
from .._base.self_test import require_supported_torch
from .._graph.backward import BackwardPass, Graph
from .._graph.protocols import LoopDemand, PassListener
from .._graph.spec import CaptureSpec
from .._intercept.process import TRACER
from .._signals.blocks import SignalBlock
from .._sites.handle import Handle
from .._sites.select import Patterns, shortlist
from .recorder import KeptPass, Recorder
from .sinks import StepSink, unscaled


class ValueSink(StepSink):
    """The sink of `capture`. It keeps each block's values, without the loss scale."""

    def add(self, block: SignalBlock) -> None:
        block.values = unscaled(block.values, block.signal, self.scale)
        block.state = block.changed = None
        self.blocks.append(block)


@dataclass(slots=True, eq=False, repr=False)
class _CapturedPass(PassListener):
    """What `capture` holds during one backward pass."""

    capture: "Capture"
    backward: BackwardPass
    kept: KeptPass[ValueSink] | None = None

    def extend(self, graph: Graph) -> None:
        if self.kept is not None:
            self.kept.tape.extend(graph)

    def finish(self) -> None:
        try:
            if not self.capture.index.is_closed:
                self.capture.end_pass(self.backward, self.kept)
        finally:
            if self.kept is not None:
                self.kept.tape.discard()


class Capture(Recorder[ValueSink]):
    """Keeps the blocks of the latest pass that reached the model."""

    def __init__(
        self, model: Any, sites: Patterns, signals: tuple[str, ...], options: Options
    ) -> None:
        super().__init__(model, sites, signals, options, CaptureSpec(copies=True))
        self.blocks: dict[tuple[str, str], dict[int, list[SignalBlock]]] = {}
        """By site and signal, and then by sequence."""
        self.why_empty = "no backward pass has reached the model since `capture` began"
        self.sink: ValueSink | None = None
        self._has_stepped = False

    def loop_demand(self) -> LoopDemand:
        if not self.may_record_loops():
            return LoopDemand.NONE
        return LoopDemand.RECORD if self._has_stepped else LoopDemand.ALL

    def new_sink(self, scale: Scale) -> ValueSink:
        return ValueSink(self.problems, scale)

    def on_backward(self, backward: BackwardPass) -> PassListener:
        captured = _CapturedPass(self, backward)
        try:
            if self.prepare(backward, is_due=True):
                captured.kept = self.keep(backward, self.new_sink(self.scale_of(backward)))
        except own_errors() as error:
            self.on_error(error)
        return captured

    def end_pass(self, backward: BackwardPass, kept: KeptPass[ValueSink] | None) -> None:
        """Replaces `blocks` with the gradients of a pass, if it reached the model."""
        if not (self.index.steps.trained_in(backward) or self.has_calls_in(backward)):
            return
        self.blocks, self.sink, self._has_stepped = {}, None, True
        result = self.reduce(backward, kept)
        self.index.since = TRACER.passes.begun
        if result is DropReason.EARLY:
            self.why_empty = "the forward pass must run inside `capture` too"
        elif result is DropReason.UNREACHED and not self.site_names():
            self.why_empty = f"{result}. {self._advice()}"
        elif isinstance(result, str):
            self.why_empty = result
        else:
            self.sink = result
            for block, number in result.numbered():
                sequences = self.blocks.setdefault((block.site.name, block.signal), {})
                sequences.setdefault(number, []).append(block)

    def _advice(self) -> str:
        if self.influence is not None:
            return "No module was seen to mix a sequence. Name one with time_dim={'path': 1}"
        return (
            f"Looked for: {LOOKED_FOR}. For a module that takes a whole sequence in one call, "
            "use signals='influence'"
        )


class Gradients(Handle):
    """`grads[site, signal]` is `[T, B, ...]`. With several sequences, add the number of one."""

    def __init__(self, recorder: Capture) -> None:
        super().__init__(recorder.close)
        self._recorder = recorder

    def __getitem__(self, key: tuple[str, str] | tuple[str, str, int]) -> Tensor:
        if not isinstance(key, tuple) or len(key) not in (2, 3):
            raise KeyError(f"give a site and a signal, as in grads['rnn.l0', 'h'], not {key!r}")
        site, signal, sequence = (*key, None)[:3]
        blocks = self._blocks(str(site), str(signal), sequence)
        like = blocks[0].values
        if any(block.values.dim() != like.dim() for block in blocks):
            raise ValueError(f"{site!r} {signal!r} changes its number of axes from call to call")
        shape = map(max, zip(*(block.values.shape[1:] for block in blocks), strict=True))
        whole = like.new_zeros((blocks[0].length, *shape))
        for block in blocks:
            whole[block.first :][tuple(map(slice, block.values.shape))] = block.values
        return whole

    def mask(self, site: str, sequence: int | None = None, *, signal: str | None = None) -> Tensor:
        """`[T, B]`: which samples are present. Name a `reach` signal to get its own mask."""
        signals = [signal] if signal else [name for at, name in self.keys() if at == site]
        # The masks of these groups tell less, so they are used only if there is no other.
        for left_out in ("reach", "influence", "params"):
            signals = [name for name in signals if group_of(name) != left_out] or signals
        if not signals:
            raise KeyError(self._unknown(site, "state"))
        numbers = {n for name in signals for n in self._recorder.blocks.get((site, name), ())}
        held = [s for s in signals if sequence in self._recorder.blocks.get((site, s), ())]
        if sequence is None and len(numbers) > 1:
            raise KeyError(_several(site, numbers))
        blocks = [p for name in held or signals for p in self._blocks(site, name, sequence)]
        shape = (blocks[0].length, max(block.batch for block in blocks))
        mask = torch.zeros(shape, dtype=torch.bool, device=blocks[0].values.device)
        for block in blocks:
            part = mask[block.first : block.first + len(block.values), : block.batch]
            part |= True if block.mask is None else block.mask
        return mask

    @property
    def approximate(self) -> bool:
        """Whether the dropout masks inside a stack on a GPU differed from those of training."""
        sink = self._recorder.sink
        return sink is not None and (sink.is_approximate or any(sink.mismatches))

    def keys(self) -> list[tuple[str, str]]:
        """The (site, signal) pairs of the latest backward pass."""
        return list(self._recorder.blocks)

    def sequences(self, site: str) -> int:
        """How many sequences a site had."""
        held = self._recorder.blocks.items()
        return len({n for (name, _), numbers in held if name == site for n in numbers})

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._recorder.blocks)

    def __contains__(self, key: Any) -> bool:
        sequences = self._recorder.blocks.get(key[:2]) if isinstance(key, tuple) else None
        return sequences is not None and (len(key) == 2 or key[2] in sequences)

    def __repr__(self) -> str:
        return f"<gradients: {shortlist(f'{site} {signal}' for site, signal in self)}>"

    def _blocks(self, site: str, signal: str, sequence: int | None) -> list[SignalBlock]:
        sequences = self._recorder.blocks.get((site, signal))
        if sequences is None:
            raise KeyError(self._unknown(site, signal))
        if sequence is None and len(sequences) > 1:
            raise KeyError(_several(site, set(sequences)))
        if sequence is not None and sequence not in sequences:
            raise KeyError(f"{site!r} has no sequence {sequence!r}. It has: {sorted(sequences)}")
        return sequences[min(sequences) if sequence is None else sequence]

    def _unknown(self, site: str, signal: str) -> str:
        """The message for a key that is not there."""
        recorder = self._recorder
        signals = [name for at, name in self if at == site]
        if signals:
            text = f"{site!r} has no signal {signal!r}. It has: {shortlist(signals)}"
        elif recorder.blocks:
            text = f"there is no site {site!r}. There are: {shortlist(at for at, _ in self)}"
        else:
            text = f"nothing was captured: {recorder.why_empty}"
        for name, reason in recorder.problems.not_captured:
            if (site == name or site.startswith(f"{name}.")) and reason not in text:
                text += f". Not captured: {reason}"
        return text


def _several(site: str, numbers: set[int]) -> str:
    return (
        f"{site!r} has {len(numbers)} sequences. Choose one, as in grads[{site!r}, signal, "
        f"{min(numbers)}] or grads.mask({site!r}, sequence={min(numbers)})"
    )


def chosen_signals(model: Any, signals: Names | None) -> tuple[str, ...]:
    """The patterns in a `signals` argument, or the default ones for a model."""
    if signals is not None:
        return parse_signals(signals)
    bare = isinstance(model, Mapping) and any(isinstance(x, Tensor) for x in model.values())
    return ("state", "param") if bare else ("state",)


def capture(
    model: Any,
    *,
    sites: Names | None = None,
    signals: Names | None = None,
    time_dim: Dims = None,
    batch_dim: Dims = None,
    loss_scale: LossScale = None,
    loops: bool = True,
) -> Gradients:
    """Keeps the gradient at every timestep of the latest backward pass, until closed.

    `model` is a module, or a dict of named tensors and modules. `signals` defaults to "state".
    """
    require_supported_torch()
    patterns = None if sites is None else site_patterns(sites)
    options = Options.of(time_dim, batch_dim, loss_scale, loops)
    recorder = Capture(model, patterns, chosen_signals(model, signals), options)
    recorder.check_names()
    recorder.open()
    return Gradients(recorder)

"""`capture`: the gradients of the latest backward pass, in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sidecar.terms.signals import group_of, parse_signals

from .._base.options import Dims, LossScale, Names, Options, Scale, site_patterns
from .._collect.pieces import Piece
from .._replay.scan import precise
from .._sites import shortlist
from .._trace import passes
from .._trace.clients import Handle
from .._trace.passes import Pass
from .recorder import EARLY, Recorder, Take


class _Take(Take):
    def keep(self, piece: Piece) -> None:
        piece.values = unscaled(piece.values, self.scale)
        piece.state = piece.changed = None


def unscaled(values: Tensor, scale: Scale) -> Tensor:
    """In at least float32: most of a real gradient is too small for float16."""
    values = values.to(precise(values.dtype))
    if isinstance(scale, Tensor):
        scale = scale.to(values.device, non_blocking=not values.is_cpu)
    return values if scale is None else values / scale


class _Capture(Recorder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.pieces: dict[tuple[str, str], dict[int, list[Piece]]] = {}
        self.why_empty = "no backward pass has reached the model since `capture` began"

    def take(self, scale: Scale) -> Take:
        return _Take(self, scale)

    def end(self, now: Pass) -> None:
        if self not in now.fired and not any(self in c.plan.recorders for c in now.arrivals):
            return
        self.pieces = {}
        take, self.since = self.gather(now), passes.begun
        if isinstance(take, str):
            early = "the forward pass must run inside `capture` too"
            self.why_empty = early if take == EARLY else take
            return
        for piece, number, _ in take.numbered():
            sequences = self.pieces.setdefault((piece.site.name, piece.signal), {})
            sequences.setdefault(number, []).append(piece)


class Gradients(Handle):
    """`grads[site, signal]` is `[T, B, ...]`. With several sequences, add the number of one."""

    _client: _Capture

    def __getitem__(self, key: tuple[str, str] | tuple[str, str, int]) -> Tensor:
        if not isinstance(key, tuple) or len(key) not in (2, 3):
            raise KeyError(f"give a site and a signal, as in grads['rnn.l0', 'h'], not {key!r}")
        site, signal, sequence = (*key, None)[:3]
        pieces = self._pieces(str(site), str(signal), sequence)
        like = pieces[0].values
        if any(piece.values.dim() != like.dim() for piece in pieces):
            raise ValueError(f"{site!r} {signal!r} changes its number of axes from call to call")
        shape = map(max, zip(*(piece.values.shape[1:] for piece in pieces), strict=True))
        whole = like.new_zeros((pieces[0].length, *shape))
        for piece in pieces:
            whole[piece.first :][tuple(map(slice, piece.values.shape))] = piece.values
        return whole

    def mask(self, site: str, sequence: int | None = None, *, signal: str | None = None) -> Tensor:
        """`[T, B]`: which samples are present. Name a `reach` signal to get its own mask."""
        signals = [signal] if signal else [name for at, name in self.keys() if at == site]
        for left_out in ("reach", "params"):  # these tell less, so they are the last resort
            signals = [name for name in signals if group_of(name) != left_out] or signals
        if not signals:
            raise KeyError(self._unknown(site, "state"))
        numbers = {n for name in signals for n in self._client.pieces.get((site, name), ())}
        held = [s for s in signals if sequence in self._client.pieces.get((site, s), ())]
        if sequence is None and len(numbers) > 1:
            raise KeyError(_several(site, numbers))
        pieces = [p for name in held or signals for p in self._pieces(site, name, sequence)]
        shape = (pieces[0].length, max(piece.batch for piece in pieces))
        mask = torch.zeros(shape, dtype=torch.bool, device=pieces[0].values.device)
        for piece in pieces:
            part = mask[piece.first : piece.first + len(piece.values), : piece.batch]
            part |= True if piece.mask is None else piece.mask
        return mask

    def keys(self) -> list[tuple[str, str]]:
        """The (site, signal) pairs of the latest backward pass."""
        return list(self._client.pieces)

    def sequences(self, site: str) -> int:
        """How many sequences a site had."""
        held = self._client.pieces.items()
        return len({n for (name, _), numbers in held if name == site for n in numbers})

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._client.pieces)

    def __contains__(self, key: Any) -> bool:
        sequences = self._client.pieces.get(key[:2]) if isinstance(key, tuple) else None
        return sequences is not None and (len(key) == 2 or key[2] in sequences)

    def __repr__(self) -> str:
        return f"<gradients: {shortlist(f'{site} {signal}' for site, signal in self)}>"

    def _pieces(self, site: str, signal: str, sequence: int | None) -> list[Piece]:
        sequences = self._client.pieces.get((site, signal))
        if sequences is None:
            raise KeyError(self._unknown(site, signal))
        if sequence is None and len(sequences) > 1:
            raise KeyError(_several(site, set(sequences)))
        if sequence is not None and sequence not in sequences:
            raise KeyError(f"{site!r} has no sequence {sequence!r}. It has: {sorted(sequences)}")
        return sequences[min(sequences) if sequence is None else sequence]

    def _unknown(self, site: str, signal: str) -> str:
        client = self._client
        why = [why for name, why in client.misses if site == name or site.startswith(f"{name}.")]
        signals = [name for at, name in client.pieces if at == site]
        if signals:
            text = f"{site!r} has no signal {signal!r}. It has: {shortlist(signals)}"
        elif client.pieces:
            text = f"there is no site {site!r}. There are: {shortlist(s for s, _ in client.pieces)}"
        else:
            text = f"nothing was captured: {client.why_empty}"
        return ". Not captured: ".join([text, *(reason for reason in why if reason not in text)])


def _several(site: str, numbers: set[int]) -> str:
    return (
        f"{site!r} has {len(numbers)} sequences. Choose one, as in grads[{site!r}, signal, "
        f"{min(numbers)}] or grads.mask({site!r}, sequence={min(numbers)})"
    )


def chosen_signals(model: Any, signals: Names | None) -> tuple[str, ...]:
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
) -> Gradients:
    """Keeps the gradient at every timestep of the latest backward pass, until closed.

    `model` is a module, or a dict of named tensors and modules. `signals` defaults to "state".
    """
    patterns = None if sites is None else site_patterns(sites)
    options = Options.of(time_dim, batch_dim, loss_scale)
    client = _Capture(model, patterns, chosen_signals(model, signals), options)
    client.check(model)
    client.open()
    return Gradients(client)

"""Notes the dataset indices of the last few batches that DataLoaders have yielded."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base import private_provenance as private
from .._base.private import eager_shell, version
from .._base.trees import tensors_in
from .patches import Function
from .tracer import TRACER

_MOST_AHEAD = 3
_INDICES = (list, tuple, range, np.ndarray, Tensor)
_STATE = "_grad_sidecar"


@dataclass(slots=True)
class LoadedBatch:
    """One batch of a map-style dataset."""

    indices: Any
    """As the batch sampler gave them."""
    tensors: list[tuple[Tensor, int]]
    """Each with its version when it was yielded."""
    samples: list[Any] | None
    """What the user's `collate_fn` was given, if it ran in this process. None for torch's own."""
    passes: int
    """How many backward passes there had been."""
    is_read_ahead: bool
    """Its loader has yielded twice with no backward pass between, as under a prefetcher."""


@dataclass
class _IteratorState:
    token: object
    """Identifies the patches under which it was made. Those of an earlier handle do not count."""
    drawn: dict[int, Any] | None = None
    """By number, the indices of the batches that are on their way. None if they are not known."""
    samples: list[Any] | None = field(default_factory=list)
    last_passes: int = -1
    is_read_ahead: bool = False


class Loaders:
    """`recent` has the batches that a model may be given next, latest first."""

    def __init__(self) -> None:
        self.recent: tuple[LoadedBatch, ...] = ()

    def patch(self) -> None:
        """Wraps the iterators of all DataLoaders."""
        token = object()

        def wrap_draw(draw: Function) -> Function:
            @functools.wraps(draw)
            @eager_shell
            def draw_and_note(iterator: Any) -> Any:
                indices, state = draw(iterator), getattr(iterator, _STATE, None)
                if state is None or state.token is not token:
                    state = vars(iterator)[_STATE] = _new_state(iterator, token)
                if state.drawn is not None and isinstance(indices, _INDICES):
                    # A batch sampler may fill the same list again.
                    copy = indices[:] if isinstance(indices, list) else indices
                    state.drawn[getattr(iterator, private.BATCHES_SENT, 0)] = copy
                return indices

            return draw_and_note

        def wrap_next(get_next: Function) -> Function:
            @functools.wraps(get_next)
            @eager_shell
            def next_and_note(iterator: Any) -> Any:
                batch, state = get_next(iterator), getattr(iterator, _STATE, None)
                earlier, self.recent = self.recent[: _MOST_AHEAD - 1], ()
                if state is not None and state.token is token and state.drawn is not None:
                    number = getattr(iterator, private.BATCHES_RECEIVED, 1) - 1
                    try:
                        new = _loaded(state, state.drawn.pop(number, ()), batch)
                    except own_errors(RuntimeError):  # a tensor of inference mode has no version
                        return batch
                    is_waiting = earlier and (new.is_read_ahead or earlier[0].passes == new.passes)
                    self.recent = (new, *earlier) if is_waiting else (new,)
                return batch

            return next_and_note

        TRACER.patches.wrap(private.LOADER_ITERATOR, private.DRAW_INDICES, wrap_draw)
        TRACER.patches.wrap(private.LOADER_ITERATOR, "__next__", wrap_next)
        TRACER.patches.keep(self)

    def remove(self) -> None:
        """Lets go of the batches, when the patches are undone."""
        self.recent = ()


def _loaded(state: _IteratorState, indices: Any, batch: Any) -> LoadedBatch:
    passes = TRACER.passes.completed
    state.is_read_ahead |= state.last_passes == passes
    state.last_passes = passes
    items = batch if isinstance(batch, list | tuple) else [batch]
    if set(map(type, items)) != {Tensor}:  # most batches need no search
        items = [tensor for _, tensor in tensors_in(batch)]
    tensors = list(zip(items, map(version, items), strict=True))
    return LoadedBatch(indices, tensors, state.samples, passes, state.is_read_ahead)


def _new_state(iterator: Any, token: object) -> _IteratorState:
    state = _IteratorState(token, {} if private.is_map_style(iterator) else None)
    if private.has_default_collate(iterator):
        state.samples = None
    elif (fetcher := private.own_fetcher(iterator)) is not None and state.drawn is not None:
        collate = fetcher.collate_fn

        def note_and_collate(samples: Any) -> Any:
            state.samples = samples[:] if isinstance(samples, list) else []
            return collate(samples)

        fetcher.collate_fn = note_and_collate
    return state


LOADERS = Loaders()

"""Saves the weights of a built-in's call, for the replay.

A script may change weights through `.data` between forward and backward, which no version counter
shows. Autograd then combines the old activations with the new weights, and so must the replay. So
we need both versions.

Copying and comparing at every call would cost too much. A target's first recorded step does both.
If the weights did not change, later steps hold references and check a few values. If that check
fails they raise `WeightsChanged`, and copy again from then on.
"""

import weakref
from collections.abc import Sequence as Items
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._base.devices import as_array
from .._base.private import graph_task_id, readable, version
from .._base.private_kernels import any_autocast, copy_all, has_saved_tensor_hooks, keeps_graph
from .saved import ChangedInPlace, InPlace
from .targets import Builtin

Flat: TypeAlias = list[Tensor | None]
"""Weights in the order that the kernel takes them. A cell has None for a missing bias."""
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightsChanged(ChangedInPlace, RuntimeError):
    """The replay cannot follow what autograd does with weights that have changed."""

    def __str__(self) -> str:
        return (
            "the weights of a recurrent layer were changed through .data between its forward pass "
            "and this backward pass. Update them after backward, and detach the state"
        )


class SavedWeights:
    """The weights that a kernel was given, as copies or by reference. A loop's calls share them.

    They cannot be read from the module later. A parametrization could draw a new dropout mask, FSDP
    frees them during backward, and an optimizer that runs in a hook changes them.
    """

    def __init__(
        self, target: Builtin, weights: Items[Tensor | None], pass_number: int, on_onednn: bool
    ) -> None:
        self.trained = [weight is not None and weight.requires_grad for weight in weights]
        self._in_place, self._pass_number, self._on_onednn = target.in_place, pass_number, on_onednn
        self._originals = {
            k: (weakref.ref(weight), version(weight))
            for k, weight in enumerate(weights)
            if weight is not None
        }
        self._live: Flat = [None if weight is None else weight.detach() for weight in weights]
        self._matrices = {k: w for k, w in enumerate(self._live) if w is not None and w.dim() > 1}
        first = self._matrices[0]
        self._is_readable = readable(first)
        self._is_cast = any_autocast() and _autocast_copies(first)
        self._has_hooks = has_saved_tensor_hooks()
        self._copies: Flat | None = None
        self._sample = b""
        """If there are no copies: the matrices' diagonals, which any update changes."""
        self._is_assumed = False
        """Some calls share these weights without their having been compared."""
        self._is_lost = False
        self._task = -1
        self.of_backward: Flat | None = None
        """The weights that the latest backward pass used. None if they are the forward pass's."""

    @classmethod
    def shared(
        cls,
        target: Builtin,
        weights: Items[Tensor | None],
        pass_number: int,
        *,
        is_needed: bool,
        on_onednn: bool = False,
    ) -> "SavedWeights":
        """Returns an earlier call's saved weights if they are still right, or else saves these.

        `pass_number` counts backward passes. `is_needed` says that the replay will surely run, so
        the weights must be copied.
        """
        saved: SavedWeights | None = target.saved_weights.get(id(weights[0]))
        if (
            saved is None
            or saved._pass_number != pass_number
            or not saved._can_stand_for(weights, is_needed)
        ):
            saved = target.saved_weights[id(weights[0])] = cls(
                target, weights, pass_number, on_onednn
            )
            saved._keep(is_needed)
        return saved

    def _keep(self, is_needed: bool) -> None:
        in_place = self._in_place
        are_left_alone = in_place.weights_before is in_place.weights_after is InPlace.NEVER
        if is_needed or not (are_left_alone and self._is_readable):
            self._copies = _cloned(self._live)
        else:
            self._sample = self._take_sample()

    def _can_stand_for(self, weights: Items[Tensor | None], is_needed: bool) -> bool:
        """Whether a later call's weights are the same tensors, with the same values."""
        if len(weights) != len(self._live) or (is_needed and self._copies is None):
            return False
        for k, (ref, then) in self._originals.items():
            weight = weights[k]
            if weight is None or ref() is not weight or version(weight) != then:
                return False
        if self._is_readable and self._in_place.weights_before is not InPlace.NEVER:
            return self._copies is not None and _are_same(self._copies, weights)
        self._is_assumed = True
        return True

    def _take_sample(self) -> bytes:
        return b"".join([_bits(each).diagonal().tobytes() for each in self._matrices.values()])

    def _still_hold(self) -> bool:
        """Whether weights that are held by reference have the values that they had."""
        for k, (ref, then) in self._originals.items():
            live, original = self._live[k], ref()
            assert live is not None
            if version(live) != then or _is_freed(live):
                return False
            if self._on_onednn and original is not None and original.data_ptr() != live.data_ptr():
                return False
        return self._take_sample() == self._sample

    @property
    def flat(self) -> Flat:
        """The values that the forward pass used. Raises WeightsChanged if they are gone."""
        if self._copies is None and not self._is_lost and not self._still_hold():
            self._is_lost, self._in_place.weights_after = True, InPlace.SEEN
        if self._is_lost:
            raise WeightsChanged
        return self._copies or self._live

    def note_backward(self) -> Flat | None:
        """Called before a backward pass runs the call's nodes. Updates `of_backward`."""
        if self._task != graph_task_id():
            self._task = graph_task_id()
            if self._copies is None and keeps_graph() and self._still_hold():
                self._copies = _cloned(self._live)  # a later pass may come after an update
            if self._copies is not None:
                self.of_backward = self._changed_weights(self._copies)
        return self.of_backward

    def _changed_weights(self, copies: Flat) -> Flat | None:
        """Copies of the weights that backward is about to use, or None if they are `copies`."""
        if not self._is_readable:  # comparing would mean waiting for the device
            if self._is_cast or self._has_hooks or _is_freed(self._matrices[0]):
                return None
            return _cloned(self._live)
        if any(map(_is_freed, self._matrices.values())):
            return None  # autograd reads something else, as under a checkpoint with FSDP
        current = self._current()
        if _are_same(copies, current):
            self._is_assumed = False
            if self._in_place.weights_before is InPlace.UNKNOWN:
                self._in_place.weights_before = InPlace.NEVER
            return None
        self._in_place.weights_before = InPlace.SEEN
        # Under hooks, autograd may have copied the weights, or may compute the activations again.
        self._is_lost |= self._is_assumed or self._has_hooks
        if self._is_cast:
            return None
        return _cloned(current if self._on_onednn else self._live)

    def _current(self) -> Flat:
        """The weights as they are now. After `weight.data = new`, only oneDNN's node uses `new`."""
        current = list(self._live)
        for k, (ref, _) in self._originals.items():
            if (original := ref()) is not None:
                current[k] = original
        return current

    def learn(self) -> None:
        """Notes in the `InPlaceHistory` whether the weights lasted until the step was reduced."""
        in_place = self._in_place
        if self._copies is None or not self._is_readable:
            return
        if in_place.weights_after is InPlace.UNKNOWN:
            is_freed = any(map(_is_freed, self._matrices.values()))
            is_kept = not is_freed and _are_same(self._copies, self._live)
            in_place.weights_after = InPlace.NEVER if is_kept else InPlace.SEEN


def _autocast_copies(weight: Tensor) -> bool:
    """Whether the kernel works on a cast of the weight, which no later change reaches."""
    device = weight.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return False
    return weight.dtype not in (torch.float64, torch.get_autocast_dtype(device))


def _is_freed(weight: Tensor) -> bool:
    return type(weight) is Tensor and not weight.untyped_storage().nbytes()


def _cloned(weights: Flat) -> Flat:
    present = [weight.detach() for weight in weights if weight is not None]
    copies = list(map(torch.empty_like, present))
    copy_all(copies, present)
    return [None if weight is None else copies.pop(0) for weight in weights]


def _are_same(copies: Flat, weights: Items[Tensor | None]) -> bool:
    """Compares bits, so that a NaN is the same as itself. For tensors in host memory."""
    for copy, weight in zip(copies, weights, strict=True):
        if copy is None or weight is None:
            continue
        if (copy.shape, copy.dtype, copy.device) != (weight.shape, weight.dtype, weight.device):
            return False
        if not (_bits(copy) == _bits(weight.detach())).all():
            return False
    return True


def _bits(weight: Tensor) -> NDArray[Any]:
    """A numpy view of the weight's bits as integers. Numpy has no bfloat16."""
    if weight.dtype is torch.float32:
        return as_array(weight).view(np.int32)  # quicker than torch's `view`
    return as_array(weight.view(_SAME_WIDTH.get(weight.element_size(), weight.dtype)))

"""The private torch APIs for following a NaN back to its dataset row and its operation."""

from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode
from torch.utils.data import dataloader, default_collate

_C: Any = torch._C
LOADER_ITERATOR: Any = dataloader._BaseDataLoaderIter
DRAW_INDICES = "_next_index"
"""The iterator's method that asks the sampler for the next batch."""
BATCHES_SENT, BATCHES_RECEIVED = "_send_idx", "_rcvd_idx"
"""The attributes in which an iterator with workers counts its batches."""


def is_map_style(iterator: Any) -> bool:
    """Whether an iterator is torch's own, and yields batches in the order of their indices."""
    kinds = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    is_in_order = getattr(iterator, "_in_order", True) and iterator._auto_collation
    return type(iterator) in kinds and iterator._dataset_kind == 0 and bool(is_in_order)


def has_default_collate(iterator: Any) -> bool:
    """Whether torch stacks the samples, which keeps their order."""
    return iterator._collate_fn is default_collate


def own_fetcher(iterator: Any) -> Any:
    """What holds the `collate_fn` of an iterator without workers. None if it has workers."""
    return getattr(iterator, "_dataset_fetcher", None)


def set_outermost_mode(mode: TorchFunctionMode, is_present: bool) -> None:
    """Puts a mode under the script's own, or takes it out, so that theirs still nest.

    The mode of `set_default_device` insists on the very bottom. While that mode is running it is
    off the stack, and nothing is changed.
    """
    stack = [_C._get_function_stack_at(k) for k in range(_C._len_torch_function_stack())]
    reserved = int(torch.utils._device.CURRENT_DEVICE is not None)
    is_running = reserved and not (
        stack and isinstance(stack[0], torch.utils._device.DeviceContext)
    )
    if (mode in stack) == is_present or is_running:
        return
    for _ in stack:
        _C._pop_torch_function_stack()
    others = [each for each in stack[reserved:] if each is not mode]
    for each in (*stack[:reserved], *[mode] * is_present, *others):
        _C._push_on_torch_function_stack(each)

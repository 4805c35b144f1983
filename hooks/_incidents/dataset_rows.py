"""Tells which dataset index each sample of a step has.

A wrong index is worse than none. So the model's first input must be seen to hold the batch that a
DataLoader yielded, row for row, and that batch the samples in the order of their indices.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from numbers import Integral
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sidecar.protocol.record import BATCH
from sidecar.terms.guards import own_errors

from .._base.devices import send, with_float64
from .._base.frames import user_frames
from .._base.private import is_plain, version
from .._base.trees import tensors_in
from .._intercept.data_loader import LoadedBatch
from .._intercept.process import TRACER
from .._recording.payload import Payload
from .._recording.recorder import Recorder
from .boundary import BoundaryCall
from .snapshot import modules_of

MOST_SAMPLES = 4096
_MOST_COMPARED = 4096  # elements of each sample
_REORDERS = re.compile(r"sort|perm(?!ut)|shuffle|^roll$|^flip|^reversed?$", re.IGNORECASE)
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers")


class _Match(NamedTuple):
    indices: list[int]
    axis: int
    """The input's axis of samples."""
    is_same: Tensor
    """Whether the input holds that batch. It may be on a device."""


class DatasetRows:
    """What is known of the samples of one step. It never waits for a device."""

    def __init__(self, calls: list[BoundaryCall], keeps_order: Callable[[], bool]) -> None:
        """`calls` are the model's outermost calls. `keeps_order` says if the model's code does."""
        self._keeps_order, self._module = keeps_order, calls[0].path if calls else None
        self._matches: list[_Match] = []
        self._only_batch: list[int] | None = None
        if not (calls and calls[0].batches):
            return
        first = calls[0]
        last = next(call for call in reversed(calls) if call.path == first.path)
        fresh = [each for each in first.batches if each.passes == first.passes]
        if fresh and not fresh[0].is_read_ahead and all(each.is_read_ahead for each in fresh[1:]):
            self._only_batch = _indices(fresh[0])
        self._matches = list(_matches(first))
        if last is not first:  # a cell's, or a second forward pass, which may have other samples
            again = {tuple(each.indices): each.is_same for each in _matches(last)}
            self._matches = [
                each._replace(is_same=each.is_same & again[key])
                for each in self._matches
                if (key := tuple(each.indices)) in again
            ]

    @property
    def flags(self) -> list[Tensor]:
        """What `describe` needs on the host."""
        return [each.is_same for each in self._matches]

    def describe(self, flags: list[Tensor]) -> dict[str, Any] | None:
        """The `batch` entry of an incident. With an `axis`, input 0 holds the samples along it."""
        for match, is_same in zip(self._matches, flags, strict=True):
            if is_same.tolist():
                where = {"module": self._module, "keeps_order": self._keeps_order()}
                return {"indices": match.indices, "axis": match.axis, **where}
        return {"indices": self._only_batch, "axis": None} if self._only_batch else None

    def table(self, samples: int | None) -> Tensor | None:
        """`[samples, 2]`: 1 if a sample's index is certain, and that index. None if none is."""
        rows = None
        for indices, _, is_same in reversed(self._matches):
            if len(indices) == samples and self._keeps_order():
                found = send([(1, index) for index in indices], torch.int64, is_same.device)
                rows = found.where(is_same, 0 if rows is None else rows.to(found.device))
        return None if rows is None else with_float64(rows).double()


class RowFinder:
    """Finds the dataset rows of one model's steps. A failure here costs only the rows."""

    def __init__(self, recorder: Recorder[Any]) -> None:
        self._recorder = recorder

    @cached_property
    def _keeps_order(self) -> bool:
        return not _model_may_reorder(module for _, module in modules_of(self._recorder.index))

    def find(self, calls: list[BoundaryCall]) -> DatasetRows:
        """The rows of the step that made these outermost calls."""
        try:
            # Between the calls of two modules, it is the script's own code that runs.
            if len({call.path for call in calls}) > 1 and _script_may_reorder():
                return DatasetRows(calls, lambda: False)
            return DatasetRows(calls, lambda: self._keeps_order)
        except own_errors() as error:
            self._recorder.problems.fail(error)
            return DatasetRows([], lambda: False)

    def add_to(self, record: Payload, calls: list[BoundaryCall]) -> Payload:
        """Returns a step's record with the rows of the `batches` table, if they are known."""
        table = self.find(calls).table(record.samples) if calls and calls[0].batches else None
        return record if table is None else record.with_block(BATCH, table)


def _model_may_reorder(modules: Iterable[nn.Module]) -> bool:
    """Whether the code of some modules names a way to put samples in another order."""
    classes = {base for module in modules for base in type(module).__mro__}
    own = (cls for cls in classes if not _is_framework(cls.__module__))
    methods = (each for cls in own for each in vars(cls).values() if type(each) is FunctionType)
    return _names_reordering(methods)


def _script_may_reorder() -> bool:
    """Like `_model_may_reorder`, for the caller of `backward` and the functions that it names."""
    for frame in user_frames():
        if not _is_framework(frame.f_globals.get("__name__", "")):
            used = (frame.f_globals.get(name) for name in frame.f_code.co_names)
            functions = [each for each in used if type(each) is FunctionType]
            own = (each for each in functions if not _is_framework(each.__module__))
            return _names_reordering(own, frame.f_code)
    return False


def _is_framework(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _FRAMEWORKS


def _names_reordering(functions: Iterable[FunctionType], *more: CodeType) -> bool:
    originals = (inspect.unwrap(TRACER.wrappers.unwrap(each) or each) for each in functions)
    codes = [*more, *(each.__code__ for each in originals if type(each) is FunctionType)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return any(_REORDERS.search(name) for code in codes for name in code.co_names)


def _indices(batch: LoadedBatch) -> list[int] | None:
    indices = batch.indices
    if not isinstance(indices, list | tuple | range):
        indices = indices.tolist() if getattr(indices, "is_cpu", True) and indices.ndim else []
    if 0 < len(indices) <= MOST_SAMPLES and all(isinstance(each, Integral) for each in indices):
        return list(map(int, indices))
    return None


def _matches(call: BoundaryCall) -> Iterator[_Match]:
    """Each way in which a call's first input may hold a batch, up to the first that is sure."""
    x = call.inputs().get(0)
    if x is None or not x.numel():
        return
    for batch in call.batches:
        indices = _indices(batch) or []
        for tensor, then in batch.tensors if indices else ():
            if not is_plain(tensor) or version(tensor) != then:
                continue
            for axis, is_same in _comparisons(x, tensor, _sample_axis(batch, tensor, len(indices))):
                if not is_same.is_cpu:
                    yield _Match(indices, axis, is_same)
                elif is_same:
                    yield _Match(indices, axis, is_same)
                    return


def _sample_axis(batch: LoadedBatch, tensor: Tensor, samples: int) -> int | None:
    """The axis along which a tensor has the batch's samples in order, padded or not."""
    if batch.samples is None:
        return 0 if tensor.shape[:1] == (samples,) else None
    if len(batch.samples) != samples or not tensor.is_cpu:
        return None
    fields = zip(*([each for _, each in tensors_in(one)] for one in batch.samples), strict=False)
    for field in fields:
        for axis, size in enumerate(tensor.shape[:2]):
            if size == samples and all(map(_begins_with, tensor.unbind(axis), field)):
                return axis
    return None


def _begins_with(row: Tensor, sample: Tensor) -> bool:
    if not (is_plain(sample) and sample.is_cpu and sample.dim() == row.dim() and sample.numel()):
        return False
    part = row[tuple(map(slice, sample.shape))]
    return part.shape == sample.shape and bool(_equal(part, sample.to(part.dtype)))


def _comparisons(x: Tensor, loaded: Tensor, its_axis: int | None) -> Iterator[tuple[int, Tensor]]:
    """Each axis of `x` that may run over the samples of `loaded`, and whether it does."""
    if its_axis is None or not loaded.is_contiguous():
        return
    samples, storage = loaded.shape[its_axis], x.untyped_storage()
    is_view = storage.data_ptr() == loaded.untyped_storage().data_ptr()
    start = int(loaded.storage_offset()) if is_view else 0
    for axis in (k for k, size in enumerate(x.shape[:2]) if size == samples):
        if _keeps_samples(x, axis, start, loaded, its_axis):
            if is_view:
                yield axis, torch.ones((), dtype=torch.bool, device="cpu")
                continue
            if storage.nbytes() == loaded.numel() * x.element_size():  # a view of a copy
                copy = x.as_strided(loaded.shape, loaded.stride(), 0)
                yield axis, _have_same_rows(copy.movedim(its_axis, 0), loaded.movedim(its_axis, 0))
                continue
        if x.numel() == loaded.numel():
            yield axis, _have_same_rows(x.movedim(axis, 0), loaded.movedim(its_axis, 0))


def _keeps_samples(x: Tensor, axis: int, start: int, loaded: Tensor, its_axis: int) -> bool:
    """Whether `x`, as a view of `loaded` or of its copy, has sample k at place k of `axis`."""
    row, samples = loaded.stride(its_axis), loaded.shape[its_axis]
    # A step over all samples, as along time in `[time, samples]`, leads to the same sample.
    steps = [stride % (row * samples) for stride in x.stride()]
    last = sum((size - 1) * steps[k] for k, size in enumerate(x.shape) if k != axis)
    offset = x.storage_offset() - start
    is_inside = 0 <= offset < loaded.numel() and offset % (row * samples) + last < row
    return is_inside and (samples == 1 or x.stride(axis) == row)


def _have_same_rows(x: Tensor, loaded: Tensor) -> Tensor:
    stride = -(-x[0].numel() // _MOST_COMPARED)
    x, loaded = (each.reshape(len(x), -1)[:, ::stride] for each in (x, loaded))
    if loaded.is_cpu:
        return _equal(x, send(loaded.to(x.dtype).contiguous(), x.dtype, x.device))
    return _equal(x.to(loaded.device), loaded.to(x.dtype))


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return ((a == b) | ((a != a) & (b != b))).all()

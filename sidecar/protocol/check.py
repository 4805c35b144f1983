"""Checks a record's header. The store can turn any record that passes into rows."""

from functools import lru_cache
from itertools import pairwise
from math import prod

import msgspec

from sidecar.protocol.notes import MAX_NAME, ProtocolError, SlotNote, decode_with
from sidecar.protocol.record import (
    HEALTH_BY_LAG,
    HEALTH_OF_SITE,
    LAYOUTS,
    SCALE_BYTES,
    STATISTICS,
    Block,
    Record,
    Values,
)
from sidecar.terms.reasons import RefusalReason
from sidecar.terms.signals import is_share

_INT32 = 2**31
_MAX_DIMENSIONS = 32
_USUAL_BLOCKS = 256
_ROW_BYTES = 8 * len(STATISTICS.columns)
# What a record's rows may repeat: so many times its payload, within a floor and a ceiling.
_GROWTH, _GROWTH_FLOOR, _GROWTH_CEILING = 4, 64 << 10, 256 << 20
_decoder = msgspec.msgpack.Decoder(Record)


def decode_record(slot: SlotNote, header: bytes | memoryview) -> Record:
    """Decodes and checks the header of a slot's record. Raises ProtocolError if it is wrong."""
    record = decode_with(_decoder, header)
    stated = record.model, record.step, record.time, record.update, record.micro, record.size
    if stated != (slot.model, slot.step, slot.time, slot.update, slot.micro, slot.size):
        raise ProtocolError("a record's header differs from its slot")
    check = _check_usual_blocks if len(record.blocks) <= _USUAL_BLOCKS else _check_blocks
    check(record.model, record.blocks, record.size)
    return record


def _check_blocks(model: str, blocks: tuple[Block, ...], size: int) -> None:
    """Checks that the blocks fit a payload of `size` bytes, and that no timestep comes twice."""
    # Regions that overlap would let a small record expand into any number of rows.
    if sum(_check_block(block, size) for block in blocks) > size:
        raise ProtocolError("a record's blocks hold more than its payload")
    _check_growth(model, blocks, size)
    spans = [((b.kind, b.site, b.signal, b.sequence), b.first, b.rows) for b in blocks if b.rows]
    for (series, first, rows), (next_series, next_first, _) in pairwise(sorted(spans)):
        if series == next_series and first + rows > next_first:
            raise ProtocolError(f"two blocks hold the same timestep of {series[1:]}")


_check_usual_blocks = lru_cache(maxsize=64)(_check_blocks)  # most steps are laid out like the last


def _check_growth(model: str, blocks: tuple[Block, ...], size: int) -> None:
    """Bounds how much larger a record becomes in the tables.

    Names and masks are sent once, but the tables repeat them in every row.
    """
    names = sum(b.rows * len((model + b.site + b.signal).encode()) for b in blocks)
    masked = [b.values.shape for b in blocks if b.values and b.values.mask_offset is not None]
    indices = 8 * sum(shape[0] * shape[1] for shape in masked)
    # A narrow row, such as one of health, may have names as long as a row of statistics.
    widened = size + sum(_ROW_BYTES * b.rows - b.size for b in blocks)
    limit = max(_GROWTH * widened, _GROWTH_FLOOR)
    if names > min(limit, _GROWTH_CEILING) or indices > limit:
        raise ProtocolError(
            f"a record of {size} bytes would take {names} bytes of names and {indices} of sample "
            "indices in its rows",
            RefusalReason.OVERSIZED,
        )


def _check_block(block: Block, size: int) -> int:
    """Returns the bytes of rows and tensors that the block names."""
    if block.kind not in LAYOUTS:
        raise ProtocolError(f"a block of the unknown kind {block.kind!r}")
    if block.values is not None and block.kind != STATISTICS.kind:
        raise ProtocolError("only a block of statistics may have tensors")
    if block.kind == HEALTH_OF_SITE.kind and (block.first, block.rows) != (0, 1):
        raise ProtocolError("a measure of a whole site has one row")
    if block.kind in (HEALTH_OF_SITE.kind, HEALTH_BY_LAG.kind) and block.sequence:
        raise ProtocolError("a measure of health has no sequence")
    numbers = block.sequence, block.length, block.first, block.rows, block.first + block.rows
    if min(numbers) < 0 or max(numbers) >= _INT32:
        raise ProtocolError("a block's timesteps are out of range")
    if len(block.site) > MAX_NAME or len(block.signal) > MAX_NAME:
        raise ProtocolError(f"a name is longer than {MAX_NAME} characters")
    used = _check_region(block.offset, block.size, size)
    return used + (0 if block.values is None else _check_values(block, block.values, size))


def _check_values(block: Block, values: Values, size: int) -> int:
    """Checks a block's tensor and mask. Returns the tensor's bytes."""
    shape = values.shape
    if not 1 <= len(shape) <= _MAX_DIMENSIONS or shape[0] != block.rows or min(shape) < 0:
        raise ProtocolError("a tensor's shape does not fit its block")
    if prod(max(1, extent) for extent in shape) >= _INT32 or len(values.dtype) > 32:
        raise ProtocolError("a tensor's shape or type is out of range")
    if is_share(block.signal) != (values.mask_offset is None):
        raise ProtocolError("a mask goes with every tensor but a parameter share")
    used = _check_region(values.offset, prod(shape) * (4 if values.wire == "float32" else 8), size)
    if values.mask_offset is not None:
        if len(shape) < 2:
            raise ProtocolError("a per-sample tensor has no batch axis")
        _check_region(values.mask_offset, shape[0] * shape[1], size)  # blocks may share a mask
    return used


def _check_region(offset: int, length: int, size: int) -> int:
    """Checks that a region is aligned and inside the payload. Returns its length."""
    if offset < SCALE_BYTES or offset % 8 or offset + length > size:
        raise ProtocolError("a block lies outside its payload")
    return length

"""One recorded step of one model on one rank: a header, and the payload that it describes.

The header holds only what the host knows without waiting for the device. Every value that is
computed on the device, the loss scale included, is in the payload:

- The payload is little-endian, and every offset is a multiple of 8.
- Its first 8 bytes are the loss scale as a float64, or NaN if there is none.
- A block is float64 `[rows, columns]`, with the columns that its kind's `Layout` lists. Row `i` is
  timestep `first + i`. NaN stands for null.
- A row whose `samples` is 0 is absent, and is stored in no table.
- Blocks of one kind may share (site, signal, sequence), but never a timestep.
"""

from typing import Literal, NamedTuple

import msgspec

SCALE_BYTES = 8


class Layout(NamedTuple):
    """A kind of block, and the columns of its rows. One of them must be `samples`.

    A released layout never changes: other columns make another kind.
    """

    kind: str
    columns: tuple[str, ...]


# Null are: `mean`, `std` and `abs_max` with no finite element, `worst_sample` of a parameter
# share, and `forward_*` and `entering` where they do not apply. `l2` is never null.
COLUMNS = (
    "samples",
    "count",
    "l2",
    "mean",
    "std",
    "abs_max",
    "zeros",
    "nonfinite",
    "clipped",
    "worst_sample",
    "forward_nonfinite",
    "forward_sample",
    "entering",
)
STATISTICS = Layout("statistics", COLUMNS)

# In a block of health, `signal` is the measure. Row `i` of HEALTH_BY_LAG is lag `first + i`.
HEALTH_BY_LAG = Layout("health_by_lag", ("samples", "value"))
HEALTH_OF_SITE = Layout("health_of_site", ("samples", "value"))

# Row `i` is sample `i` of the step. Its `samples` is 1 if the index is certain.
BATCH = Layout("batch", ("samples", "dataset_index"))

LAYOUTS = {layout.kind: layout for layout in (STATISTICS, HEALTH_BY_LAG, HEALTH_OF_SITE, BATCH)}
"""Every kind of block. A sidecar refuses a record that has any other."""


class Values(msgspec.Struct, frozen=True, array_like=True):
    """Where a block's full gradients lie in the payload."""

    dtype: str
    """The gradient's own type, such as "bfloat16"."""
    wire: Literal["float32", "float64"]
    shape: tuple[int, ...]
    """`[rows, batch, ...]`, or `[rows, ...]` for a parameter share. C order."""
    offset: int
    mask_offset: int | None
    """uint8 `[rows, batch]`, 1 where the sample is present. None for a parameter share."""


class Block(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive timesteps of one signal of one sequence."""

    site: str
    signal: str
    sequence: int
    length: int
    first: int
    rows: int
    offset: int
    values: Values | None = None
    kind: str = STATISTICS.kind
    is_single: bool = False
    """It describes a tensor of float32 or less, so the tables keep 24 bits of each statistic."""

    @property
    def size(self) -> int:
        """The bytes that its rows take in the payload, from `offset`."""
        return 8 * len(LAYOUTS[self.kind].columns) * self.rows


class Record(msgspec.Struct, frozen=True, array_like=True):
    """The header of a recorded step."""

    model: str
    step: int
    time: float
    update: int
    micro: int
    size: int
    """Bytes in the payload."""
    blocks: tuple[Block, ...]
    scaler: bool = False
    """A GradScaler scaled this pass, so that an overflow in it is routine."""
    approximate: bool = False
    """The gradients were computed under other dropout masks than training's."""

    def blocks_of(self, layout: Layout) -> list[Block]:
        """The blocks of one kind."""
        return [block for block in self.blocks if block.kind == layout.kind]

"""Collects the signals that are computed from one backward pass.

`Tape.reduce` hands them to a sink as `SignalBlock`s. A block is some timesteps of one signal at one
site, such as timesteps 0 to 99 of `h` at `rnn.l0`. There are two subclasses of `StepSink`:
`ValueSink` in capture.py keeps the gradients themselves, and `StatsSink` in payload.py keeps their
statistics, for `watch`.
"""

from torch import Tensor

from sidecar.terms.signals import Group, group_of, is_gradient

from .._base.options import Scale
from .._replay.scan import precise
from .._signals.blocks import SignalBlock
from .._sites.site import Site
from .problems import Problems


class StepSink:
    """Holds the blocks of one pass, and notes which signals are missing or approximate."""

    statistics = False
    """Whether blocks should carry forward values, to count those that are not finite."""
    entering = False
    """Whether blocks should carry the `entering` column."""

    def __init__(self, problems: Problems, scale: Scale) -> None:
        self._problems, self.scale = problems, scale
        self.blocks: list[SignalBlock] = []
        self.missed: list[str] = []
        """The reasons why signals could not be captured in this pass."""
        self.is_approximate = False
        """Some gradients were computed with other dropout masks than training's."""
        self.mismatches: set[Tensor] = set()
        """Like `is_approximate`, as boolean tensors that are still on their devices."""

    def add(self, block: SignalBlock) -> None:
        """Keeps a block. A subclass first replaces its tensors with what it needs of them."""
        self.blocks.append(block)

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Warns that a signal of a site cannot be captured."""
        self.missed.append(reason)
        self._problems.miss(site.name, f"{signal}: {reason}")

    def note_approximate(self, approximate: Tensor | bool) -> None:
        """Notes whether one call was rebuilt with other dropout masks than training's."""
        if isinstance(approximate, Tensor):
            self.mismatches.add(approximate)
        else:
            self.is_approximate |= approximate

    def numbered(self) -> list[tuple[SignalBlock, int]]:
        """Returns the blocks in the order of the forward pass, each with its sequence's number.

        A sequence's `serial` counts up through the whole process. The user sees each module's
        sequences numbered from 0 instead: a module that ran on two inputs has sequences 0 and 1.
        """
        serials: dict[tuple[str, bool], set[int]] = {}
        for block in self.blocks:
            serials.setdefault(_module_of(block), set()).add(block.sequence.serial)
        first_serial, numbers = {}, dict[int, int]()
        for module, its_serials in serials.items():
            first_serial[module] = min(its_serials)
            numbers |= {serial: number for number, serial in enumerate(sorted(its_serials))}

        def forward_order(block: SignalBlock) -> tuple[int, int, int]:
            return first_serial[_module_of(block)], block.site.layer, numbers[block.sequence.serial]

        in_order = sorted(self.blocks, key=forward_order)
        return [(block, numbers[block.sequence.serial]) for block in in_order]


def _module_of(block: SignalBlock) -> tuple[str, bool]:
    """A key for a block's module. `influence` has sequences of its own, so it has its own key."""
    return block.site.path, group_of(block.signal) is Group.INFLUENCE


def unscaled(values: Tensor, signal: str, scale: Scale) -> Tensor:
    """A signal without the loss scale, in at least float32: gradients are too small for float16."""
    values = values.to(precise(values.dtype))
    if scale is None or not is_gradient(signal):
        return values
    if isinstance(scale, Tensor):
        scale = scale.to(values.device, non_blocking=not values.is_cpu)
    return values / scale

"""The signal names of a custom target's inputs and outputs."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from .._base.trees import Path

Side: TypeAlias = Literal["input", "output"]


class SignalNames:
    """Names the tensors of one target, for one handle, from the calls that the handle has seen."""

    def __init__(self) -> None:
        self._paths: dict[Side, set[Path]] = {"input": set(), "output": set()}
        self._names: dict[tuple[Side, Path], str] = {}

    def note(self, side: Side, paths: Iterable[Path]) -> None:
        """Notes where a call had tensors."""
        self._paths[side].update(paths)

    def name(self, side: Side, path: Path) -> str:
        """`output`, or `output.N` by its place among the calls' tensors. A name never changes."""
        if (side, path) not in self._names:
            paths = self._paths[side]
            unnamed = sorted(each for each in paths if (side, each) not in self._names)
            for number, each in enumerate(unnamed, len(paths) - len(unnamed)):
                self._names[side, each] = side if len(paths) == 1 else f"{side}.{number}"
        return self._names[side, path]

    def all(self, side: Side) -> list[str]:
        """Every name on one side."""
        return [self.name(side, path) for path in sorted(self._paths[side])]

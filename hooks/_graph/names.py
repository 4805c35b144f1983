"""The signal names of a custom target's inputs and outputs."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from .._base.trees import Path

Side: TypeAlias = Literal["input", "output"]


class SignalNames:
    """Names a target's tensors `output`, `output.0`, `input.1` and so on, for one handle."""

    def __init__(self) -> None:
        self._paths: dict[Side, set[Path]] = {"input": set(), "output": set()}
        self._names: dict[tuple[Side, Path], str] = {}

    def note(self, side: Side, paths: Iterable[Path]) -> None:
        """Notes the paths at which a call took or returned tensors."""
        self._paths[side].update(paths)

    def name(self, side: Side, path: Path) -> str:
        """The name of the tensor at a path. It is numbered if there are several."""
        if (side, path) not in self._names:
            paths = self._paths[side]
            unnamed = sorted(each for each in paths if (side, each) not in self._names)
            for number, each in enumerate(unnamed, len(paths) - len(unnamed)):
                self._names[side, each] = side if len(paths) == 1 else f"{side}.{number}"
        return self._names[side, path]

    def all(self, side: Side) -> list[str]:
        """Every name on one side."""
        return [self.name(side, path) for path in sorted(self._paths[side])]

"""Applies the text of a fix to a training, as a user would. It knows nothing of the finding."""

import re
from dataclasses import replace
from typing import Any

from task import Task
from torch import Tensor, nn


def _number(pattern: str, fix: str) -> int | None:
    found = re.search(pattern.replace("N", r"([\d,]*\d)"), fix)
    return int(found[1].replace(",", "")) if found else None


class Remedy:
    """Code between backticks is run as it stands. The rest is read by its words."""

    def __init__(self, fix: str) -> None:
        self._fix = fix
        code = re.findall(r"`([^`]+)`", fix)
        self._on_inputs = [line for line in code if line.startswith("x = ")]
        self._at_start = [line for line in code if line not in self._on_inputs]

    def changed(self, task: Task) -> Task:
        """The task with the window, the module and the steps that the fix asks for."""
        if window := _number("through at least N timesteps", self._fix):
            task = replace(task, length=window)
        if module := re.search(r"make it an nn\.(\w+)", self._fix):
            task = replace(task, cell=module[1])
        if steps := _number("N steps", self._fix):
            task = replace(task, steps=max(steps, task.steps))
        return task

    def before_training(self, model: nn.Module, optimizer: Any) -> None:
        for line in self._at_start:
            exec(line, {"model": model, "optimizer": optimizer, "nn": nn})
        if longest := _number("the log of a uniform number from 1 to N", self._fix):
            model.rnn.keep.bias.data.uniform_(1, longest).log_()

    def inputs(self, x: Tensor) -> Tensor:
        names = {"x": x}
        for line in self._on_inputs:
            exec(line, names)
        return names["x"]

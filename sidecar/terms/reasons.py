"""The values of `reason` in the `steps` table. A failure gives its own text instead."""

from enum import StrEnum


class DropReason(StrEnum):
    """Why a chosen step was not stored."""

    EARLY = "its forward pass ran before it was due"
    UNREACHED = "the backward pass reached no site"
    RAISED = "the backward pass raised an exception"
    CHANGED_IN_PLACE = "a tensor was changed in place before it was read; later steps copy it"
    CUDA_GRAPH = "it runs inside a CUDA graph, which recording would break"

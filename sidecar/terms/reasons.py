"""The values of `status` and `reason` in the `steps` table, and of a refusal's `reason`."""

from enum import StrEnum


class StepStatus(StrEnum):
    """What became of a chosen step on one rank."""

    STORED = "stored"
    DROPPED = "dropped"


class DropReason(StrEnum):
    """Why a chosen step was not stored. A failure of capture gives its own text instead."""

    # From capture.
    EARLY = "its forward pass ran before it was due"
    UNREACHED = "the backward pass reached no site"
    RAISED = "the backward pass raised an exception"
    CHANGED_IN_PLACE = "a tensor was changed in place before it was read; later steps copy it"
    CUDA_GRAPH = "it runs inside a CUDA graph, which recording would break"

    # From the client and the sidecar.
    RING_FULL = "ring_full"
    TOO_LARGE = "too_large"
    MAX_SIZE = "max_size"
    RANK_LOST = "rank_lost"
    UNFINISHED_AT_CLOSE = "unfinished_at_close"
    INTERRUPTED = "interrupted"
    MALFORMED = "malformed"
    TORN = "torn"
    TOO_MANY_MODELS = "too_many_models"
    TRANSPORT_ERROR = "transport_error"
    """Followed by a colon and the error."""


NO_SITE_REASONS = {DropReason.UNREACHED, DropReason.EARLY}
"""What a model with no site gives for each step. A scripted or compiled one gives the second."""


class RefusalReason(StrEnum):
    """Why a message or a peer was turned away: the `reason` in a `refused` event."""

    MALFORMED = "malformed"
    OVERSIZED = "oversized"
    VERSION = "version"
    JOB = "job"
    HANDSHAKE = "handshake"
    CONNECTION = "connection"

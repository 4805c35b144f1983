"""The private APIs of torch.distributed. tests/hooks/base/test_private_distributed.py pins them."""

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import distributed

JOIN_HOOK: Any = distributed._DDPJoinHook
"""DDP's hook for `join()`. A rank with no inputs left runs `main_hook` for each forward pass."""


def is_distributed() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def has_subgroups() -> bool:
    """Whether this process is in a process group that lacks some of the job's ranks."""
    if not is_distributed():
        return False
    groups = dist.distributed_c10d._world.pg_group_ranks
    return any(len(ranks) < dist.get_world_size() for ranks in groups.values())

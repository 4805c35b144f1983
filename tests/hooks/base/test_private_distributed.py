"""The private APIs of torch.distributed. recording/test_peers.py runs them on real ranks."""

import inspect

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sidecar.hooks._base.private_distributed import JOIN_HOOK, has_subgroups


def test_ddp_joins_through_a_hook_that_knows_it():
    assert f"return {JOIN_HOOK.__name__}(" in inspect.getsource(DistributedDataParallel.join_hook)
    assert "self.ddp = ddp" in inspect.getsource(JOIN_HOOK.__init__)
    assert {"main_hook", "post_hook"} <= set(vars(JOIN_HOOK))


def test_the_ranks_of_every_group_are_listed():
    assert dist.distributed_c10d._world.pg_group_ranks == {} and not has_subgroups()

"""Two hosts, each a network namespace with its own /dev/shm, and a cable that can be pulled."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.client.rig import SIDECAR, accounts, events, read, wait_for

TRAIN = Path(__file__).parents[1] / "launch/train.py"


def add_host(rig):
    """Returns the pid that holds the namespaces, and the prefix for a command to run in them."""
    setup = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo 0 && exec cat"
    holder = rig.start("unshare", "--net", "--mount", "sh", "-c", setup)
    if not holder.stdout.readline():
        pytest.skip("cannot make network namespaces")
    return holder.pid, ("nsenter", f"--target={holder.pid}", "--net", "--mount")


def ip(host, line):
    subprocess.run([*host, "ip", *line.split()], check=True)


def test_two_nodes_of_torchrun_share_a_sidecar_through_a_partition(rig):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs ip, unshare and nsenter")
    (_, near), (far_pid, far) = add_host(rig), add_host(rig)
    # Training has a cable of its own, so that it can go on while the sidecar's is pulled.
    for network, cable in enumerate(("train", "record")):
        ip(near, f"link add {cable} type veth peer name {cable} netns {far_pid}")
        for number, host in enumerate((near, far), 1):
            ip(host, f"address add 10.77.{network}.{number}/24 dev {cable}")
            ip(host, f"link set {cable} up")
    key, rig.address = rig.folder / "sidecar.key", "tcp://10.77.1.1:5555"
    assert rig.sidecar("keygen")[0] == 0
    sidecar = rig.serve("--key", key, within=near)

    nodes = [
        rig.start(
            *(*host, "env", "-C", rig.folder, *SIDECAR, "run", "--connect", rig.address),
            *("--key", key, "--every", "1", "--", "torchrun", "--nnodes", "2", "--node-rank", node),
            *("--master-addr", "10.77.0.1", "--local-addr", f"10.77.0.{node + 1}", TRAIN, "paced"),
            GLOO_SOCKET_IFNAME="train",
        )
        for node, host in enumerate((near, far))
    ]

    def finish_step(step):
        (rig.folder / f"go-{step - 1}").touch()
        assert [node.answer() for node in nodes] == [step, step]

    finish_step(0)
    wait_for(lambda: accounts(rig.run, 1)[0] == [0])
    ip(far, "link set record down")
    finish_step(1)
    finish_step(2)
    wait_for(lambda: accounts(rig.run, 0)[0] == [0, 1, 2])
    assert accounts(rig.run, 1)[0] == [0]
    ip(far, "link set record up")

    (rig.folder / "go-2").touch()
    assert [node.wait(200) for node in nodes] == [0, 0], nodes[0].said + nodes[1].said
    assert all(f"3 steps stored by the sidecar at {rig.address}" in node.said for node in nodes)
    assert sidecar.stop() == 0
    assert [accounts(rig.run, rank) for rank in (0, 1)] == [([0, 1, 2], {})] * 2
    assert set(read(rig.run, "aggregate")["ranks"].to_pylist()) == {2}
    assert not events(rig.run, "late") and not events(rig.run, "rank_lost")

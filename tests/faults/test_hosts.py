"""Two hosts, each a network namespace with its own /dev/shm, and a cable that can be pulled."""

import shutil
import subprocess

import pytest

from tests.client.rig import FAKE_RANK, SIDECAR, accounts, events, read, wait_for


def add_host(rig):
    """Returns the pid that holds the namespaces, and the prefix for a command to run in them."""
    setup = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo 0 && exec cat"
    holder = rig.start("unshare", "--net", "--mount", "sh", "-c", setup)
    if not holder.stdout.readline():
        pytest.skip("cannot make network namespaces")
    return holder.pid, ("nsenter", f"--target={holder.pid}", "--net", "--mount")


def ip(host, line):
    subprocess.run([*host, "ip", *line.split()], check=True)


def test_two_hosts_share_a_sidecar_through_a_partition(rig):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs ip, unshare and nsenter")
    (_, near), (far_pid, far) = add_host(rig), add_host(rig)
    ip(near, f"link add record type veth peer name record netns {far_pid}")
    for number, host in enumerate((near, far), 1):
        ip(host, f"address add 10.77.1.{number}/24 dev record")
        ip(host, "link set record up")
    rig.use_tcp()
    rig.address = "tcp://10.77.1.1:5555"
    sidecar = rig.serve(within=near)
    words = ("run", "--connect", rig.address, "--key", rig.key, "--job", "a", *FAKE_RANK, "{}")
    nodes = [
        rig.start(*host, *SIDECAR, *words, RANK=rank, WORLD_SIZE=2)
        for rank, host in enumerate((near, far))
    ]
    for node in nodes:
        node.answer()

    def finish_step(step):
        assert [node.do(f"steps {step} {step + 1}") for node in nodes] == [[], []]

    finish_step(0)
    wait_for(lambda: accounts(rig.run, 1)[0] == [0])
    ip(far, "link set record down")
    finish_step(1)
    finish_step(2)
    wait_for(lambda: accounts(rig.run, 0)[0] == [0, 1, 2])
    assert accounts(rig.run, 1)[0] == [0]
    ip(far, "link set record up")

    assert [node.finish() for node in nodes] == [0, 0], nodes[0].said + nodes[1].said
    assert all(f"3 steps stored by the sidecar at {rig.address}" in node.said for node in nodes)
    assert sidecar.stop() == 0
    assert [accounts(rig.run, rank) for rank in (0, 1)] == [([0, 1, 2], {})] * 2
    assert set(read(rig.run, "aggregate")["ranks"].to_pylist()) == {2}
    assert not events(rig.run, "late") and not events(rig.run, "rank_lost")

"""Runs scripts in forks of a process that has imported torch, which saves each a few seconds.

    fork_server.py serve SOCKET
    fork_server.py run SOCKET RANKS (SCRIPT | -c CODE) [ARGUMENT...]

`run` takes the place of `python`, or of `torchrun` if RANKS is more than 1. The script gets its
environment, folder and streams, and `run` ends as the script did.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import types
from pathlib import Path


def run(address, ranks, *words):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = json.dumps([int(ranks), words, dict(os.environ), os.getcwd()])
        socket.send_fds(server, [request.encode()], [0, 1, 2])
        status = int(server.recv(16))
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(address):
    """Forks once for each request, until stdin is closed."""
    importlib.import_module("torch._dynamo")  # optimizers and DDP import it
    gc.freeze()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while True:
            if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
                return
            client, _ = listener.accept()
            if os.fork() == 0:
                break
            client.close()
    start_ranks(client)


def start_ranks(client):
    request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
    size, words, environment, folder = json.loads(request)
    if size > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        environment |= {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
        environment["MASTER_PORT"] = str(port)
    running = set()
    for rank in range(size):
        if (pid := os.fork()) == 0:
            client.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment | ({"RANK": str(rank)} if size > 1 else {}))
            return run_script(words)
        running.add(pid)
    status = wait_for(running, client)
    with contextlib.suppress(BrokenPipeError):
        client.send(str(status).encode())
    os._exit(0)


def wait_for(pids, client):
    """The first failure's status, or 0. A failure ends the other ranks, as does a lost client."""
    running, status = {os.pidfd_open(pid): pid for pid in pids}, 0
    while running and not status:
        ended = select.select([*running, client], [], [])[0][0]
        if ended is client:
            break
        status = os.waitstatus_to_exitcode(os.waitpid(running.pop(ended), 0)[1])
    for pid in running.values():
        os.kill(pid, signal.SIGKILL)
    return status


def run_script(words):
    sys.modules["torch"].seed()  # a new process would not share its generator's state
    if "GRAD_SIDECAR_LAUNCH" in os.environ:  # under `sidecar run`, whose folder comes first
        sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")
        importlib.import_module("sidecar.hooks")  # torch is there already, so this attaches
    # Unlike runpy, this keeps the script's variables until Python exits, as Python itself does.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if words[0] == "-c":
        sys.argv, code = ["-c", *words[2:]], compile(words[1], "<string>", "exec")
    else:
        main.__file__ = os.path.abspath(words[0])
        sys.argv, code = words, compile(Path(words[0]).read_text(), main.__file__, "exec")
        sys.path.insert(0, os.path.dirname(main.__file__))
    exec(code, vars(main))


if __name__ == "__main__":
    {"run": run, "serve": serve}[sys.argv[1]](*sys.argv[2:])

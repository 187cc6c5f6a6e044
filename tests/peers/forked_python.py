"""A SHARDSIM_PYTHON that starts in milliseconds, where importing TorchRec takes seconds.

A server imports TorchRec once. The command that stands in for the interpreter sends it its
arguments, folder, environment and standard streams, and the server forks a child that runs the
module with them. The child ends when the command does, and the command when the child does.
"""

import atexit
import contextlib
import fcntl
import gc
import json
import os
import runpy
import select
import shlex
import signal
import socket
import sys
import tempfile
import traceback
import weakref
from pathlib import Path

_MAX_REQUEST_BYTES = 1 << 20


def fork(function, *arguments):
    """Returns the id of a child that exits with what `function` returns, or with 1 if it raises."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = function(*arguments) or 0
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


@contextlib.contextmanager
def serving():
    """Sets SHARDSIM_PYTHON for the block. Enter it before torch computes, and so starts threads."""
    os.environ["OMP_NUM_THREADS"] = "1"  # As launch and torchrun set it.
    import torchrec  # noqa: F401

    # Gloo's threads wake at every message, and with this policy do not preempt a working rank.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # A garbage collection in a child would otherwise copy every shared page.
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        address, command = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen()
        words = [sys.executable, "-IS", os.path.abspath(__file__), address]
        command.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        command.chmod(0o700)
        server = fork(_serve, listener, os.getpid())
        os.environ["SHARDSIM_PYTHON"] = str(command)
        try:
            yield
        finally:
            os.environ["SHARDSIM_PYTHON"] = sys.executable
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)


def _serve(listener, parent):
    children = []
    while os.getppid() == parent:
        if select.select([listener], [], [], 1)[0]:
            with listener.accept()[0] as connection:
                children.append(fork(_run_module, listener, connection))
        children = [pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]]


def _run_module(listener, connection):
    listener.close()
    atexit._clear()  # A new interpreter would have none, and one of these removes the socket.
    weakref.finalize._registry.clear()
    weakref.finalize._registered_with_atexit = False
    request, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
    # Nothing more is sent, so SIGIO, which ends a process, now means that the command has ended.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    (option, module, *sys.argv[1:]), folder, environment = json.loads(request)
    assert option == "-m", f"only -m is supported, not {option}"
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(":"))]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(sys.argv[1])
        request = json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)])
        socket.send_fds(server, [request.encode()], [0, 1, 2])
        server.recv(1)

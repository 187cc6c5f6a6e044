"""A SHARDSIM_PYTHON that starts in milliseconds, where importing TorchRec takes seconds.

A server imports the packages once. The command that stands in for the interpreter, which is this
file run as a script, sends it its arguments, folder, environment and standard streams, and the
server forks a child that runs the module with them. The child ends when the command does, and the
command when the child does.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import sys
import weakref
from collections.abc import Iterable, Iterator

_MOST_REQUEST_BYTES = 1 << 20


def _address_in(folder: int) -> str:
    """A socket's path must be short, and a temporary folder's may not be."""
    return f"/proc/self/fd/{folder}/socket"


def listen(folder: str) -> tuple[str, socket.socket]:
    """The path of the stand-in, and the socket to serve it on. `folder` must be private."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(_address_in(descriptor := os.open(folder, os.O_PATH)))
    os.close(descriptor)
    listener.listen()
    words = [sys.executable, "-IS", os.path.abspath(__file__), folder]
    command = os.path.join(folder, "python")
    with open(os.open(command, os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
        file.write(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    return command, listener


def serve(listener: socket.socket, packages: Iterable[str], parent: int) -> None:
    """Returns once the parent has ended."""
    for name in packages:
        with contextlib.suppress(ImportError):  # The module that needs it says how to install it.
            importlib.import_module(name)
    gc.freeze()  # A garbage collection in a child would otherwise copy every shared page.
    children = []
    while os.getppid() == parent:
        if select.select([listener], [], [], 1)[0]:
            with listener.accept()[0] as connection:
                if (pid := os.fork()) == 0:
                    listener.close()
                    _run_module(connection)
                children.append(pid)
        children = [pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]]


@contextlib.contextmanager
def forked() -> Iterator[str]:
    """The stand-in for this process as it is now, which must not have computed with torch yet."""
    with importlib.import_module("tempfile").TemporaryDirectory(prefix="shardsim-") as folder:
        command, listener = listen(folder)
        parent = os.getpid()
        with listener:
            sys.stdout.flush()
            if (server := os.fork()) == 0:
                try:
                    serve(listener, [], parent)
                finally:
                    os._exit(0)
        try:
            yield command
        finally:
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)


def _run_module(connection: socket.socket) -> None:
    try:
        # What the server would clean up at its exit is not this child's.
        atexit._clear()
        weakref.finalize._registry.clear()  # type: ignore[attr-defined]
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
        request, streams, _, _ = socket.recv_fds(connection, _MOST_REQUEST_BYTES, 3)
        # Nothing more is sent, so SIGIO, which ends a process, now means that the command has.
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
        importlib.import_module("tempfile").tempdir = None  # type: ignore[attr-defined]
        sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(":"))]
        runpy.run_module(module, run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(_address_in(os.open(sys.argv[1], os.O_PATH)))
        words = json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)])
        socket.send_fds(server, [words.encode()], [0, 1, 2])
        server.recv(1)

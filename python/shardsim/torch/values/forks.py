"""Runs the script's code a second time, in a fork, where it can change nothing of the run."""

import contextlib
import os
import pickle
import random
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardsim.torch import buffers, link
from shardsim.torch.values.coverage import NotComparable, reason_for

_OUTWARD_EVENTS = frozenset(
    "os.mkdir os.remove os.rename os.rmdir os.system os.truncate socket.connect socket.sendto "
    "subprocess.Popen".split()
)

_ending: list[int] = []


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if event in _OUTWARD_EVENTS or (writes and arguments[0] != os.devnull):
        raise PermissionError("a second run may not change files")


def _send(connection: socket.socket, value: object) -> None:
    with buffers.unobserved():
        connection.sendall(pickle.dumps(value), socket.MSG_NOSIGNAL)
    connection.shutdown(socket.SHUT_WR)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as file, buffers.unobserved():
        return pickle.load(file)


class Fork:
    """Keeps this moment's state. `function` runs in it once it is started."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._connection, theirs = socket.socketpair()
        for each in (self._connection, theirs):
            each.settimeout(None)
        state, self._pid = random.getstate(), -1
        # Without the memory for a fork, nothing answers, and the run goes on.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
            self._pid = os.fork()
        if self._pid == 0:
            random.setstate(state)  # Python reseeds it in a fork.
            _serve(function, theirs)
        theirs.close()

    def start(self, *arguments: object) -> "Fork":
        with contextlib.suppress(OSError):  # Its result will say that it has died.
            _send(self._connection, arguments)
        return self

    def result(self) -> Any:
        try:
            is_done, value = _receive(self._connection)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise NotComparable("a second run died, or took a quarter of --timeout") from None
        finally:
            self.close()
        if not is_done:
            raise NotComparable(value)
        return value

    def close(self) -> None:
        """Ending takes a fork longer than its work did, so nothing waits for that."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        _ending[:] = [pid for pid in (*_ending, self._pid) if pid > 0 and not _has_ended(pid)]


def _has_ended(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):  # The script may have waited for it.
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    return True


def _serve(function: Callable[..., Any], connection: socket.socket) -> NoReturn:
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for number in set(map(int, os.listdir("/proc/self/fd"))) - {connection.fileno()}:
            os.dup2(null, number)
        if not link.process.is_fork:
            sys.addaudithook(_refuse_effects)
        link.process.is_fork = True
        torch.set_num_threads(1)  # A fork has lost its pool of threads.
        arguments = _receive(connection)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, link.process.settings["timeout"] / 4)
        try:
            with link.muted():
                answer = True, function(*arguments)
        except Exception as error:
            answer = False, reason_for(error)
        _send(connection, answer)
    finally:
        link.exit_at_once(0)

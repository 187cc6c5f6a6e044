"""Real ranks for TorchRec: processes forked from this one, joined by gloo or NCCL on loopback.

The target uses them on GPUs, which `launch` cannot use. Tests and benchmarks use them as the
reference that owes nothing to the simulator.

Fork after importing torch, so that a rank starts in milliseconds and shares those pages, and
before computing with it, since its threads do not survive a fork.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeAlias

from shardsim.torch import faults

# Given its device, makes the function with which a rank answers each request.
Program: TypeAlias = Callable[[Any], Callable[[Any], Any]]

# A rank that dies makes its peers raise, and their errors may arrive first.
_SECONDS_TO_NOTICE_A_DEATH = 0.2
_PR_SET_PDEATHSIG = 1


@dataclass
class RankFailure(Exception):
    """Ranks raised, died or hung. `kind` is the same whenever the same thing happens."""

    message: str
    kind: str
    ranks: list[int]

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class _Raised:
    message: str
    kind: str


class Ranks:
    """A process group that answers requests until it is closed or a rank fails."""

    def __init__(
        self, program: Program, world_size: int, local_world_size: int, device_type: str = "cpu"
    ) -> None:
        self.world_size = world_size
        self._connections: list[Connection] = []
        self._pids: dict[int, int] = {}
        # The rendezvous is a file without a name, so it opens no port and leaves nothing behind.
        with tempfile.TemporaryFile() as store:
            sys.stdout.flush()
            sys.stderr.flush()
            parent = os.getpid()
            for rank in range(world_size):
                ours, theirs = multiprocessing.Pipe()
                if (pid := os.fork()) == 0:
                    try:
                        _end_with(parent)
                        os.environ.update(_environment(rank, world_size, local_world_size))
                        _serve(program, theirs, f"/proc/self/fd/{store.fileno()}", device_type)
                    finally:
                        os._exit(1)
                theirs.close()
                self._connections.append(ours)
                self._pids[rank] = pid

    def ask(self, request: object, timeout: float) -> list[Any]:
        """Each rank's answer. A RankFailure closes the group, as collectives may be half done."""
        for connection in self._connections:
            with contextlib.suppress(ConnectionError):  # Reading will tell how the rank died.
                connection.send(request)
        try:
            return self._collect(timeout)
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return not self._pids

    def pause(self) -> None:
        """Gloo polls its sockets, so even idle ranks would take processor time."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        while self._pids:
            os.waitpid(self._pids.popitem()[1], 0)
        for connection in self._connections:
            connection.close()

    def _signal(self, number: signal.Signals) -> None:
        for pid in self._pids.values():
            os.kill(pid, number)

    def _collect(self, timeout: float) -> list[Any]:
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + timeout
        while waiting := [c for rank, c in enumerate(self._connections) if rank not in answers]:
            ready = wait(waiting, max(0.0, deadline - time.monotonic()))
            if not ready:
                break
            for rank, connection in enumerate(self._connections):
                if connection not in ready:
                    continue
                try:
                    answers[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    raise self._death(rank) from None
                if isinstance(answers[rank], _Raised):
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_NOTICE_A_DEATH)
        raised = {rank: each for rank, each in sorted(answers.items()) if isinstance(each, _Raised)}
        for first in raised.values():
            alike = [rank for rank, each in raised.items() if each.kind == first.kind]
            raise RankFailure(first.message, first.kind, alike)
        if silent := [rank for rank in range(self.world_size) if rank not in answers]:
            raise RankFailure(f"no answer within {timeout:g} s", "hang", silent)
        return [answers[rank] for rank in range(self.world_size)]

    def _death(self, rank: int) -> RankFailure:
        code = os.waitstatus_to_exitcode(os.waitpid(self._pids.pop(rank), 0)[1])
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return RankFailure(f"the process died with {how}", f"died with {how}", [rank])


def _environment(rank: int, world_size: int, local_world_size: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": str(rank % local_world_size),
        "LOCAL_WORLD_SIZE": str(local_world_size),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _end_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, even if it is paused or stuck."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _join(store: str, device_type: str) -> Any:
    import torch

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    device = torch.device("cpu") if device_type == "cpu" else torch.device(device_type, rank)
    if device_type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        "gloo" if device_type == "cpu" else "nccl",
        store=torch.distributed.FileStore(store, world_size),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(days=1),  # The parent enforces the deadline.
    )
    return device


def _serve(program: Program, connection: Connection, store: str, device_type: str) -> None:
    answer = None
    while True:
        request = connection.recv()
        try:
            answer = answer or program(_join(store, device_type))
            connection.send(answer(request))
        except Exception as exception:
            traceback.print_exc()
            connection.send(describe(exception))


def describe(exception: Exception) -> _Raised:
    frames = traceback.extract_tb(exception.__traceback__)
    # torch's own frames are mostly the dispatcher's, which every operator shares.
    outside_torch = [frame for frame in frames if "torch" not in Path(frame.filename).parts]
    frame = (outside_torch or frames)[-1]
    kind = f"{type(exception).__name__} in {Path(frame.filename).name}:{frame.name}"
    first_line = str(exception).strip().partition("\n")[0]
    message = f"{kind}: {first_line[:400]}".removesuffix(": ")
    return _Raised(message + faults.note_for(exception), kind)

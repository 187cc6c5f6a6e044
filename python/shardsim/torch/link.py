"""A process's connection to the simulator. sim/shardsim/runtime/process/channel.h has the format.

Each thread has a socket of its own. A request is answered when the scheduler gives the rank its
next turn, so asking is also how a rank blocks.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

from shardsim.protocol import Json
from shardsim.torch import frames

_SIZES = struct.Struct("=QQ")
exit_at_once = os._exit


@dataclass
class Process:
    """What this process is in the job."""

    settings: Json = field(default_factory=dict)
    # "script" starts ranks itself, and those are "spawned". A "helper" is any other child.
    role: Literal["rank", "script", "spawned", "helper"] = "helper"
    rank: int = -1
    world_size: int = 0
    thread: int = 0  # The one whose turns the scheduler decides.
    counts: Counter[str] = field(default_factory=Counter)
    notes: set[str] = field(default_factory=set)  # What the verdict does not cover.
    positions: Counter[str] = field(default_factory=Counter)  # By group: its collectives so far.
    claims: list[Json] = field(default_factory=list)  # They go with the next request.
    records: list[Json] = field(default_factory=list)
    file_accesses: list[Json] = field(default_factory=list)
    at_end: list[Callable[[], None]] = field(default_factory=list)
    is_fork: bool = False  # It runs the script's code again, for a check.
    may_be_ahead: bool = False  # Of its turn, on a spare core.
    pending_stop: Json | None = None  # Found in a destructor, which may run in mid-request.


process = Process()
_local = threading.local()
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def file_of(pid: int, kind: str) -> Path:
    """A process's "out", "err", "stack" or "status"."""
    return Path(process.settings["folder"], f"{pid}.{kind}")


def forget_sockets() -> None:
    """In a fork, whose copies would keep the simulator from seeing its parent's death."""
    for each in list(_sockets):
        each.close()
    vars(_local).clear()


def _socket() -> socket.socket:
    if not hasattr(_local, "socket"):
        _local.socket = socket.socket(socket.AF_UNIX)
        _local.socket.settimeout(None)
        _sockets.add(_local.socket)
        _local.socket.connect("\0" + process.settings["address"])
    connection: socket.socket = _local.socket
    return connection


def _receive(connection: socket.socket, size: int) -> memoryview:
    whole = rest = memoryview(bytearray(size))
    while rest:
        count = connection.recv_into(rest)
        if count == 0:
            raise ConnectionResetError
        rest = rest[count:]
    return whole


def _has_busy_threads() -> bool:
    """Whether another thread may yet communicate, so that a hang is not certain."""
    return any(
        frames.is_users(file) or "/torch/distributed/" in file
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
        for file, _, _ in frames.stack_of(frame)
    )


class Muted(Exception):
    """Code that runs only for a check has tried to communicate."""


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """What a check runs of the script's code must add no call to the run."""
    _local.mute_count = getattr(_local, "mute_count", 0) + 1
    try:
        yield
    finally:
        _local.mute_count = getattr(_local, "mute_count", 1) - 1


def require_unmuted() -> None:
    if getattr(_local, "mute_count", 0):
        raise Muted("running it again would take a collective")


def ask(kind: str, request: Json, payload: Sequence[bytes] = ()) -> tuple[Json, memoryview]:
    if kind != "turn":
        require_unmuted()
    if process.pending_stop and kind not in ("stop", "turn"):
        stop(process.pending_stop)
    header = {"type": kind, "rank": process.rank} | request
    if process.claims and kind != "turn":
        header["claims"], process.claims = process.claims, []
    is_main = header["is_main"] = threading.get_ident() == process.thread
    if is_main:
        process.may_be_ahead = False  # Finding the place reads source files, which no rank writes.
    if "place" not in header:
        header["place"] = frames.here()
    if unwinding := kind != "stop" and frames.error_in_flight():
        header["unwinding"] = unwinding
    if threading.active_count() > 1:
        header["has_busy_threads"] = _has_busy_threads()
    # An error's text may hold a lone surrogate, which is not JSON.
    text = json.dumps(header, ensure_ascii=False).encode(errors="replace")
    try:
        connection = _socket()
        connection.sendall(_SIZES.pack(len(text), sum(map(len, payload))) + text)
        for piece in payload:
            connection.sendall(piece)
        text_size, payload_size = _SIZES.unpack(_receive(connection, _SIZES.size))
        reply: Json = json.loads(bytes(_receive(connection, text_size)))
        data = _receive(connection, payload_size)
        process.may_be_ahead |= is_main and kind != "turn"
        return reply, data
    except ConnectionError:
        exit_at_once(1)  # The simulator has gone.


def await_turn() -> None:
    """For what other ranks could see, which must happen in the schedule's order."""
    if process.may_be_ahead and process.rank >= 0 and threading.get_ident() == process.thread:
        ask("turn", {"place": None})


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def stop(reason: Json) -> NoReturn:
    """Reports why this rank cannot go on. No `except` in the script can hide it."""
    flush_output()
    ask("stop", reason)
    while True:
        signal.pause()


def fail(check: str, message: str, **details: object) -> NoReturn:
    """`message` follows the rank's name, in the past tense."""
    stop({"check": check, "message": message, **details})


def find(check: str, problem: str, **details: object) -> None:
    """A finding about values, after which the rank can go on."""
    process.claims.append({"check": check, "problem": problem, "place": frames.here(), **details})


def note_doubt(call: str, needed: str) -> None:
    """For a call that passes only because what it got is not known."""
    line = frames.here()["text"].partition(": ")[0]
    process.notes.add(f"whether {call} at {line} got {needed}")


def unsupported(name: str) -> NoReturn:
    message = f"used {name}, which launch does not simulate"
    stop({"unchecked": "unsupported-call", "message": message})


def failing(check: str, error: Exception) -> Exception:
    """An error that a real backend would raise too. If nothing catches it, `check` fails."""
    error.failed_check = check  # type: ignore[attr-defined]
    return error

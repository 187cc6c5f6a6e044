"""Runs a command within bounds, and leaves none of its children behind."""

import contextlib
import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class CannotRunError(Exception):
    """Nothing can be measured, for a reason that is no mutant's doing."""


@dataclass(frozen=True)
class Ending:
    status: int | None  # None if time ran out; negative for a signal.
    output: str
    errors: str


def run(
    command: Sequence[str | Path],
    folder: Path,
    seconds: float | None = None,
    memory_bytes: int | None = None,
) -> Ending:
    def set_limits() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if memory_bytes is not None:
            resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))

    # An interrupt inside Popen would lose the child, which would go on writing to the folder.
    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    try:
        child = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
            preexec_fn=set_limits,
        )
    except BaseException:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
        raise
    with child:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
            output, errors = child.communicate(timeout=seconds)
            return Ending(child.returncode, output, errors)
        except subprocess.TimeoutExpired:
            return Ending(None, "", "")
        finally:
            _end_group(child)


def _end_group(child: "subprocess.Popen[str]") -> None:
    # Ninja puts each compiler in a group of its own, and ends them only if it is asked politely.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGTERM)
        child.wait(timeout=2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def output_of(command: Sequence[str | Path], folder: Path) -> str:
    """For a command that has to succeed."""
    ending = run(command, folder)
    if ending.status != 0:
        raise CannotRunError(f"{command[0]} failed:\n{(ending.output + ending.errors)[-4000:]}")
    return ending.output

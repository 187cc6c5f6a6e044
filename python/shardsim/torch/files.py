"""Has ranks use files in the schedule's order, and notes the opens that no collective orders.

An earlier run may have left a file behind, so a race need not show under any schedule.
"""

import builtins
import io
import os
from collections.abc import Callable
from typing import Any

import torch

from shardsim.torch import frames, link
from shardsim.torch.patches import around

_MOST_ACCESSES = 4000
_FILE_FUNCTIONS = (
    "open stat lstat access listdir scandir mkdir rmdir rename replace remove unlink system".split()
)


def _await_turn(file: object) -> None:
    if link.process.may_be_ahead:
        path = os.fsdecode(file) if isinstance(file, str | os.PathLike) else ""
        if not path.endswith(".py") and not path.startswith(link.process.settings["folder"]):
            link.await_turn()


def _in_turn(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _await_turn(args[0] if args else None)
    result = original(*args, **kwargs)
    is_move = original.__name__ in ("rename", "replace") and len(args) > 1
    if is_move and frames.caller_is_users(through=("/pathlib", "/shutil")):
        _note(args[1], writes=True)
    return result


def _note(file: object, writes: bool) -> None:
    process = link.process
    is_noted = process.rank >= 0 and len(process.file_accesses) < _MOST_ACCESSES
    if is_noted and isinstance(file, str | os.PathLike):
        path = os.path.abspath(os.fsdecode(file))
        if not path.startswith(("/dev/", "/proc/", process.settings["folder"])):
            access = {"path": path, "writes": writes, "positions": dict(process.positions)}
            process.file_accesses.append(access | {"place": frames.here()})


def _open(
    original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    _await_turn(file)
    opened = original(file, mode, *args, **kwargs)
    # Libraries that share files between ranks, such as caches, have locks of their own.
    if "a" not in mode and frames.caller_is_users(
        through=("/pathlib", "/numpy/", "/serialization", "/shutil")
    ):
        _note(file, writes="r" not in mode)
    return opened


def _save(original: Callable[..., Any], obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    _await_turn(f)
    original(obj, f, *args, **kwargs)
    if frames.caller_is_users():
        _note(f, writes=True)


def install() -> None:
    for name in _FILE_FUNCTIONS:
        original = getattr(os, name)
        around(os, name, _in_turn)
        # shutil asks these sets which functions take a folder's descriptor.
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.update([getattr(os, name)] if original in able else [])
    around(builtins, "open", _open)
    around(io, "open", _open)
    around(torch.serialization, "save", _save)
    torch.save = torch.serialization.save

"""Notes the files that a rank opens, so that a read that no collective orders can be warned of.

An earlier run may have left the file behind, so the race need not show under any schedule.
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
    opened = original(file, mode, *args, **kwargs)
    # Libraries that share files between ranks, such as caches, have locks of their own.
    if "a" not in mode and frames.caller_is_users(
        through=("/pathlib", "/numpy/", "/serialization")
    ):
        _note(file, writes="r" not in mode)
    return opened


def _save(original: Callable[..., Any], obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    original(obj, f, *args, **kwargs)
    if frames.caller_is_users():
        _note(f, writes=True)


def install() -> None:
    around(builtins, "open", _open)
    around(io, "open", _open)
    around(torch, "save", _save)

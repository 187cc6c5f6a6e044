"""Files and directories that appear whole or not at all, and never in the place of an input."""

import errno
import fcntl
import os
import re
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardsim.errors import BridgeError, quoted

# The files of our checkpoints and of torch.distributed's. A manifest.json alone may be anyone's.
_CHECKPOINT_FILE = re.compile(r"(__\d+)?\.metadata|__\d+_\d+\.distcp|shardsim-save.*\.safetensors")


@contextmanager
def _cleaning_up_before_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then end the process as usual."""
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        if not received:
            received.append(number)
            raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, signal.SIGHUP] if on_main_thread else []
    taken = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _draft_of(path: Path) -> Path:
    return path.with_name(f".shardsim-{secrets.token_hex(8)}.draft")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(directory: Path, operation: int) -> Iterator[None]:
    """The lock that the program's saves and loads take: flock(2) on the directory itself."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _refuse_checkpoint_file(path: Path) -> None:
    is_reserved = path.name == "manifest.json" or _CHECKPOINT_FILE.fullmatch(path.name)
    if (is_reserved or path.is_file()) and any(
        _CHECKPOINT_FILE.fullmatch(each.name) for each in path.parent.glob("*")
    ):
        raise BridgeError(
            f"will not write {quoted(path)}, a file of the checkpoint {quoted(path.parent)}",
            "Name a place outside the checkpoint.",
        )


@_cleaning_up_before_signals()
def replace_file(path: Path, text: str) -> None:
    _refuse_checkpoint_file(path)
    if path.exists() and not path.is_file():
        raise BridgeError(f"{quoted(path)} is not a regular file", "Name a file.")
    sources = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    if path.exists() and any(
        os.path.exists(each) and path.samefile(each) for each in sources if each
    ):
        raise BridgeError(
            f"will not write over {quoted(path)}, which is part of the running program",
            "Name another file.",
        )
    draft = _draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8")
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_directory(path: Path) -> Iterator[Path]:
    """Yields a draft, which takes the name `path` if the block ends well."""
    target = path.resolve()
    _refuse_checkpoint_file(target)
    taken = BridgeError(f"will not write over {quoted(path)}", "Name a new or empty directory.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise taken
    draft = _draft_of(target)
    with _cleaning_up_before_signals():
        try:
            draft.mkdir(parents=True)
            yield draft
            for written in [*draft.iterdir(), draft]:
                _sync(written)
            try:
                target.mkdir(exist_ok=True)
                # A save that has the lock may not have made its first file yet.
                with locked(target, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    draft.rename(target)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.EWOULDBLOCK):
                    raise taken from None
                raise
            _sync(target.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

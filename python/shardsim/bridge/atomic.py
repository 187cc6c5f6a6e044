"""Files and directories that appear whole or not at all."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardsim.bridge.errors import BridgeError, quoted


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


@_cleaning_up_before_signals()
def replace_file(path: Path, text: str) -> None:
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
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BridgeError(f"will not write over {quoted(path)}", "Name a new or empty directory.")
    draft = _draft_of(target)
    with _cleaning_up_before_signals():
        try:
            draft.mkdir(parents=True)
            yield draft
            for written in [*draft.iterdir(), draft]:
                _sync(written)
            draft.rename(target)
            _sync(target.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

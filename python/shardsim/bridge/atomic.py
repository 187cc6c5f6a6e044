"""Files and directories that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardsim.bridge.errors import BridgeError, quoted


def _draft_of(path: Path) -> Path:
    return path.with_name(f".shardsim-{secrets.token_hex(8)}.draft")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in [*draft.iterdir(), draft]:
            _sync(written)
        draft.rename(target)
        _sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""A scratch folder that looks to a page's commands like a built checkout."""

import os
import random
import shutil
from collections.abc import Sequence
from pathlib import Path

from mutation.process import run

from .marks import PageError

_COPIED_FOLDERS = ("examples", "fixtures", "python")
_TIMEOUT_SECONDS = 300


def _made_up_ratings() -> str:
    draw = random.Random(1)
    lines = ["userId,movieId,rating,timestamp"]
    for time in range(2000):
        movie = int(300 ** draw.random())
        lines.append(f"{draw.randint(1, 60)},{movie},{draw.randint(1, 5)}.0,{time}")
    return "\n".join(lines) + "\n"


class Workspace:
    def __init__(self, root: Path, program: Path, folder: Path) -> None:
        self.folder = folder
        for name in _COPIED_FOLDERS:
            if (root / name).is_dir():
                shutil.copytree(root / name, folder / name)
        programs = folder / "build/release/bin"
        programs.mkdir(parents=True)
        (programs / "shardsim").symlink_to(program)
        (folder / "shardsim").symlink_to(program)
        if python := shutil.which("python3"):
            (programs / "python").symlink_to(python)
        shutil.copy(Path(__file__).resolve().parents[2] / "examples/model.toml", folder)
        self.write("ratings.csv", _made_up_ratings())
        self._environment = [
            f"PATH={programs}{os.pathsep}{os.environ['PATH']}",
            f"PYTHONPATH={folder / 'python'}",
            f"SHARDSIM={program}",
        ]

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text, encoding="utf-8")

    def run(self, command: Sequence[str], status: int = 0) -> str:
        """Returns what the command printed."""
        ending = run(["env", *self._environment, *command], self.folder, _TIMEOUT_SECONDS)
        if ending.status is None:
            raise PageError(f"it took over {_TIMEOUT_SECONDS} s")
        output = ending.output + ending.errors
        if ending.status != status:
            tail = "".join(f"\n  {line}" for line in output.splitlines()[-12:])
            raise PageError(f"the exit status is {ending.status}, not {status}{tail}")
        return output

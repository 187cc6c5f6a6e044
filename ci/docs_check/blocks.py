"""What each kind of code block must do."""

import json
import re
import shutil
import tomllib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from .flags import Usage
from .marks import Marks, PageError, parse_marks
from .page import Block
from .quotes import check_excerpt, check_output
from .workspace import Workspace

_FILE_NAME = re.compile(r"# ([\w-]+\.(?:toml|py))(?![\w.])")
_ANY_TABLE = '\n[[tables]]\nname = "item"\nnum_embeddings = 64\nembedding_dim = 8\n'
# Were it not for this, a block could get its expected status from an earlier command.
_LAST_COMMAND_FLAG = ".reached-last-command"


class NotRunError(Exception):
    """The machine lacks what the block needs, or the command that it depends on has failed."""


class BlockChecker:
    """Takes one page's blocks in order, since later ones use what earlier ones made."""

    def __init__(self, root: Path, usage: Usage, make_workspace: Callable[[], Workspace]) -> None:
        self._root = root
        self._usage = usage
        self._make_workspace = make_workspace
        self._python = ""  # The page's Python so far.
        self._output: str | PageError | NotRunError = PageError(
            "it is the output of no command. Put one above it, or mark it with from or skip."
        )

    @cached_property
    def _workspace(self) -> Workspace:
        return self._make_workspace()

    def check(self, block: Block) -> bool:
        """Returns false for a block that is marked to be skipped."""
        marks = parse_marks(block.comments)
        name = _FILE_NAME.match(block.text) if block.language in ("toml", "python") else None
        if name:
            self._workspace.write(name[1], block.text)
        if block.language == "sh":
            self._output = PageError("its command is skipped, so mark it with from or skip too")
            self._usage.check_script(block.text)
        if marks.skip:
            return False
        if marks.source:
            self._check_source(block.text, marks.source)
        elif block.language in ("sh", "python"):
            self._run(block, marks)
        elif block.language == "text":
            self._check_output(block.text)
        elif block.language == "toml":
            self._check_scenario(block.text, marks.status)
        elif block.language == "json":
            _check_json(block.text)
        else:
            raise PageError(f"a {block.language} block must be marked with from or skip")
        return True

    def _check_source(self, excerpt: str, source: str) -> None:
        if not (self._root / source).is_file():
            raise PageError(f"there is no {source}")
        check_excerpt(excerpt, (self._root / source).read_text(encoding="utf-8"), source)

    def _check_output(self, shown: str) -> None:
        if not isinstance(self._output, str):
            raise self._output
        check_output(shown, self._output)

    def _check_scenario(self, text: str, status: int) -> None:
        try:
            keys = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise PageError(f"it is not TOML: {error}") from error
        is_whole = "tables" in keys or "pools" in keys
        self._workspace.write("block.toml", text if is_whole else text + _ANY_TABLE)
        self._workspace.run(["shardsim", "plan", "block.toml"], status)

    def _run(self, block: Block, marks: Marks) -> None:
        self._output = NotRunError("its command did not run to its end")
        self._provide(marks)
        if block.language == "python":
            tests = re.findall(r"^def (test_\w+)\(\)", block.text, re.MULTILINE)
            program = self._python + block.text + "".join(f"{test}()\n" for test in tests)
            self._output = self._workspace.run(["python3", "-c", program], marks.status)
            if marks.status == 0:
                self._python += block.text
            return
        reached = self._workspace.folder / _LAST_COMMAND_FLAG
        reached.unlink(missing_ok=True)
        script = _script_of(block.text, marks)
        output = self._workspace.run(["bash", "-euo", "pipefail", "-c", script], marks.status)
        if marks.status != 0 and not reached.exists():
            raise PageError(f"a command before the last has exit status {marks.status}")
        self._output = output

    def _provide(self, marks: Marks) -> None:
        for program in marks.programs:
            if shutil.which(program) is None:
                raise NotRunError(f"{program} is not installed")
        for alias, name in marks.data_files.items():
            source = self._root.parent / "shared/data" / name
            if not source.is_file():
                raise NotRunError(f"../shared/data/{name} is absent")
            shutil.copyfile(source, self._workspace.folder / alias)


def _script_of(text: str, marks: Marks) -> str:
    for flag, value in marks.flag_values.items():
        text, count = re.subn(rf"(?<={re.escape(flag)} )[^\s;]+", value, text)
        if count == 0:
            raise PageError(f"it is marked with {flag}, but has no such flag")
    lines = text.replace("\\\n", " ").strip().splitlines()
    if marks.status != 0:
        lines.insert(-1, f"touch {_LAST_COMMAND_FLAG}")
    return "\n".join(["exec 2>&1", *lines])


def _check_json(text: str) -> None:
    """A block may hold several documents, such as a request and its answer."""
    rest = text.strip()
    while rest:
        try:
            _, end = json.JSONDecoder().raw_decode(rest)
        except json.JSONDecodeError as error:
            raise PageError(f"it is not JSON: {error}") from error
        rest = rest[end:].lstrip()

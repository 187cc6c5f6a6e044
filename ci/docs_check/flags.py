"""The commands and flags that a page names must be those that --help lists."""

import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .marks import PageError

_FLAG = re.compile(r"--[a-z][a-z0-9-]*")
# The launcher takes these itself, so the program's help does not list them.
_LAUNCHER_FLAGS = {"--no-install"}
_WORD = re.compile(r"[a-z][a-z-]*")


class Usage:
    def __init__(self, program: Path) -> None:
        self._program = program
        self._flags: dict[str, set[str] | None] = {}

    def check_script(self, script: str) -> None:
        for words in _simple_commands(script):
            for place, word in enumerate(words):
                if word.endswith(("./shardsim", "bin/shardsim")) or (place, word) == (
                    0,
                    "shardsim",
                ):
                    self._check(words[place + 1 :])

    def check_span(self, span: str) -> None:
        """Prose may leave the program out, as in `run --as torchrec`."""
        first, _, rest = span.partition(" ")
        if first in ("shardsim", "./shardsim"):
            self.check_script(span)
        elif "--" in rest and _WORD.fullmatch(first) and self._flags_of(first):
            self.check_script(f"shardsim {span}")

    def _check(self, words: list[str]) -> None:
        if not words or not (_WORD.fullmatch(words[0]) or words[0].startswith("-")):
            return
        command = "" if words[0].startswith("-") else words[0]
        flags = self._flags_of(command)
        if flags is None:
            raise PageError(f"shardsim has no command {command}")
        for word in words:
            if command == "launch" and word.endswith(".py"):
                break  # The rest are the script's.
            if (flag := _FLAG.match(word)) and flag[0] not in flags | _LAUNCHER_FLAGS:
                raise PageError(f"{command or 'shardsim'} has no flag {flag[0]}")

    def _flags_of(self, command: str) -> set[str] | None:
        if command not in self._flags:
            words: list[str | Path] = [self._program, *command.split(), "--help"]
            text = subprocess.run(words, capture_output=True, text=True, check=False).stdout
            # For a word that is no command, the help is the program's own.
            is_known = re.search(rf"^Usage: shardsim {command}", text, re.MULTILINE)
            self._flags[command] = set(_FLAG.findall(text)) if is_known else None
        return self._flags[command]


def _simple_commands(script: str) -> Iterator[list[str]]:
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";|&()")
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:  # A quotation goes on in the next line, or this is a here-document's.
            tokens = line.split()
        words: list[str] = []
        for token in [*tokens, ";"]:
            if token and not token.strip(";|&()"):
                yield words
                words = []
            elif words or not re.fullmatch(r"do|then|else|\w+=.*", token):
                words.append(token)

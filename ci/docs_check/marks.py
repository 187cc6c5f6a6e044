"""The comment that tells CI how to treat the block below it: <!-- ci: exit 1; with --cases 5 -->"""

import re
from dataclasses import dataclass, field

_COMMENT = re.compile(r"<!--\s*ci:(.*?)-->", re.DOTALL)


class PageError(Exception):
    """Something on a page is wrong. The caller knows the line."""


@dataclass
class Marks:
    skip: str = ""  # The reason.
    source: str = ""  # The file that the block is an excerpt of.
    status: int = 0
    flag_values: dict[str, str] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)
    data_files: dict[str, str] = field(default_factory=dict)  # By the name that the page uses.


def has_marks(html: str) -> bool:
    return _COMMENT.search(html) is not None


def parse_marks(html: str) -> Marks:
    marks = Marks()
    for comment in _COMMENT.findall(html):
        # A reason is free text, so it takes the rest of its comment.
        for mark in re.findall(r"skip\s.*|[^;\s][^;]*", comment, re.DOTALL):
            _apply(mark.split(), marks)
    return marks


def _apply(words: list[str], marks: Marks) -> None:
    match words:
        case ["skip", *reason] if reason:
            marks.skip = " ".join(reason)
        case ["from", path]:
            marks.source = path
        case ["exit", status] if status.isdecimal():
            marks.status = int(status)
        case ["with", flag, value] if flag.startswith("--"):
            marks.flag_values[flag] = value
        case ["needs", program]:
            marks.programs.append(program)
        case ["data", name, "as", alias]:
            marks.data_files[alias] = name
        case _:
            raise PageError(
                f'"{" ".join(words)}" is no mark. Use skip REASON, from PATH, exit STATUS, '
                "with --FLAG VALUE, needs PROGRAM or data FILE as NAME."
            )

"""Whether a block quotes a command's output, or a source file, faithfully."""

import difflib
import re

from .marks import PageError

_ELIDED_CODE = re.compile(r"^\s*(?://|#)?\s*…\s*$", re.MULTILINE)


def _squeezed_lines(text: str) -> list[str]:
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def check_output(shown: str, output: str) -> None:
    """Each shown line is a whole line of the output, in order. An ellipsis stands for anything."""
    printed = _squeezed_lines(output)
    unread = iter(printed)
    for line in _squeezed_lines(shown):
        if line == "…":
            continue
        pattern = re.compile(".*".join(re.escape(part.strip()) for part in line.split("…")))
        if not any(pattern.fullmatch(candidate) for candidate in unread):
            nearest = difflib.get_close_matches(line, printed, n=1, cutoff=0) or ["nothing"]
            raise PageError(
                "the command does not print this line, or not in this order\n"
                f"  shown:   {line}\n  nearest: {nearest[0]}"
            )


def check_excerpt(excerpt: str, source: str, name: str) -> None:
    """Spacing is ignored, since a formatter breaks the file's lines at its own indentation."""
    code = "".join(source.split())
    start = 0
    for part in _ELIDED_CODE.split(excerpt):
        quoted = ""
        for line in part.splitlines():
            quoted += "".join(line.split())
            if code.find(quoted, start) < 0:
                raise PageError(f"{name} does not go on with: {line.strip()}")
        start = code.find(quoted, start) + len(quoted)

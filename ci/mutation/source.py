"""Splits C++ into statements. It relies on clang-format's layout, and is no parser."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | R"\(.*?\)" | "(?:\\.|[^"\\\n])*" | (?<!\w)'(?:\\.|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
_OPENS_NO_FUNCTION = re.compile(r"(template <.*> )?(namespace|class|struct|enum|union)\b")
_FUNCTION_NAME = re.compile(r"(\w+)\(")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    code: str  # As long as `text`, with comments and strings blanked.


@dataclass(frozen=True)
class Statement:
    """Lines up to a semicolon or a brace, so `if (...) {` is a statement apart from its body."""

    lines: tuple[Line, ...]
    function: str  # Empty outside functions.
    is_signature: bool

    @property
    def code(self) -> str:
        return _joined(self.lines)

    @property
    def indent(self) -> int:
        return _indent(self.lines[0])


def _joined(lines: tuple[Line, ...]) -> str:
    return " ".join(line.code.strip() for line in lines)


def _indent(line: Line) -> int:
    return len(line.text) - len(line.text.lstrip())


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " " if match[0].startswith("/") else '"', match[0])


def _code_lines(text: str) -> Iterator[Line]:
    """Leaves out directives, and `#else` branches, which are for other machines."""
    in_else = False
    pairs = zip(text.split("\n"), _NOT_CODE.sub(_blank, text).split("\n"), strict=True)
    for number, (line, code) in enumerate(pairs, start=1):
        if code.startswith("#"):
            in_else = code.startswith("#else") or (in_else and not code.startswith("#endif"))
        elif code.strip() and not in_else:
            yield Line(number, line, code)


def _groups(text: str) -> Iterator[tuple[Line, ...]]:
    lines: list[Line] = []
    for line in _code_lines(text):
        lines.append(line)
        code = _joined(tuple(lines))
        opens_block = code.endswith(" {") and not code.endswith(("= {", "return {"))
        is_closed = code.count("(") <= code.count(")")
        if opens_block or (is_closed and code.endswith((";", "}", ":"))):
            yield tuple(lines)
            lines = []


def statements_of(text: str) -> list[Statement]:
    statements = []
    function, function_indent = "", 0
    for lines in _groups(text):
        code, indent = _joined(lines), _indent(lines[0])
        if function:
            statements.append(Statement(lines, function, is_signature=False))
            if indent <= function_indent and code.startswith("}"):
                function = ""
            continue
        named = _FUNCTION_NAME.search(code.replace("operator()", "operator"))
        defines = code.endswith(("{", "}")) and not _OPENS_NO_FUNCTION.match(code)
        name = (named[1] if named else "operator") if defines and "(" in code else ""
        statements.append(Statement(lines, name, is_signature=bool(name)))
        if code.endswith("{"):
            function, function_indent = name, indent
    return statements

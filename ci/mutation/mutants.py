"""The one-line edits, and the seeded draw among them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .scope import files_in_scope, statements_in_scope
from .source import Line, Statement

# clang-format puts spaces round binary operators, which tells them from brackets and pointers.
_COMPARISONS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": "!=", "!=": "=="}
_OPERATORS = {
    "+": "-", "-": "+", "*": "+", "/": "*", "%": "/", "<<": ">>", ">>": "<<", "&": "|", "|": "&",
    "&&": "||", "||": "&&", "+=": "-=", "-=": "+=", "*=": "/=", "/=": "*=", "&=": "|=", "|=": "&=",
}  # fmt: skip
_NAMED_OPERATORS = {
    "std::min": "std::max", "std::max": "std::min", "hn::Min": "hn::Max", "hn::Max": "hn::Min",
    "hn::Add": "hn::Sub", "hn::Sub": "hn::Add", "hn::Mul": "hn::Add", "hn::Div": "hn::Mul",
    "++": "--", "--": "++", "!": "",
}  # fmt: skip
_BINARY = re.compile(r"(?<=\S )[-+*/%<>=!&|]+(?= |$)")
_NAMED = re.compile(r"\b(std|hn)::\w+|\+\+|--|!(?!=)")
_CONSTANT = re.compile(r"(?<![\w.'])(true\b|false\b|\d+(\.\d+)?(?=[FUL]*(?![\w.'])))")
_DECLARES_OR_RETURNS = re.compile(
    r"(return|const|constexpr|static|auto|using|case|default|else)\b|\}|[\w:]+(<.*>)?[&*]* \w"
)


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    function: str
    kind: str
    before: str
    after: str
    repeat: int  # How many lines of the same text come earlier in the function.

    @property
    def place(self) -> str:
        """Names the line by its text, so that edits elsewhere change neither ids nor the draw."""
        return f"{self.file}\n{self.function}\n{self.before.strip()}\n{self.repeat}"

    @property
    def id(self) -> str:
        return _digest(self.place, self.after.strip())[:8]

    def undone(self) -> "Mutant":
        return replace(self, after=self.before)

    def applied_to(self, text: str) -> str:
        lines = text.split("\n")
        lines[self.line - 1] = self.after
        return "\n".join(lines)


def _digest(*parts: object) -> str:
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()


def _other_constants(literal: str) -> list[str]:
    if literal in ("true", "false"):
        return ["false" if literal == "true" else "true"]
    if "." in literal:
        return [str(float(literal) + 1)]
    return [str(value) for value in (int(literal) + 1, int(literal) - 1) if value >= 0]


def _can_be_dropped(statement: Statement) -> bool:
    code = statement.code
    return (
        len(statement.lines) == 1
        and bool(statement.function)
        and code.endswith(";")
        and not _DECLARES_OR_RETURNS.match(code)
    )


def _edits(statement: Statement, line: Line) -> Iterator[tuple[str, str]]:
    def replaced(match: re.Match[str], text: str) -> str:
        return line.text[: match.start()] + text + line.text[match.end() :]

    for match in _BINARY.finditer(line.code):
        if match[0] in _COMPARISONS:
            yield "comparison", replaced(match, _COMPARISONS[match[0]])
        elif match[0] in _OPERATORS:
            yield "operator", replaced(match, _OPERATORS[match[0]])
    for match in _NAMED.finditer(line.code):
        if match[0] in _NAMED_OPERATORS:
            yield "operator", replaced(match, _NAMED_OPERATORS[match[0]])
    for match in _CONSTANT.finditer(line.code):
        for constant in _other_constants(match[0]):
            yield "constant", replaced(match, constant)
    if _can_be_dropped(statement):
        yield "statement", " " * statement.indent + ";"


def mutants_of(path: str, text: str) -> Iterator[Mutant]:
    seen: Counter[tuple[str, str]] = Counter()
    for statement in statements_in_scope(path, text):
        for line in statement.lines:
            key = statement.function, line.text.strip()
            for kind, after in _edits(statement, line):
                yield Mutant(path, line.number, key[0], kind, line.text, after, seen[key])
            seen[key] += 1


def all_mutants(root: Path) -> list[Mutant]:
    files = files_in_scope(root)
    return [mutant for path in files for mutant in mutants_of(path, (root / path).read_text())]


def draw(mutants: list[Mutant], seed: int, count: int) -> list[Mutant]:
    """Lines with equal chances; on each, one of its kinds of edit; of that kind, one edit."""
    chosen: dict[str, Mutant] = {}
    for mutant in sorted(
        mutants,
        key=lambda m: (_digest(seed, m.place), _digest(seed, m.place, m.kind), _digest(seed, m.id)),
    ):
        chosen.setdefault(mutant.place, mutant)
    return list(chosen.values())[:count]

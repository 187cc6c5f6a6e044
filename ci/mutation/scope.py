"""Which lines may be mutated: all but those that no run of a legal scenario can judge.

CONTRIBUTING.md gives the reason for each rule, and the tests that cover what it leaves out.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from .source import Statement, statements_of

LIBRARY = "src/shardsim"
_PATTERNS = (
    "plan/*.cpp",
    "collision/*.cpp",
    "embedding/*.cpp",
    "embedding/sharded/*.cpp",
    "train/pipeline*.cpp",
    "train/staged_pipeline*.cpp",
    "kernels/*.cpp",
    "kernels/cpu/*.cpp",
    "kernels/cpu/*-inl.h",
    "kernels/cuda/**/*.cu",
    "embedding/cuda/*.cu",
    "embeddings.cpp",
    "comm/transfers.cpp",
)

_REFUSING_FILES = {"validation", "constraints"}
_REFUSING_FUNCTION = re.compile(
    r"require_|validate|refus|check(_|$)|name_of_bag|surely_accepts|bad_state|.*shortfall|remedy_|describe_b"
)
_REFUSING_STATEMENT = re.compile(
    r"\b(throw|SHARDSIM_ASSERT|static_assert|require_\w+|validate\w*|check_\w+|refuse\w*|fault\.(report|is_raised))\b"
)
_THROWS = re.compile(r"throw\b|refuse\w*\(|fault\.report\(")
_BRANCH = re.compile(r"(\} )?(if|else|catch)\b")

_PREFERRING_FILES = {"estimate", "gpu_fit", "gpu_grid"}
_PREFERRING_FUNCTION = re.compile(
    r"plainest_type|enumerate_options|stand_in_distance|run$|propose|exhaustive_limit"
    r"|combination_count|biggest_first|improve"
)
# All else in partition.cpp rates places. These decide which places are legal.
_PLACING_FUNCTIONS = {"place", "spread", "lane_count_of"}
_RATING_STATEMENT = re.compile(r"\b(penalty|least|total|effort|Penalty)\b")

_HINTING_FILES = {"row_memory"}
_HINTING_STATEMENT = re.compile(
    r"\.reserve\(|kPrefetchDistance|Ahead|ahead\b|__builtin_prefetch|hwy::Prefetch|kPerLine"
    r"|(index_|rows_|slots_)\.prefetch\(|prefetch_(row|weights|columns)|look_ahead|is_long"
)

# Only nvcc compiles the first, and the second is built in its absence.
_UNREACHED_FILES = {"primitives_vendor", "no_cuda_parts"}


def files_in_scope(root: Path) -> list[str]:
    skipped = _REFUSING_FILES | _PREFERRING_FILES | _HINTING_FILES | _UNREACHED_FILES
    paths = {path for pattern in _PATTERNS for path in (root / LIBRARY).glob(pattern)}
    return sorted(str(path.relative_to(root)) for path in paths if path.stem not in skipped)


def _guards_a_throw(statement: Statement, following: Statement) -> bool:
    return statement.code.startswith(("if (", "} else if (")) and (
        following.code.startswith("throw ")
        and (statement.code.endswith(("{", "return;", "continue;")) or "return " in statement.code)
    )


def _is_left_out(path: str, statement: Statement) -> bool:
    code, function = statement.code, statement.function
    if not function and "constexpr" not in code:
        return True
    if path.endswith("plan/partition.cpp") and (
        function not in _PLACING_FUNCTIONS or _RATING_STATEMENT.search(code)
    ):
        return True
    return bool(
        (path.endswith("plan/planner.cpp") and _PREFERRING_FUNCTION.match(function))
        or _REFUSING_FUNCTION.match(function)
        or _REFUSING_STATEMENT.search(code)
        or _HINTING_STATEMENT.search(code)
    )


def statements_in_scope(path: str, text: str) -> Iterator[Statement]:
    statements = statements_of(text)
    for statement, following in zip(statements, [*statements[1:], *statements[-1:]], strict=True):
        if not _is_left_out(path, statement) and not _guards_a_throw(statement, following):
            yield statement


def _block_after(statements: list[Statement], index: int) -> list[Statement]:
    head = statements[index]
    if not head.code.endswith("{"):
        return []
    return list(takewhile(lambda inner: inner.indent > head.indent, statements[index + 1 :]))


def refusing_lines(stem: str, text: str) -> set[int]:
    """The lines that only refuse bad input, or decide whether to."""
    statements = statements_of(text)
    lines: set[int] = set()
    for index, statement in enumerate(statements):
        block = _block_after(statements, index)
        outermost = [inner for inner in block if inner.indent == block[0].indent]
        if any(_THROWS.match(inner.code) for inner in outermost) and _BRANCH.match(statement.code):
            last = statements[index + len(block) + 1]
        elif (
            stem in _REFUSING_FILES
            or _REFUSING_FUNCTION.match(statement.function)
            or _REFUSING_STATEMENT.search(statement.code)
        ):
            last = statement
        else:
            continue
        lines.update(range(statement.lines[0].number, last.lines[-1].number + 1))
    return lines

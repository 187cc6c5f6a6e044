"""Sums up an lcov report on standard input, and writes what it missed to the file named.

A line or branch of a template, or of a kernel with several SIMD targets, counts once.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .scope import LIBRARY, refusing_lines

# What a scenario can run. The rest of the library is shown, and left out of the total.
AREAS = {
    "planning": ("plan/",),
    "kernels": ("kernels/",),
    "collision": ("collision/",),
    "embedding": ("embedding/", "embeddings."),
    "checkpoint": ("checkpoint/",),
    "pipelines": ("train/pipeline", "train/staged_pipeline"),
}
REST = "the rest of src/"


@dataclass
class Reached:
    lines: dict[int, bool] = field(default_factory=dict)
    branches: dict[tuple[int, int], bool] = field(default_factory=dict)  # By line and position.


def read_report(report: Iterable[str]) -> dict[Path, Reached]:
    files: dict[Path, Reached] = {}
    reached = Reached()
    for record in report:
        kind, _, rest = record.strip().partition(":")
        if kind == "SF":
            reached = files.setdefault(Path(rest), Reached())
        elif kind == "DA":
            line, count = rest.split(",")[:2]
            reached.lines[int(line)] = count != "0"
        elif kind == "BRDA":
            line, _, position, count = rest.split(",")
            place = int(line), int(position)
            reached.branches[place] = reached.branches.get(place, False) or count not in ("0", "-")
    return files


def area_of(path: Path) -> str:
    inside = path.as_posix().rpartition(f"{LIBRARY}/")[2]
    return next((area for area, starts in AREAS.items() if inside.startswith(starts)), REST)


def without_refusals(path: Path, reached: Reached) -> Reached:
    refusing = refusing_lines(path.stem, path.read_text())
    return Reached(
        {line: hit for line, hit in reached.lines.items() if line not in refusing},
        {place: hit for place, hit in reached.branches.items() if place[0] not in refusing},
    )


def tally(reached: Reached) -> Counter[str]:
    return Counter(
        lines=len(reached.lines),
        lines_hit=sum(reached.lines.values()),
        branches=len(reached.branches),
        branches_hit=sum(reached.branches.values()),
    )


def row(name: str, counts: Counter[str]) -> str:
    cells = [
        f"{counts[f'{kind}_hit'] / max(counts[kind], 1):7.1%} of {counts[kind]:6,}"
        for kind in ("lines", "branches")
    ]
    return f"{name:24}{cells[0]}  {cells[1]}"


def missed_in(path: Path, reached: Reached) -> Iterator[str]:
    text = path.read_text().split("\n")
    missed = {line: "branch" for (line, _), hit in reached.branches.items() if not hit}
    missed |= {line: "line" for line, hit in reached.lines.items() if not hit}
    for line, kind in sorted(missed.items()):
        yield f"{path}:{line}: {kind}: {text[line - 1].strip()}\n"


def summarise(files: dict[Path, Reached]) -> tuple[str, str]:
    """The table, and the list of what was missed."""
    counts: dict[str, Counter[str]] = {area: Counter() for area in (*AREAS, REST)}
    with_refusals: Counter[str] = Counter()
    missed: list[str] = []
    for path, whole in sorted(files.items()):
        area, reached = area_of(path), without_refusals(path, whole)
        counts[area] += tally(reached)
        if area != REST:
            with_refusals += tally(whole)
            missed += missed_in(path, reached)
    rows = [
        f"{'without refusals':24}{'lines':>17}  {'branches':>17}",
        *(row(area, counts[area]) for area in AREAS),
        row("all of these", sum((counts[area] for area in AREAS), Counter())),
        row("with their refusals", with_refusals),
        row(REST, counts[REST]),
    ]
    return "\n".join(rows), "".join(missed)


if __name__ == "__main__":
    table, missed_lines = summarise(read_report(sys.stdin))
    Path(sys.argv[1]).write_text(missed_lines)
    print(f"{table}\nWhat was missed is in {sys.argv[1]}")

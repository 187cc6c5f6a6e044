"""Checks the direction of includes, also of those made through other headers.

Usage: check_includes.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer of the library may include itself and those before it.
LAYERS = "core plan device tensor comm kernels modules sharded io data train".split()
# The oracle shares no arithmetic with the library, and nothing that judges knows the bug.
HIDDEN_FROM = {
    "oracle": {"plan", "kernels", "modules", "sharded", "bugs"},
    "checks": {"bugs"},
    "scenario": {"bugs"},
    "fuzz": {"bugs"},
}
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]')
SUFFIXES = {".h", ".cpp", ".cuh", ".cu", ".inc"}

Graph = dict[Path, list[tuple[int, Path]]]


def read_includes(root: Path) -> Graph:
    """Maps each source to the (line, file) of each of its includes that is the project's own."""
    bases = [root / "src", root / "sim"]
    sources = [p for base in bases for p in base.glob("shardsim/*/**/*") if p.suffix in SUFFIXES]
    graph: Graph = {source: [] for source in sorted(sources)}
    for source, includes in graph.items():
        for number, line in enumerate(source.read_text(errors="replace").splitlines(), 1):
            if match := INCLUDE.match(line):
                paths = [(base / match[1]).resolve() for base in [source.parent, *bases, root]]
                includes.extend((number, path) for path in paths if path in graph)
    return graph


def reachable(graph: Graph, start: Path) -> set[Path]:
    seen, pending = {start}, [start]
    while pending:
        fresh = {header for _, header in graph[pending.pop()]} - seen
        seen |= fresh
        pending.extend(fresh)
    return seen


def objection(source: Path, header: Path) -> str | None:
    """Why `source` may not include `header`, or None. Both are relative to the root."""
    tree, _, folder = source.parts[:3]
    header_tree, _, header_folder = header.parts[:3]
    if tree == "sim":
        if header_folder in HIDDEN_FROM.get(folder, ()):
            return f"{folder}/ must stay independent of {header_folder}/"
    elif header_tree == "sim":
        return "the library must not know the simulator"
    elif folder in LAYERS and header_folder not in LAYERS[: LAYERS.index(folder) + 1]:
        return f"{header_folder}/ is a later layer than {folder}/"
    return None


def problems(root: Path) -> Iterator[str]:
    for folder in sorted((root / "src/shardsim").glob("*")):
        if folder.is_dir() and folder.name not in LAYERS:
            yield f"{folder.relative_to(root)}: not one of the layers in ci/check_includes.py"
    graph = read_includes(root)
    if not graph:
        yield f"{root}: no sources found"
    for source, includes in graph.items():
        for line, included in includes:
            for header in [included, *sorted(reachable(graph, included))]:
                where, what = source.relative_to(root), header.relative_to(root)
                if reason := objection(where, what):
                    yield f"{where}:{line}: brings in {what}, but {reason}"
                    break


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]).resolve())) or 0)

"""Checks the direction of includes, also of those made through other headers.

Usage: check_includes.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer may include itself and those before it, and all of src/ comes before sim/. A public
# header, at the top of a tree, is in no layer: what it includes is held to its includer's rules.
LAYERS = {
    "src": "core plan device tensor comm kernels modules sharded io data train".split(),
    "sim": (
        "runtime readers scenario oracle checks bugs runner targets tuning fuzz report testing cli"
    ).split(
    ),
}
# So it is with these, which put values into text for any layer.
OPEN_HEADERS = {
    "sim/shardsim/report/json_values.h",
    "sim/shardsim/report/text.h",
    "sim/shardsim/report/remap_figures.h",
}
# The oracle shares no arithmetic with the library, so it sees only what says what to model.
SEEN_BY_ORACLE = (
    "sim/shardsim/oracle/",
    "src/shardsim/core/",
    "src/shardsim/io/file_system.h",
    "sim/shardsim/scenario/dealt_step.h",
)
# Nothing else, and so nothing that judges or that searches, knows which bug is injected.
KNOW_THE_BUGS = {"bugs", "runner", "cli"}

INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]')
SUFFIXES = {".h", ".hpp", ".cpp", ".cuh", ".cu", ".inc"}

Graph = dict[Path, list[tuple[int, Path]]]


def read_includes(root: Path) -> Graph:
    """Maps each source to the (line, file) of each of its includes that is the project's own."""
    bases = [root / tree for tree in LAYERS]
    sources = [p for base in bases for p in base.glob("shardsim/**/*") if p.suffix in SUFFIXES]
    graph: Graph = {}
    for source in sorted(sources):
        includes = graph[source.relative_to(root)] = []
        for number, line in enumerate(source.read_text(errors="replace").splitlines(), 1):
            if match := INCLUDE.match(line):
                paths = [(base / match[1]).resolve() for base in [source.parent, *bases, root]]
                includes.extend(
                    (number, path.relative_to(root))
                    for path in paths
                    if path.is_file() and path.is_relative_to(root)
                )
    return graph


def reachable(graph: Graph, start: Path) -> set[Path]:
    seen, pending = {start}, [start]
    while pending:
        fresh = {header for _, header in graph.get(pending.pop(), [])} - seen
        seen |= fresh
        pending.extend(fresh)
    return seen


def layer_of(path: Path) -> str | None:
    """None for a public header."""
    return path.parts[2] if len(path.parts) > 3 else None


def objection(source: Path, header: Path) -> str | None:
    """Why `source` may not include `header`, both of which are in the graph, or None."""
    tree, layer, header_layer = source.parts[0], layer_of(source), layer_of(header)
    if tree == "src" and header.parts[0] == "sim":
        return "the library must not know the simulator"
    if layer == "oracle" and not header.as_posix().startswith(SEEN_BY_ORACLE):
        return "the oracle must stay independent of it"
    if header_layer == "bugs" and layer not in KNOW_THE_BUGS:
        return "only the runner and the commands may know the bugs"
    layers = LAYERS[tree]
    is_open = header_layer is None or header.as_posix() in OPEN_HEADERS
    if is_open or header.parts[0] != tree or layer not in layers:
        return None
    if header_layer not in layers[: layers.index(layer) + 1]:
        return f"{header_layer}/ is a later layer than {layer}/"
    return None


def problems(root: Path) -> Iterator[str]:
    for tree, layers in LAYERS.items():
        for folder in sorted((root / tree / "shardsim").glob("*")):
            if folder.is_dir() and folder.name not in layers:
                yield f"{folder.relative_to(root)}: not one of the layers in ci/check_includes.py"
    graph = read_includes(root)
    if not graph:
        yield f"{root}: no sources found"
    for source, includes in graph.items():
        for line, included in includes:
            for header in [included, *sorted(reachable(graph, included))]:
                is_known = header in graph
                if (
                    reason := objection(source, header)
                    if is_known
                    else "that is outside src/shardsim and sim/shardsim"
                ):
                    yield f"{source}:{line}: brings in {header}, but {reason}"
                    break


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]).resolve())) or 0)

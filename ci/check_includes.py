"""Checks the direction of includes, also of those made through other headers.

Usage: check_includes.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer may include itself and those before it, also in the trees before its own. A public header,
# at the top of a tree, is in no layer: what it includes is held to its includer's rules.
LAYERS = {
    "src/shardsim": "core os plan device comm kernels collision embedding checkpoint data train",
    "sim/shardsim": (
        "runtime backend readers scenario oracle bugs checks verify fuzz report testing"
    ),
    "tools": "cli torchrec train analyze tune_zch reshard plan launch explain repro run fuzz "
    "program",
}
ORDER = [f"{tree}/{layer}/" for tree, layers in LAYERS.items() for layer in layers.split()]
# An oracle shares no arithmetic with the library, so it sees only what says what to model.
ORACLES = ("sim/shardsim/oracle/", "tools/analyze/analysis_model.")
SEEN_BY_ORACLES = (
    *ORACLES,
    "src/shardsim/core/",
    "src/shardsim/os/file_system.h",
    "sim/shardsim/scenario/batches/step_inputs.h",
)
# It does not see the library's own account of each sharding type and optimizer.
TRAITS = "src/shardsim/core/traits.h"
# Nothing else, and so nothing that judges or that searches, knows which bug is injected.
BUGS = ("sim/shardsim/bugs/", "tools/analyze/analysis_bugs.")
KNOW_THE_BUGS = (*BUGS, "sim/shardsim/verify/", "tools/analyze/analysis_run.", "tools/repro/")

INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]')
SUFFIXES = {".h", ".hpp", ".cpp", ".cuh", ".cu", ".inc"}

Graph = dict[Path, list[tuple[int, Path]]]


def read_includes(root: Path) -> Graph:
    """Maps each source to the (line, file) of each of its includes that is the project's own."""
    bases = [root / "src", root / "sim"]
    sources = [p for tree in LAYERS for p in (root / tree).glob("**/*") if p.suffix in SUFFIXES]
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


def layer_of(path: str) -> str | None:
    """None for a public header."""
    return next((layer for layer in ORDER if path.startswith(layer)), None)


def objection(source: str, header: str) -> str | None:
    """Why `source` may not include `header`, both of which are in the graph, or None."""
    if source.startswith("src/") and not header.startswith("src/"):
        return "the library must not know the simulator"
    if source.startswith("sim/") and header.startswith("tools/"):
        return "the simulator must not know the tools"
    if source.startswith(ORACLES) and (header == TRAITS or not header.startswith(SEEN_BY_ORACLES)):
        return "the oracle must stay independent of it"
    if header.startswith(BUGS) and (not source.startswith(KNOW_THE_BUGS) or "/targets/" in source):
        return "only the code that injects the bugs may know them"
    layer, header_layer = layer_of(source), layer_of(header)
    if layer and header_layer and ORDER.index(header_layer) > ORDER.index(layer):
        return f"{header_layer} is a later layer than {layer}"
    return None


def problems(root: Path) -> Iterator[str]:
    for tree in LAYERS:
        for folder in sorted((root / tree).glob("*")):
            if folder.is_dir() and f"{tree}/{folder.name}/" not in ORDER:
                yield f"{tree}/{folder.name}: not one of the layers in ci/check_includes.py"
    graph = read_includes(root)
    if not graph:
        yield f"{root}: no sources found"
    for source, includes in graph.items():
        for line, included in includes:
            for header in [included, *sorted(reachable(graph, included))]:
                is_known = header in graph
                if (
                    reason := objection(source.as_posix(), header.as_posix())
                    if is_known
                    else "that is outside src/, sim/ and tools/"
                ):
                    yield f"{source}:{line}: brings in {header}, but {reason}"
                    break


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]).resolve())) or 0)

"""Results as a table, or as JSON."""

import os
import platform
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from comparison.measure import Result


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def peer_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("fbgemm-gpu-cpu", "torch", "torchrec")}


def document(results: Sequence[Result]) -> dict[str, object]:
    return {
        "format": 1,
        "machine": machine(),
        "peers": peer_versions(),
        "results": [
            {
                "name": result.name,
                "peer": result.peer,
                "speedup": result.speedup,
                "spread": result.spread,
                "target": result.target,
                "met": result.met,
                "shapes": [
                    {
                        "name": shape.name,
                        "speedup": shape.speedup,
                        "seconds": statistics.median(shape.ours),
                        "peer_seconds": statistics.median(shape.peer),
                    }
                    for shape in result.shapes
                ],
            }
            for result in results
        ],
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def span(least: float, greatest: float) -> str:
    return f"{figure(least)}-{figure(greatest)}"


def table(results: Sequence[Result], with_shapes: bool) -> str:
    rows = [["name", "speedup", "over rounds", "over shapes", "target", "against"]]
    for result in results:
        speedups = [shape.speedup for shape in result.shapes]
        verdict = "met" if result.met else "MISSED"
        rows.append(
            [
                result.name,
                figure(result.speedup),
                span(*result.spread),
                f"{span(min(speedups), max(speedups))} ({len(speedups)})",
                "" if result.target is None else f"{figure(result.target)} {verdict}",
                result.peer,
            ]
        )
        for shape in result.shapes if with_shapes else []:
            ours, peer = (statistics.median(side) * 1e3 for side in (shape.ours, shape.peer))
            spread = span(min(shape.ratios), max(shape.ratios))
            times = f"{ours:.3f} ms against {peer:.3f}"
            rows.append([f"  {shape.name}", figure(shape.speedup), spread, "", "", times])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    peers = ", ".join(f"{name} {version}" for name, version in peer_versions().items())
    return "\n".join([f"{machine()}; {peers}", "", *lines])

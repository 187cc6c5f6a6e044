"""Runs clang-tidy on each translation unit of a build, but for those known to be clean.

A clean unit is remembered under a hash of the tool, its configuration, the compile command and
the contents of every file that the unit reads. The checkout's own path is left out of the hash,
so a fresh clone gains from an earlier one.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = "clang-tidy-22"
CONFIG = ROOT / ".clang-tidy"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardsim/clang-tidy"

Unit = dict[str, str]  # An entry of compile_commands.json.


def run(command: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def portable(text: str) -> str:
    return text.replace(str(ROOT), "")


@functools.cache
def hash_of_file(path: str) -> str:
    # A unity file names its sources by their whole paths.
    contents = portable(Path(path).read_text(errors="surrogateescape"))
    return hashlib.sha256(contents.encode(errors="surrogateescape")).hexdigest()


def without_shortcuts(unit: Unit) -> Unit:
    """Drops g++'s precompiled header, which hides missing includes, and keeps every SIMD target."""
    shortcuts = r" -Winvalid-pch -include \S+| -DHWY_DISABLED_TARGETS=\S+"
    return {**unit, "command": re.sub(shortcuts, "", unit["command"])}


def files_read_by(unit: Unit) -> list[str] | None:
    """The unit's source and headers, or None if it cannot even be preprocessed."""
    command = shlex.split(unit["command"])
    output = command.index("-o")
    listing = run(command[:output] + command[output + 2 :] + ["-M"], unit["directory"])
    if listing.returncode != 0:
        return None
    names = shlex.split(listing.stdout.replace("\\\n", " "))[1:]
    return [os.path.join(unit["directory"], name) for name in names]


def clean_marker(unit: Unit, version: str) -> Path | None:
    files = files_read_by(unit)
    if files is None:
        return None
    parts = [version, unit["command"]]
    parts += [f"{path} {hash_of_file(path)}" for path in [str(CONFIG), *files]]
    return CACHE / hashlib.sha256(portable("\n".join(parts)).encode()).hexdigest()


def check(build: str, version: str, unit: Unit) -> str:
    marker = clean_marker(unit, version)
    if marker and marker.exists():
        return "cached"
    result = run([TIDY, "--quiet", f"--config-file={CONFIG}", "-p", build, unit["file"]])
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
        return "failed"
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
        if marker:
            marker.touch()
    except OSError:
        pass  # Without a cache the next run is slower, and no less right.
    return "clean"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", help="a folder with compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", default="", help="just the units with this in their path")
    arguments = parser.parse_args()

    units = json.loads((Path(arguments.build) / "compile_commands.json").read_text())
    units = [
        without_shortcuts(unit)
        for unit in units
        if not unit["file"].endswith((".cu", "cmake_pch.hxx.cxx"))
        and arguments.only in unit["file"]
    ]
    database = Path(arguments.build) / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(units))
    version = run([TIDY, "--version"]).stdout.strip().splitlines()[0]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(pool.map(functools.partial(check, str(database), version), units))
    counts = (f"{outcomes.count(outcome)} {outcome}" for outcome in ("clean", "cached", "failed"))
    print(f"clang-tidy: {len(units)} units: {', '.join(counts)}")
    return 1 if "failed" in outcomes or not units else 0


if __name__ == "__main__":
    sys.exit(main())

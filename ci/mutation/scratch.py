"""A copy of the checkout that is built once, and can then be changed cheaply."""

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .mutants import Mutant
from .process import CannotRunError, output_of, run

_TARGET = "shardsim_program"
_COPIED = "CMakeLists.txt CMakePresets.json pyproject.toml cmake src sim tools fixtures".split()
_COMPILE_SECONDS = 600
_HEADERS_PARSED_ONCE = (
    "algorithm array cmath deque functional map memory numeric optional set span stdexcept string "
    "unordered_map utility variant vector fmt/core.h"
).split()


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._build = root / "build/release"
        self.program = self._build / "bin/shardsim"
        self._compile_commands: dict[Path, list[str]] = {}
        self._objects: dict[Path, str] = {}
        self._link_command: list[str] = []

    def build(self) -> None:
        """As a release, much of which ccache has, with an object for each file to mutate."""
        if not self._build.exists():
            options = ["-DSHARDSIM_BUILD_TESTS=OFF", "-DSHARDSIM_CUDA=OFF"]
            options.append("-DSHARDSIM_SPLIT_GROUPS=storage;compute;emulated")
            output_of(["cmake", "--preset", "release", *options], self.root)
        output_of(["cmake", "--build", self._build, "--target", _TARGET], self.root)

    def prepare_for_mutants(self) -> None:
        """A mutated file is not optimised, and its standard headers are precompiled."""
        for unit in json.loads((self._build / "compile_commands.json").read_text()):
            words = shlex.split(unit["command"])
            flags = [*words[: words.index("-o")], "-O0", "-w"]
            self._compile_commands[Path(unit["file"])] = flags
            self._objects[Path(unit["file"])] = words[words.index("-o") + 1]
        last = output_of(["ninja", "-t", "commands", _TARGET], self._build).splitlines()[-1]
        # A shell would take the backslash off the run path's $ORIGIN.
        words = shlex.split(last.replace("\\$", "$"))
        self._link_command = [word for word in words if word not in (":", "&&")]
        self._link_command[self._link_command.index("-o") + 1] = "bin/mutant"

        headers = self._build / "common.h"
        headers.write_text("".join(f"#include <{name}>\n" for name in _HEADERS_PARSED_ONCE))
        library = self.root / "src/shardsim/plan"
        flags = next(f for path, f in self._compile_commands.items() if path.parent == library)
        output_of([*flags, "-x", "c++-header", headers, "-o", "common.h.gch"], self._build)

    def build_mutant(self, mutant: Mutant) -> Path | None:
        """The mutated program, or None if the mutant does not compile."""
        path = self.root / mutant.file
        original = path.read_text()
        units = self._units_of(path)
        objects = [f"mutant{number}.o" for number in range(len(units))]
        try:
            path.write_text(mutant.applied_to(original))
            if not all(map(self._compiles, units, objects)):
                return None
        finally:
            path.write_text(original)
        # They come last of the objects, so that their unoptimised templates serve no other file,
        # and before the archives, whose own copies are then not used.
        replaced = {self._objects[unit] for unit in units}
        words = [word for word in self._link_command if word not in replaced]
        end = words.index("-o")
        output_of([*words[:end], *objects, *words[end:]], self._build)
        return self._build / "bin/mutant"

    def _compiles(self, unit: Path, output: str) -> bool:
        compiler = [*self._compile_commands[unit], "-c", str(unit), "-o", output]
        # After a precompiled header, GCC 12 cannot compile prefetches without optimising.
        if not unit.stem.endswith("_simd"):
            compiler += ["-include", "common.h"]
        return run(compiler, self._build, _COMPILE_SECONDS).status == 0

    def _units_of(self, path: Path) -> list[Path]:
        if path in self._compile_commands:
            return [path]
        if path.suffix == ".cu":
            return [self._build / f"sim/emulated/{path.relative_to(self.root / 'src')}.cpp"]
        if units := includers_of(path):
            return units
        raise CannotRunError(f"no source file compiles {path.relative_to(self.root)}")


def includers_of(header: Path) -> list[Path]:
    """Each runs its own part of the header, so all must get the mutation."""
    units = sorted(header.parent.glob("*.cpp"))
    return [unit for unit in units if f'/{header.name}"' in unit.read_text()]


@contextlib.contextmanager
def scratch_copy(checkout: Path) -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="shardsim-mutate-") as folder:
        root = Path(folder).resolve()
        # Git must not take a repository above the copy for the copy's own.
        os.environ["GIT_CEILING_DIRECTORIES"] = str(root.parent)
        for name in _COPIED:
            if (checkout / name).is_dir():
                shutil.copytree(checkout / name, root / name)
            else:
                shutil.copy(checkout / name, root / name)
        yield Scratch(root)

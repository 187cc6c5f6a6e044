"""Imports once, before the ranks are forked, the installed packages that the script imports."""

import ast
import contextlib
import importlib
import importlib.machinery
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardsim.torch import frames

_RANK_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)")
# These read a rank's variables only to decide who logs.
_HARMLESS_READERS = re.compile(r"/(torch|torchmetrics|torchrec|fbgemm_gpu)/")
# After such a statement, an import may find other settings or other files.
_CHANGES_IMPORTS = re.compile(r"\benviron\[[^\]]*\] =|environ\.(setdefault|update)|sys\.path\b")
# Optimizers and wrappers import torch._dynamo when first used, which takes each rank seconds.
_NEEDS_DYNAMO = re.compile(
    r"optim|parallel|fsdp|checkpoint|compile|distributed\.\w*tensor|_functional"
)
_READS_A_CLOCK = re.compile(
    r"\b(time|now|today|ctime|strftime|monotonic|perf_counter|elapsed_time)(_ns)?\(|tqdm|timeit"
)


def file_of_module(name: str) -> str | None:
    """Found without importing anything. A namespace package gives its folder."""
    spec, path = None, None
    for count in range(1, name.count(".") + 2):
        prefix = ".".join(name.split(".")[:count])
        found = (finder.find_spec(prefix, path) for finder in sys.meta_path)
        try:
            spec = next(filter(None, found), None) if count == 1 or path else None
        except (ImportError, KeyError):  # A namespace package's finder wants its parent imported.
            return None
        if spec is None:
            return None
        path = list(spec.submodule_search_locations or ())
    return spec.origin if spec and spec.has_location else (path or ["<built in>"])[0]


class Imports:
    """What a script and the user's modules that it imports ask for."""

    def __init__(self) -> None:
        self.installed: list[str] = []
        self.reads_a_clock = False
        self._seen: set[str] = set()
        self._is_safe = True

    def scan(self, file: str, package: str = "") -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        try:
            tree = ast.parse(Path(file).read_bytes())
        except (OSError, SyntaxError, ValueError):
            return  # The ranks will meet it too, and report it.
        for statement in tree.body:
            is_deferred = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if not is_deferred and _CHANGES_IMPORTS.search(ast.unparse(statement)):
                self._is_safe = False
            is_import = isinstance(statement, ast.Import | ast.ImportFrom | ast.Try)
            for name in _names_in(statement, package):
                self.add(name, is_import)
        source = ast.unparse(tree)
        self.reads_a_clock |= bool(_READS_A_CLOCK.search(source))
        if _NEEDS_DYNAMO.search(source):
            self.installed.append("torch._dynamo")

    def add(self, name: str, is_sure: bool) -> None:
        top = name.partition(".")[0]
        home = file_of_module(top)
        if home and not frames.is_users(home):
            if (is_sure and self._is_safe) or top in ("torch", "torchrec"):
                self.installed.append(name)
        elif home and (file := file_of_module(name)):
            self.scan(file, name if file.endswith("__init__.py") else name.rpartition(".")[0])


def _names_in(statement: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(statement):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] * (node.level > 0)
            module = ".".join(filter(None, [*parents, node.module]))
            names = [f"{module}.{alias.name}" for alias in node.names if module]
        for name in names:
            parts = name.split(".")
            yield from (".".join(parts[: count + 1]) for count in range(len(parts)))


def import_installed(names: list[str], left_out: list[str]) -> str | None:
    """Stops at a package that reads its rank as it is imported, and returns its name.

    Every fork would take itself for rank 0, so the interpreter must start again without it.
    """
    has_read_rank = False

    class Watched(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, key: str) -> Any:
            nonlocal has_read_rank
            if _RANK_VARIABLES.fullmatch(key):
                files = (file for file, _, _ in frames.stack_of(sys._getframe(1)))
                reader = next(file for file in files if not frames.is_standard(file))
                has_read_rank |= not _HARMLESS_READERS.search(reader)
            return super().__getitem__(key)

    plain, os.environ.__class__ = type(os.environ), Watched
    try:
        for name in dict.fromkeys(names):
            if (top := name.partition(".")[0]) in left_out:
                continue
            # Many of the names are functions and classes. A real failure comes again in the ranks.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
            if has_read_rank:
                return top
    finally:
        os.environ.__class__ = plain
    return None

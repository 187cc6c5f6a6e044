"""`run` and `fuzz`: each keyword is the flag of that name."""

import glob
import json
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from shardsim.bridge.model_import import ImportedScenario
from shardsim.errors import InputError
from shardsim.program import call
from shardsim.protocol import Json
from shardsim.results import FuzzResult, RunResult, read_fuzz_result, read_run_result

FilePath: TypeAlias = str | os.PathLike[str]
Scenario: TypeAlias = FilePath | Mapping[str, Any] | ImportedScenario
WorldSizes: TypeAlias = int | str | Iterable[int]


def run(
    scenario: Scenario,
    *,
    world: WorldSizes | None = None,
    seed: int | None = None,
    steps: int | None = None,
    data: FilePath | Iterable[FilePath] | None = None,
    overrides: Mapping[str, Any] | None = None,
    schedules: int | None = None,
    backend: str | None = None,
    device: str | None = None,
    inject: str | None = None,
    target: str | None = None,
    require: str | Iterable[str] | None = None,
    warnings_as_errors: bool = False,
    junit: FilePath | None = None,
    flags: Iterable[FilePath] = (),
) -> RunResult:
    """Runs a scenario on each world size, and verifies it. A failed check does not raise.

    `overrides` is `--set`, and `flags` are any other words of the command line. A scenario given as
    a dict is written to a temporary file, which stays for the replay command if the run fails.
    """
    words = options(
        world=listed(world),
        seed=seed,
        steps=steps,
        schedules=schedules,
        backend=backend,
        device=device,
        inject=inject,
        target=target,
        require=listed(require) if require else None,
        warnings_as_errors=warnings_as_errors,
        junit=junit,
    )
    if data is not None:
        paths = [data] if isinstance(data, str | os.PathLike) else list(data)
        if not paths:
            raise InputError("`data` is an empty list", "Name a data file.")
        words += [word for path in paths for word in options(data=path)]
    if not isinstance(overrides, Mapping | None):
        raise InputError(
            f"`overrides` is a {type(overrides).__name__}", 'Give a dict, such as {"steps": 3}.'
        )
    for key, value in (overrides or {}).items():
        words += options(set=f"{key}={_override_value(value)}")
    with _ScenarioFile(scenario) as file:
        result = read_run_result(call("run", [file.path, *words, *words_of(flags)]))
        file.is_kept = not result.ok
    return result


def fuzz(
    around: Scenario | None = None,
    *,
    cases: int | None = None,
    seconds: int | None = None,
    seed: int | None = None,
    world: WorldSizes | None = None,
    device: str | None = None,
    inject: str | None = None,
    target: str | None = None,
    out: FilePath | None = None,
    jobs: int | None = None,
    fail_fast: bool = False,
    junit: FilePath | None = None,
    flags: Iterable[FilePath] = (),
) -> FuzzResult:
    """Runs generated scenarios, or variations of one, and shrinks failures to files in `out`."""
    words = options(
        cases=cases,
        seconds=seconds,
        seed=seed,
        world=listed(world),
        device=device,
        inject=inject,
        target=target,
        out=out,
        jobs=jobs,
        fail_fast=fail_fast,
        junit=junit,
    ) + words_of(flags)
    if around is None:
        return read_fuzz_result(call("fuzz", words))
    with _ScenarioFile(around) as file:
        return read_fuzz_result(call("fuzz", ["--around", file.path, *words]))


def listed(items: object) -> str | None:
    if items is None or isinstance(items, str):
        return items
    if isinstance(items, range) and items.step == 1 and items:
        return f"{items[0]}..{items[-1]}"
    return ",".join(map(str, items)) if isinstance(items, Iterable) else str(items)


def words_of(flags: Iterable[FilePath]) -> list[str]:
    if isinstance(flags, str):
        raise InputError("`flags` is one string", 'Give a list, such as ["--as", "torchrec"].')
    return [os.fspath(word) for word in flags]


def options(**given: object) -> list[str]:
    words = []
    for name, value in given.items():
        flag = "--" + name.replace("_", "-")
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            # Joined, a value is never taken for a flag. An empty one would take the next word.
            words += [f"{flag}={text}"] if text else [flag, text]
    return words


def _plain(value: object) -> Any:
    """A copy made of JSON's types alone."""

    def convert(other: Any) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, range):
            return list(other)
        # Arrays, tensors and their scalars.
        if hasattr(other, "tolist"):
            return other.tolist()
        raise TypeError(f"it cannot hold a {type(other).__name__}")

    try:
        return json.loads(json.dumps(value, default=convert, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the scenario cannot be written: {error}",
            "Use dicts, lists, strings, booleans and finite numbers.",
        ) from None


def _override_value(value: object) -> str:
    """JSON with `=` for `:` is an inline TOML value, but for its null and an unescaped DEL."""
    text = json.dumps(_plain(value), ensure_ascii=False, separators=(", ", " = "))
    text = text.replace("\x7f", "\\u007f")
    try:
        tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError:
        # The program would take a bare null for a string.
        raise TypeError(f"a scenario cannot hold {value!r}") from None
    return text


def _from_working_directory(path: object) -> object:
    """A data path in full. The directory's own name must not be taken for a glob."""
    if not isinstance(path, str) or path in {"", "-"}:
        return path
    folder = Path.cwd()
    return str(folder / path if os.path.exists(path) else Path(glob.escape(str(folder)), path))


class _ScenarioFile:
    """A scenario's own file, or a temporary one."""

    def __init__(self, scenario: Scenario) -> None:
        self.is_kept = False
        self._folder: str | None = None
        if isinstance(scenario, str | os.PathLike):
            path = os.fspath(scenario)
            self.path = f"./{path}" if path.startswith("-") else path
            return
        if not isinstance(scenario, Mapping | ImportedScenario):
            raise InputError(
                f"the scenario is a {type(scenario).__name__}",
                'Give a path, or a dict such as {"tables": [...]}.',
            )
        document: Json = _plain(
            scenario.scenario if isinstance(scenario, ImportedScenario) else scenario
        )
        # The program would look for the data beside the temporary file.
        match document:
            case {"data": {"path": list(paths)}}:
                document["data"]["path"] = [_from_working_directory(path) for path in paths]
            case {"data": {"path": path}}:
                document["data"]["path"] = _from_working_directory(path)
        self._folder = tempfile.mkdtemp(prefix="shardsim-")
        self.path = os.path.join(self._folder, "scenario.json")
        Path(self.path).write_text(json.dumps(document, indent=1) + "\n")

    def __enter__(self) -> "_ScenarioFile":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._folder is None or self.is_kept:
            return
        shutil.rmtree(self._folder)
        if isinstance(error, InputError) and error.file == self.path:
            error.file = error.line = None

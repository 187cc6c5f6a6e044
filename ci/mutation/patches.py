"""Proves the bug fixtures whose fault is a patch to the library."""

import json
import tomllib
from pathlib import Path

from .campaign import MEMORY_BYTES
from .process import CannotRunError, Ending, output_of, run
from .scratch import Scratch

_RUN_SECONDS = 120


def patch_fixtures(root: Path) -> list[Path]:
    return sorted(patch.parent for patch in root.glob("fixtures/bugs/*/fault.patch"))


def objection_to(ending: Ending, check: str, words: list[str]) -> str | None:
    """Why a patched run is not the one that its fixture describes."""
    if ending.status != 1:
        how = "hung" if ending.status is None else f"ended with status {ending.status}"
        return f"the patched run {how}, and gave no finding"
    findings = [found for one in json.loads(ending.output)["runs"] for found in one["findings"]]
    if any(f["check"] == check and all(w in f["message"] for w in words) for f in findings):
        return None
    found = "".join(f"\n    {finding['check']}: {finding['message']}" for finding in findings)
    return f"no finding of {check} says {words}. There were:{found}"


def try_patch(scratch: Scratch, fixture: Path) -> str | None:
    """What is wrong with the fixture, or None if it is clean without its patch and caught with."""
    command: list[str | Path] = [scratch.program, "run", fixture / "scenario.toml", "--json"]
    expected = tomllib.loads((fixture / "bug.toml").read_text())["finding"]
    scratch.build()
    if run(command, scratch.root, _RUN_SECONDS, MEMORY_BYTES).status != 0:
        return "the scenario fails without the patch"
    applied = run(["git", "apply", fixture / "fault.patch"], scratch.root)
    if applied.status != 0:
        return f"the patch does not apply:\n{applied.errors.rstrip()}"
    try:
        scratch.build()
        ending = run(command, scratch.root, _RUN_SECONDS, MEMORY_BYTES)
    except CannotRunError as error:
        return f"the patched library does not build: {error}"
    finally:
        output_of(["git", "apply", "--reverse", fixture / "fault.patch"], scratch.root)
    return objection_to(ending, expected["check"], expected["words"])

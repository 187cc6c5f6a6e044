"""Builds each mutant, fuzzes it, and counts what became of them."""

import json
import time
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .mutants import Mutant
from .process import CannotRunError, Ending, run
from .scratch import Scratch

KILLED, SURVIVED, EQUIVALENT, NOT_COMPILED = "killed", "survived", "equivalent", "did not compile"
EQUIVALENTS_FILE = Path(__file__).with_name("equivalent.toml")
MEMORY_BYTES = 4 << 30

Equivalents = dict[tuple[str, str, str, str], str]


@dataclass(frozen=True)
class Result:
    mutant: Mutant
    outcome: str
    detail: str = ""  # What killed it, or why it is equivalent.
    case: int | None = None  # The number of the case that killed it.

    def __str__(self) -> str:
        detail = self.detail if self.case is None else f"{self.detail}, case {self.case}"
        return describe(self.mutant, self.outcome + (f" ({detail})" if detail else ""))

    def as_json(self) -> dict[str, object]:
        mutant = self.mutant
        return {
            "id": mutant.id,
            "file": mutant.file,
            "line": mutant.line,
            "function": mutant.function,
            "kind": mutant.kind,
            "before": mutant.before.strip(),
            "after": mutant.after.strip(),
            "outcome": self.outcome,
            "detail": self.detail,
            "case": self.case,
        }


def describe(mutant: Mutant, remark: str) -> str:
    return (
        f"{mutant.id} {mutant.file}:{mutant.line}: {remark}\n"
        f"    - {mutant.before.strip()}\n    + {mutant.after.strip()}"
    )


def equivalence_key(mutant: Mutant) -> tuple[str, str, str, str]:
    return mutant.file, mutant.function, mutant.before.strip(), mutant.after.strip()


def read_equivalents(path: Path = EQUIVALENTS_FILE) -> Equivalents:
    try:
        entries = tomllib.loads(path.read_text()).get("mutant", [])
        return {(e["file"], e["function"], e["before"], e["after"]): e["reason"] for e in entries}
    except tomllib.TOMLDecodeError as error:
        raise CannotRunError(f"{path}: {error}") from error
    except KeyError as error:
        raise CannotRunError(f"{path}: an entry lacks {error}") from error


def stale_equivalents(mutants: list[Mutant]) -> list[str]:
    known = {equivalence_key(mutant) for mutant in mutants}
    return [f"{key[0]}: {key[2]}" for key in read_equivalents() if key not in known]


def judge(mutant: Mutant, ending: Ending, equivalents: Equivalents) -> Result:
    if ending.status == 0:
        reason = equivalents.get(equivalence_key(mutant))
        return Result(mutant, EQUIVALENT, reason) if reason else Result(mutant, SURVIVED)
    if ending.status is None:
        return Result(mutant, KILLED, "hang")
    if ending.status < 0:
        return Result(mutant, KILLED, "crash")
    # The original passed within the same limits, so it is the mutant that asks for too much.
    if ending.status == 3:
        return Result(mutant, KILLED, "resources")
    if ending.status != 1:
        raise CannotRunError(f"the fuzzer could not judge {mutant.id}:\n{ending.errors}")
    document = json.loads(ending.output)
    # The generator plans its cases, so the library may fail before any case runs.
    if "error" in document:
        return Result(mutant, KILLED, "error")
    failure = document["failures"][0]
    return Result(mutant, KILLED, failure["check"], failure["case"])


class Campaign:
    def __init__(self, scratch: Scratch, seed: int, case_count: int) -> None:
        self._scratch = scratch
        self._equivalents = read_equivalents()
        self._fuzz_arguments = [
            *("fuzz", "--seed", str(seed), "--cases", str(case_count), "--jobs", "1"),
            *("--fail-fast", "--no-shrink", "--json"),
        ]
        self._seconds: float | None = None

    def prove_original_passes(self, sample: Mutant) -> None:
        """Built the way that mutants are, so that a kill can be nothing but the edit's doing."""
        self._scratch.prepare_for_mutants()
        program = self._scratch.build_mutant(sample.undone())
        if program is None:
            raise CannotRunError(f"{sample.file} does not compile as mutants are compiled")
        start = time.monotonic()
        ending = self._fuzz(program)
        if ending.status != 0:
            command = " ".join(["shardsim", *self._fuzz_arguments[:5]])
            raise CannotRunError(
                f"`{command}` fails without any mutation. Fix that first.\n"
                f"{ending.output[-2000:]}{ending.errors}"
            )
        # The fuzzer ends a case that hangs. This is for when the fuzzer itself does.
        self._seconds = 60 + 30 * (time.monotonic() - start)

    def try_mutant(self, mutant: Mutant) -> Result:
        program = self._scratch.build_mutant(mutant)
        if program is None:
            return Result(mutant, NOT_COMPILED)
        return judge(mutant, self._fuzz(program), self._equivalents)

    def _fuzz(self, program: Path) -> Ending:
        command = [str(program), *self._fuzz_arguments]
        return run(command, self._scratch.root, self._seconds, MEMORY_BYTES)


def count_outcomes(results: list[Result]) -> dict[str, int]:
    counts = Counter(result.outcome for result in results)
    return {outcome: counts[outcome] for outcome in (KILLED, SURVIVED, EQUIVALENT, NOT_COMPILED)}


def summarise(results: list[Result]) -> str:
    counts = count_outcomes(results)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if judged := counts[KILLED] + counts[SURVIVED]:
        summary += f"\nkilled {counts[KILLED]} of {judged}: {counts[KILLED] / judged:.1%}"
    if survivors := [result.mutant.id for result in results if result.outcome == SURVIVED]:
        summary += f"\nto try the survivors again, add: --only {','.join(survivors)}"
    return summary

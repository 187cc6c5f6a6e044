"""The program's JSON results as typed values, and the assertion that prints them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from shardsim.protocol import Json

Verdict: TypeAlias = Literal["pass", "fail", "unchecked"]
_OUTCOMES = {"pass": "all held", "fail": "failed", "unchecked": "UNCHECKED"}


@dataclass(frozen=True)
class Finding:
    check: str
    message: str
    step: int | None
    ranks: tuple[int, ...]
    table: str | None
    feature: str | None
    replay: str
    where: tuple[Json, ...] = ()
    """Under `launch`, the `rank`, `file`, `line` and `function` of each rank involved."""


@dataclass(frozen=True)
class Check:
    status: Literal["pass", "fail", "skipped"]
    compared: int
    reason: str | None
    """Why it was skipped."""


@dataclass(frozen=True)
class WorldResult:
    """The run on one world size."""

    world_size: int
    ok: bool
    digest: str
    checks: dict[str, Check]
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    unmet: tuple[str, ...]
    """Reasons to fail that are no check's finding, such as `require`."""
    skipped: str | None
    """Why a target did not run it."""
    replay: str
    verdict: Verdict
    unchecked: tuple[str, ...]
    """What was asked for and never happened, or cannot be answered."""
    output: str = ""
    """Under `launch`, rank 0's standard output."""
    verified: tuple[str, ...] = ()
    """Under `launch`, each sharded module with what was compared of it."""
    values: tuple[object, ...] = ()
    """What a launched function returned, by rank, if the run passed."""


@dataclass(frozen=True)
class RunResult:
    """True if all held. As text, it is the verdict with each finding and its replay command."""

    ok: bool
    runs: tuple[WorldResult, ...]
    json: Json = field(repr=False)
    verdict: Verdict
    not_covered: tuple[str, ...]
    """What the verdict leaves open."""

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for run in self.runs for finding in run.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        failed = [run for run in self.runs if not run.ok]
        sizes = ", ".join(str(run.world_size) for run in self.runs if run.verdict == self.verdict)
        lines = [f"shardsim: {_OUTCOMES[self.verdict]} on world sizes {sizes}"]
        # A sweep repeats itself, so each check and table is shown for its first failing world.
        shown: set[object] = set()
        for run in failed:
            reasons: dict[object, str] = {text: text for text in run.unmet + run.unchecked}
            for finding in run.findings:
                key = (finding.check, finding.table)
                reasons.setdefault(key, f"{finding.check}: {finding.message}")
            if new := [text for key, text in reasons.items() if key not in shown]:
                lines += ["", f"world size {run.world_size}", *(f"  {text}" for text in new)]
                lines.append(f"  replay: {run.replay}")
            shown.update(reasons)
        return "\n".join(lines)


@dataclass(frozen=True)
class FuzzFailure:
    check: str
    message: str
    scenario: Path
    """The shrunk file."""
    replay: str


@dataclass(frozen=True)
class FuzzResult:
    """True if no case failed. As text, it is the verdict with each failure and its replay."""

    ok: bool
    seed: int
    cases: int
    seconds: float
    interrupted: bool
    failures: tuple[FuzzFailure, ...]
    json: Json = field(repr=False)
    verdict: Verdict
    unchecked: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "interrupted" if self.interrupted else _OUTCOMES[self.verdict]
        lines = [f"shardsim: {verdict} in {self.cases} cases of seed {self.seed}"]
        lines += [f"  {reason}" for reason in self.unchecked]
        for failure in self.failures:
            lines += ["", f"  {failure.check}: {failure.message}", f"  replay: {failure.replay}"]
        return "\n".join(lines)


def assert_ok(result: RunResult | FuzzResult) -> None:
    """Raises AssertionError, with the findings or what went unchecked, unless all held."""
    __tracebackhide__ = True  # Has pytest point at the caller.
    if not result.ok:
        raise AssertionError(str(result))


def _finding(item: Json) -> Finding:
    return Finding(
        check=item["check"],
        message=item["message"],
        step=item["step"],
        ranks=tuple(item["ranks"]),
        table=item["table"],
        feature=item["feature"],
        replay=item["replay"],
        where=tuple(item.get("where", ())),
    )


def _messages(notes: list[Json]) -> tuple[str, ...]:
    return tuple(note["message"] for note in notes)


def _world_result(run: Json) -> WorldResult:
    return WorldResult(
        world_size=run["world_size"],
        ok=run["ok"],
        digest=run["digest"],
        checks={
            check["name"]: Check(check["status"], check["compared"], check.get("reason"))
            for check in run["checks"]
        },
        findings=tuple(map(_finding, run["findings"])),
        warnings=_messages(run["warnings"]),
        unmet=tuple(run["unmet"]),
        skipped=run["skipped"],
        replay=run["replay"],
        verdict=run["verdict"],
        unchecked=_messages(run["unchecked"]),
        output=run.get("output", ""),
        verified=tuple(run.get("verified", ())),
    )


def read_run_result(document: Json) -> RunResult:
    return RunResult(
        ok=document["ok"],
        runs=tuple(map(_world_result, document["runs"])),
        json=document,
        verdict=document["verdict"],
        not_covered=tuple(document["not_covered"]),
    )


def read_fuzz_result(document: Json) -> FuzzResult:
    return FuzzResult(
        ok=document["ok"],
        seed=document["seed"],
        cases=document["cases"],
        seconds=document["seconds"],
        interrupted=document["interrupted"],
        failures=tuple(
            FuzzFailure(item["check"], item["message"], Path(item["scenario"]), item["replay"])
            for item in document["failures"]
        ),
        json=document,
        verdict=document["verdict"],
        unchecked=_messages(document["unchecked"]),
    )

"""Interleaved timing, and the ratios that come of it."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Options:
    programs: Path  # The folder of the workers.
    data: Path  # The folder of real samples, which may be absent.
    quick: bool


class DisagreementError(Exception):
    """Two contenders gave different results, so their times mean nothing."""


@dataclass(frozen=True)
class Shape:
    """The seconds that each side took in each round of one shape."""

    name: str
    ours: Sequence[float]
    peer: Sequence[float]

    @property
    def ratios(self) -> list[float]:
        return [peer / ours for ours, peer in zip(self.ours, self.peer, strict=True)]

    @property
    def speedup(self) -> float:
        return statistics.median(self.ratios)


@dataclass(frozen=True)
class Result:
    name: str
    peer: str
    shapes: Sequence[Shape] = field(repr=False)
    target: float | None = None  # The least speedup; a cost of at most 1.15 is 1 / 1.15.
    least_per_shape: float | None = None

    @property
    def speedup(self) -> float:
        return statistics.geometric_mean(shape.speedup for shape in self.shapes)

    @property
    def spread(self) -> tuple[float, float]:
        """The least and the greatest geometric mean of a single round."""
        rounds = zip(*(shape.ratios for shape in self.shapes), strict=False)
        means = [statistics.geometric_mean(ratios) for ratios in rounds]
        return min(means), max(means)

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        worst = min(shape.speedup for shape in self.shapes)
        return self.speedup >= self.target and worst >= (self.least_per_shape or 0)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def wait_until_idle() -> None:
    """OpenMP's threads spin after their work, and would take a core from the next contender."""
    nap = 0.001
    for _ in range(500):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 4:
            return


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Each contender returns the seconds that it took. Each round starts with the next one."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(rounds):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            wait_until_idle()
            seconds[name].append(contenders[name]())
    return seconds


class Worker:
    """A program that answers each line of JSON with one, as bench/workers/requests.h does."""

    def __init__(self, *command: str | Path, env: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    def ask(self, **request: object) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self._process.args!r} ended with status {self._process.wait()}")
        reply: dict[str, Any] = json.loads(line)
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.communicate(timeout=30)
        except (subprocess.TimeoutExpired, BrokenPipeError):
            self._process.terminate()
            self._process.wait()

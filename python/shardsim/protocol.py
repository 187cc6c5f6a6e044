"""A target's side of the target protocol: one line of JSON in, one line out."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

VERSION = 1


class Declined(Exception):
    """Ends a request with `answer` instead of the usual one."""

    def __init__(self, answer: Json) -> None:
        super().__init__(answer)
        self.answer = answer


def unavailable(reason: str) -> Declined:
    return Declined({"type": "unavailable", "reason": reason})


def unsupported(reason: str) -> Declined:
    return Declined({"type": "unsupported", "reason": reason})


def error(message: str, kind: str, ranks: list[int] | None = None) -> Declined:
    return Declined({"type": "error", "message": message, "kind": kind, "ranks": ranks})


def serve(answer: Callable[[Json], Json]) -> None:
    """Answers requests until standard input ends."""
    # Libraries print, from C++ too, and none of that may mix with the answers.
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as answers:
        os.dup2(2, 1)
        for line in sys.stdin.buffer:
            try:
                result = answer(json.loads(line))
            except Declined as declined:
                result = declined.answer
            print(json.dumps(result, separators=(",", ":")), file=answers, flush=True)

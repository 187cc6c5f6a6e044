"""Applies one-line mutations to a copy of the library, and sees which the fuzzer notices.

Exit status: 0 every mutant was killed or is known to be equivalent (or every patch was caught),
1 otherwise, 2 bad arguments, 3 nothing could be measured, 130 interrupted.
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from .campaign import (
    SURVIVED,
    Campaign,
    Result,
    count_outcomes,
    describe,
    stale_equivalents,
    summarise,
)
from .mutants import Mutant, all_mutants, draw
from .patches import patch_fixtures, try_patch
from .process import CannotRunError
from .scratch import scratch_copy

CHECKOUT = Path(__file__).resolve().parents[2]


class UsageError(Exception):
    pass


def positive(text: str) -> int:
    if not 0 < int(text) < 10**12:
        raise ValueError(text)
    return int(text)


def report_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ci/mutate", description=__doc__)
    add = parser.add_argument
    add("--seed", type=positive, default=1, metavar="N", help="of mutants and cases (default 1)")
    add("--cases", type=positive, default=1000, metavar="N", help="for each mutant (default 1000)")
    add("--json", type=report_file, metavar="FILE", help="also write the results here")
    add("--list", action="store_true", help="show what would be tried, and build nothing")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--count", type=positive, default=140, metavar="N", help="mutants to draw (default 140)")
    add("--only", metavar="ID,...", help="these mutants instead of a draw")
    add("--patches", action="store_true", help="prove each fixtures/bugs/*/fault.patch instead")
    return parser.parse_args()


def write_json(path: Path | None, members: dict[str, object]) -> None:
    if path is not None:
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(json.dumps({"format": 1, **members}, indent=1) + "\n")
        partial.replace(path)


def choose_mutants(root: Path, arguments: argparse.Namespace) -> list[Mutant]:
    mutants = all_mutants(root)
    for line in stale_equivalents(mutants):
        print(f"equivalent.toml lists a line that is gone: {line}", file=sys.stderr)
    if arguments.only is None:
        return draw(mutants, arguments.seed, arguments.count)
    by_id = {mutant.id: mutant for mutant in mutants}
    wanted = dict.fromkeys(arguments.only.split(","))
    if unknown := [name for name in wanted if name not in by_id]:
        raise UsageError(f"no mutant has the id {unknown[0]!r}. An id changes with its line.")
    return [by_id[name] for name in wanted]


def run_mutants(arguments: argparse.Namespace) -> bool:
    results: list[Result] = []
    with scratch_copy(CHECKOUT) as scratch:
        mutants = choose_mutants(scratch.root, arguments)
        if arguments.list:
            print("\n".join(describe(mutant, mutant.kind) for mutant in mutants))
            return True
        campaign = Campaign(scratch, arguments.seed, arguments.cases)
        print("building a copy, and fuzzing it unchanged", file=sys.stderr)
        scratch.build()
        campaign.prove_original_passes(mutants[0])
        try:
            for number, mutant in enumerate(mutants, start=1):
                results.append(campaign.try_mutant(mutant))
                print(f"[{number}/{len(mutants)}] {results[-1]}", flush=True)
                report = {
                    "seed": arguments.seed,
                    "cases": arguments.cases,
                    "complete": number == len(mutants),
                    "counts": count_outcomes(results),
                    "mutants": [result.as_json() for result in results],
                }
                write_json(arguments.json, report)
        finally:
            print(summarise(results))
    return count_outcomes(results)[SURVIVED] == 0


def run_patches(arguments: argparse.Namespace) -> bool:
    objections: dict[str, str | None] = {}
    with scratch_copy(CHECKOUT) as scratch:
        fixtures = patch_fixtures(scratch.root)
        if not fixtures:
            raise CannotRunError("no folder of fixtures/bugs has a fault.patch")
        if arguments.list:
            print("\n".join(fixture.name for fixture in fixtures))
            return True
        print("building a copy", file=sys.stderr)
        for fixture in fixtures:
            objection = objections[fixture.name] = try_patch(scratch, fixture)
            print(f"{fixture.name}: {objection or 'caught'}", flush=True)
    patches = [{"id": name, "caught": not why, "problem": why} for name, why in objections.items()]
    write_json(arguments.json, {"patches": patches})
    caught = list(objections.values()).count(None)
    print(f"caught {caught} of {len(objections)}")
    return caught == len(objections)


def main() -> int:
    arguments = parse_arguments()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    try:
        return 0 if (run_patches if arguments.patches else run_mutants)(arguments) else 1
    except (UsageError, CannotRunError, OSError) as error:
        print(f"ci/mutate: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3
    except KeyboardInterrupt:
        print("ci/mutate: interrupted", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())

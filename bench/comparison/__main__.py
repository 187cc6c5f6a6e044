"""Times shardsim beside its peers, interleaved, after checking that their results agree."""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from comparison import report
from comparison.measure import DisagreementError, Options, Result

GROUPS = ["forward", "train-step", "mch", "sharded-step", "verified-case"]


def run_group(group: str, options: Options) -> list[Result]:
    # The peers print what they like, and standard output is for the results.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    module = importlib.import_module(f"comparison.{group.replace('-', '_')}")
    results: list[Result] = module.run(options)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--quick", action="store_true", help="fewer shapes and rounds")
    parser.add_argument("--shapes", action="store_true", help="print every shape's ratio too")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).resolve().parents[3] / "shared/data",
        help="the folder with criteo-kaggle-train-10k.tsv; without it, real ids are left out",
    )
    arguments = parser.parse_args()
    for group in set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown group {group!r}: choose from {', '.join(GROUPS)}")
    options = Options(Path(os.environ["SHARDSIM_PROGRAMS"]), arguments.data, arguments.quick)

    results: list[Result] = []
    try:
        for group in arguments.groups or GROUPS:
            # A process each, so that no group inherits another's threads or settings.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results += pool.submit(run_group, group, options).result()
    except DisagreementError as error:
        print(f"bench/compare: results differ: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(report.document(results), indent=1))
    else:
        print(report.table(results, arguments.shapes))
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Usage: differential.py CASES SEED [FUZZ OPTION...]

Fails unless that many cases ran on TorchRec and passed.
"""

import os
import sys
import time
from collections import Counter

import forked_python
from peer_support import ROOT, shardsim

# One case at a time leaves cores idle while its ranks wait for each other. More than one for each
# core only costs time, since every job starts its own ranks for every shape of world.
JOBS = min(max(len(os.sched_getaffinity(0)), 2), 4)


def main(wanted, seed, options):
    start = time.monotonic()
    ran, skipped, reached = 0, Counter(), Counter()
    while ran < wanted:
        # Some cases are declined, and another seed makes up for them.
        status, result = shardsim(
            *("fuzz", "--target", "torchrec", "--avoid-known", "--world", "1..6"),
            *("--cases", (wanted - ran) * 3 // 2 + 5, "--seed", seed, "--jobs", JOBS),
            *("--out", ROOT / "fuzz-failures", *options),
        )
        for failure in result.get("failures", []):
            print(f"FAILED in {failure['failed_cases']} cases: {failure['message']}")
            print(f"  replay: {failure['replay']}\n  script: {failure['script']}")
        if status != 0:
            return f"fuzz --seed {seed} exited with {status}: {result.get('error', 'see above')}"
        ran += result["cases"]
        skipped.update(result["skipped"])
        reached.update(result["coverage"]["features"] | result["coverage"]["checks"])
        seed += 1
    print("cases that reached:", ", ".join(f"{name} {n}" for name, n in reached.items() if n))
    for reason, count in skipped.most_common():
        print(f"skipped {count}: {reason}")
    print(
        f"{ran} cases agree with {result['target']}, and {skipped.total()} more were skipped; "
        f"{time.monotonic() - start:.0f} s"
    )
    return 0


if __name__ == "__main__":
    with forked_python.serving():
        sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))

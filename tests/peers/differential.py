"""Usage: differential.py CASES SEED [FUZZ OPTION...]

Fails unless that many cases ran on TorchRec and passed, and launch's own checks of values found
nothing in them either.
"""

import itertools
import json
import os
import shlex
import sys
import tempfile
import time
from collections import Counter

import forked_python
from peer_support import PROGRAM, ROOT, shardsim

# One case at a time leaves cores idle while its ranks wait for each other. More than one for each
# core only costs time, since every job starts its own ranks for every shape of world.
JOBS = min(max(len(os.sched_getaffinity(0)), 2), 4)


def false_alarms(log):
    """Weights that cancel are a known fault, which the generator avoids only in fp16."""
    runs = [json.loads(line) for line in log]
    # A launch that has met those may have its echoes too, but for those of whole modules.
    alarms = [
        each["message"]
        for run in runs
        for each in run["findings"]
        if each is run["findings"][0] or " called " in each["message"].partition("\n")[0]
    ]
    parts = Counter(part for run in runs for part in set(run["parts"]))
    print(f"of {len(runs)} launches, these verified:", dict(parts))
    for reason, count in Counter(each for run in runs for each in set(run["gaps"])).most_common():
        print(f"not covered in {count}: {reason}")
    print(f"weights cancel in {sum('mean-weights-cancel' in each for each in alarms)}")
    return [each for each in alarms if "mean-weights-cancel" not in each]


def main(wanted, seed, options, log):
    start = time.monotonic()
    ran, skipped, reached = 0, Counter(), Counter()
    target = [os.environ["SHARDSIM_PYTHON"], "-m", "watched_target", str(PROGRAM), log.name]
    worlds = itertools.cycle(range(1, 7))
    while ran < wanted:
        # A run keeps to one world, so that its cases can share their ranks. Some are declined.
        status, result = shardsim(
            *("fuzz", "--target", shlex.join(target), "--avoid-known", "--world", next(worlds)),
            *("--cases", min(wanted, (wanted - ran) * 6) // 4 + 5, "--seed", seed, "--jobs", JOBS),
            *("--out", ROOT / "fuzz-failures", *options),
            PYTHONPATH=f"{ROOT / 'tests/peers'}:{os.environ.get('PYTHONPATH', '')}",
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
    return "\n\n".join(f"FALSE ALARM: {each}" for each in false_alarms(log)) or 0


if __name__ == "__main__":
    with forked_python.serving(), tempfile.NamedTemporaryFile() as log:
        sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:], log))

"""Times a DLRM on 1 to 6 ranks under launch and under torchrun, and weighs 64 ranks of it.

    "$(ci/peers setup)" bench/launch.py build/release/bin/shardsim

It exits 1 unless both sides print the same losses.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
SCRIPT = [str(FIXTURES / "programs/torchrec-dlrm-one-batch-more/program.py"), "fixed"]
WORLDS, LARGE_WORLD, ROUNDS = range(1, 7), 64, 3
ENVIRONMENT = os.environ | {"SHARDSIM_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}


def output_of(*words: str) -> str:
    return subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, check=True).stdout


def launched(program: str) -> list[str]:
    worlds = ",".join(map(str, WORLDS))
    document = json.loads(output_of(program, "launch", "--json", "--world", worlds, *SCRIPT))
    return [run["output"] for run in document["runs"]]


def under_torchrun() -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    return [output_of(*torchrun, f"--nproc-per-node={size}", *SCRIPT) for size in WORLDS]


def tree_bytes(pid: int) -> int:
    """Of a process and its descendants, with each shared page counted once."""
    with contextlib.suppress(OSError):
        own = re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, own)) * 1024 + sum(tree_bytes(int(child)) for child in children)
    return 0


def weigh(program: str) -> None:
    words = [program, "launch", "--world", str(LARGE_WORLD), *SCRIPT]
    start, peak = time.monotonic(), 0
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, env=ENVIRONMENT, stdout=log) as process,
    ):
        while process.poll() is None:
            peak = max(peak, tree_bytes(process.pid))
            time.sleep(0.2)
    seconds = time.monotonic() - start
    print(
        f"{LARGE_WORLD} ranks: exit {process.returncode}, {peak / 2**30:.1f} GiB, {seconds:.0f} s"
    )


def main(program: str) -> int:
    ratios = []
    for _ in range(ROUNDS):
        start = time.monotonic()
        ours = launched(program)
        middle = time.monotonic()
        theirs = under_torchrun()
        ratios.append((time.monotonic() - middle) / (middle - start))
        print(f"launch {middle - start:.1f} s, torchrun {time.monotonic() - middle:.1f} s")
        if [each.splitlines()[-1] for each in ours] != [each.splitlines()[-1] for each in theirs]:
            print(f"the losses differ: {ours} against {theirs}")
            return 1
    print(f"launch is {statistics.median(ratios):.1f} times as fast")
    weigh(program)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

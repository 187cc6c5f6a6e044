"""Times launch against torchrun, times the report of a hang, and weighs 64 ranks of a DLRM.

    PYTHONPATH=python "$(ci/peers setup)" bench/launch.py build/release/bin/shardsim

It exits 1 unless both sides print the same results.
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
from collections.abc import Callable, Iterable
from pathlib import Path

import torchrec  # noqa: F401 - has the warm interpreter import it too

import shardsim

PROGRAMS = Path(__file__).resolve().parent.parent / "fixtures/programs"
DLRM = [str(PROGRAMS / "torchrec-dlrm-one-batch-more/program.py"), "fixed"]
SMALL_MODEL = [str(PROGRAMS / "torchrec-mean-beside-sum/program.py"), "fixed"]
WORLDS, SMALL_WORLD, LARGE_WORLD, ROUNDS = range(1, 7), 4, 64, 3
ENVIRONMENT = os.environ | {"SHARDSIM_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
HANG = """import time, torch.distributed as dist
dist.init_process_group("gloo")
print(time.monotonic(), flush=True)
if dist.get_rank() > 0:
    dist.barrier()
"""


def output_of(*words: str) -> str:
    return subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, check=True).stdout


def launched(program: str) -> list[str]:
    worlds = ",".join(map(str, WORLDS))
    document = json.loads(output_of(program, "launch", "--json", "--world", worlds, *DLRM))
    return [run["output"] for run in document["runs"]]


def launched_warm() -> list[str]:
    result = shardsim.launch(SMALL_MODEL[0], world=SMALL_WORLD, args=SMALL_MODEL[1:])
    shardsim.assert_ok(result)
    return [run.output for run in result.runs]


def under_torchrun(script: list[str], worlds: Iterable[int]) -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    return [output_of(*torchrun, f"--nproc-per-node={size}", *script) for size in worlds]


def race(name: str, ours: Callable[[], list[str]], theirs: Callable[[], list[str]]) -> None:
    ratios = []
    for _ in range(ROUNDS):
        start = time.monotonic()
        printed = [each.splitlines()[-1] for each in ours()]
        middle = time.monotonic()
        expected = [each.splitlines()[-1] for each in theirs()]
        ratios.append((time.monotonic() - middle) / (middle - start))
        print(f"{name}: launch {middle - start:.2f} s, torchrun {time.monotonic() - middle:.1f} s")
        if printed != expected:
            sys.exit(f"the results differ: {printed} against {expected}")
    print(f"{name}: launch is {statistics.median(ratios):.1f} times as fast")


def time_hang(program: str, world: int) -> None:
    """From the last rank's last line to the program's exit."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(HANG, file=script, flush=True)
        words = [program, "launch", "--json", "--world", str(world), script.name]
        done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, check=False)
        end = time.monotonic()
    (run,) = json.loads(done.stdout)["runs"]
    seconds = end - max(float(each["stdout"]) for each in run["outputs"])
    print(f"{world} ranks: {run['findings'][0]['check']} after {seconds:.2f} s")


def tree_bytes(pid: int) -> int:
    """Of a process and its descendants, with each shared page counted once."""
    with contextlib.suppress(OSError):
        own = re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, own)) * 1024 + sum(tree_bytes(int(child)) for child in children)
    return 0


def weigh(program: str) -> None:
    words = [program, "launch", "--world", str(LARGE_WORLD), *DLRM]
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


def main(program: str) -> None:
    os.environ.update(SHARDSIM=os.path.abspath(program), SHARDSIM_PYTHON="")
    for world in (SMALL_WORLD, LARGE_WORLD):
        time_hang(program, world)
    launched_warm()
    race("warm case", launched_warm, lambda: under_torchrun(SMALL_MODEL, [SMALL_WORLD]))
    race("sweep", lambda: launched(program), lambda: under_torchrun(DLRM, WORLDS))
    weigh(program)


if __name__ == "__main__":
    main(sys.argv[1])

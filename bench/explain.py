"""Times `explain` on the dumps of 1,024 ranks, and weighs it.

    python3 bench/explain.py build/release/bin/shardsim

The dumps have NCCL's form. Every other call is an all-to-all whose sizes differ from rank to rank,
every entry has 24 frames, and one rank lacks the last call. It exits 1 unless that rank is blamed.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RANKS, CULPRIT = 1024, 517
TEAM_SIZE = 8
LIBRARY = [
    {"name": f"call_{depth}", "filename": "/env/site-packages/torch/nn/module.py", "line": depth}
    for depth in range(22)
]
STACKS = [
    [
        *LIBRARY[:16],
        {"name": "forward", "filename": "/job/model.py", "line": line},
        *LIBRARY[16:],
        {"name": "<module>", "filename": "/job/train.py", "line": 9},
    ]
    for line in range(1, 9)
]


def entry_of(rank: int, record: int, is_last: bool) -> dict[str, Any]:
    in_team = record % 2 == 0
    # Neighbours trade what one sends more and the other less, so the totals agree.
    sent = 10**6 + (record + rank // 2) * (1 if rank % 2 else -1)
    return {
        "record_id": record,
        "pg_id": int(in_team),
        "process_group": (f"t{rank // TEAM_SIZE}", "team") if in_team else ("0", "default_pg"),
        "collective_seq_id": record // 2 + 1,
        "p2p_seq_id": 0,
        "op_id": record // 2 + 1,
        "is_p2p": False,
        "profiling_name": "nccl:all_reduce" if in_team else "nccl:all_to_all",
        "time_created_ns": 1_700_000_000 * 10**9 + record * 10**6 + rank,
        "input_sizes": [[4096, 128] if in_team else [sent]],
        "output_sizes": [[4096, 128] if in_team else [10**6]],
        "input_dtypes": ["Float"],
        "output_dtypes": ["Float"],
        "state": "scheduled" if is_last else "completed",
        "retired": not is_last,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "timeout_ms": 600_000,
        "thread_id": "1",
        "thread_name": "python",
        "frames": STACKS[record % len(STACKS)],
    }


def write_dumps(folder: Path, entry_count: int, as_json: bool) -> None:
    for rank in range(RANKS):
        records = range(entry_count - (rank == CULPRIT))
        entries = [entry_of(rank, record, record == entry_count - 1) for record in records]
        first = rank // TEAM_SIZE * TEAM_SIZE
        groups = {"0": range(RANKS), f"t{rank // TEAM_SIZE}": range(first, first + TEAM_SIZE)}
        config = {name: {"ranks": str(list(ranks))} for name, ranks in groups.items()}
        dump = {"version": "2.10", "pg_config": config, "entries": entries}
        for entry in entries if as_json else []:
            del entry["frames"]
        contents = json.dumps(dump).encode() if as_json else pickle.dumps(dump, 2)
        (folder / f"trace_{rank}").write_bytes(contents)


def measure(program: str, entry_count: int, as_json: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), entry_count, as_json)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        start = time.monotonic()
        with subprocess.Popen(
            [program, "explain", "--json", folder], stdout=subprocess.PIPE
        ) as run:
            assert run.stdout is not None
            result = json.loads(run.stdout.read())
            peak_kib = os.wait4(run.pid, 0)[2].ru_maxrss
        seconds = time.monotonic() - start
    if [finding["ranks"] for finding in result["findings"]] != [[CULPRIT]]:
        sys.exit(f"rank {CULPRIT} was not blamed")
    print(
        f"{RANKS} {'JSON dumps' if as_json else 'pickles'} of {entry_count} entries, "
        f"{size / 2**20:.0f} MiB: {seconds:.1f} s, {peak_kib / 2**10:.0f} MiB at the peak"
    )
    return seconds


def main(program: str) -> None:
    small, large = (measure(program, count, as_json=False) for count in (500, 2000))
    print(f"four times the entries take {large / small:.1f} times as long")
    measure(program, 2000, as_json=True)


if __name__ == "__main__":
    main(sys.argv[1])

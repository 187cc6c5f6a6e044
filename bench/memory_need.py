"""Compares the least memory that shardsim expects with the peak that a run really takes.

    python3 bench/memory_need.py build/release/bin/shardsim

It exits 1 if an estimate is above its peak, since a run that fits could then be refused.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SCENARIOS = Path(__file__).resolve().parent.parent / "fixtures/scenarios"
TABLE = '[[tables]]\nname = "item"\nnum_embeddings = 100000000\nembedding_dim = 64\n'
UNITS = {"B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


def one_table(flags: str, changes: str) -> str:
    """`changes` are for --set, with @ for the table."""
    return f"{flags} one.toml" + "".join(
        f" --set {change.replace('@', 'tables.item.')}" for change in changes.split()
    )


FLAT = "@num_embeddings=200000 @storage=flat"
SMALL = "@num_embeddings=1000 steps=1 @sharding_type=table_wise"
TRAIN = "train --data clicks.csv"
CASES = {
    "`dlrm-v2`, 8 ranks": f"run {SCENARIOS}/dlrm-v2.toml --world 8 --steps 3",
    "`dlrm-v2`, 32 ranks": f"run {SCENARIOS}/dlrm-v2.toml --world 32 --steps 3",
    "`mch-uneven`, 128 ranks": f"run {SCENARIOS}/mch-uneven.toml --world 128 --steps 2",
    "512 ranks": one_table("run --world 512", f"{SMALL} batch_size=1"),
    "12,000 ranks, layout only": one_table("run --world 12000 --metadata-only", SMALL),
    "a flat table": one_table("run", f"{FLAT} steps=1"),
    "a flat table in 8 shards, fp16": one_table(
        "run --world 8", f"{FLAT} steps=1 @sharding_type=row_wise @data_type=fp16"
    ),
    "a flat table in 8 copies": one_table(
        "run --world 8", f"{FLAT} steps=1 @sharding_type=data_parallel @num_embeddings=30000"
    ),
    "a flat table, layout only": one_table("run --metadata-only", FLAT),
    "a large batch": one_table("run", f"{SMALL} batch_size=20000"),
    "a large batch of empty bags, evaluated": one_table(
        "run --world 1", f"{SMALL} batch_size=80000 data.bag_length=0 pipeline=eval"
    ),
    "row-wise on 16 ranks": one_table(
        "run --world 16", f"{SMALL} batch_size=500 @sharding_type=row_wise"
    ),
    "long bags": one_table("run", f"{SMALL} data.bag_length=10000 @embedding_dim=1"),
    "sequences": one_table("run", f"{SMALL} data.bag_length=500 @pooling=none"),
    "many rows, Adam": one_table("run", "optimizer.type=adam steps=30 batch_size=250"),
    "many rows, Zipf": one_table("run", "data.distribution=zipf steps=60 batch_size=500"),
    "many rows, evaluated": one_table("run", "pipeline=eval steps=100 batch_size=250"),
    "training a flat table": one_table(TRAIN, FLAT),
    "training wide layers": one_table(
        f"{TRAIN} --world 4", "model.over_arch_layer_sizes=[1024,1024,1]"
    ),
}


def estimate_mib(command: list[str], folder: str) -> float:
    starved = os.environ | {"SHARDSIM_MEMORY_MIB": "1"}
    refusal = subprocess.run(command, cwd=folder, env=starved, capture_output=True, text=True)
    found = re.search(r"needs at least ([\d.]+) (\w+)", refusal.stderr)
    if found is None:
        sys.exit(f"{' '.join(command)} was not refused:\n{refusal.stderr}")
    return float(found[1]) * UNITS[found[2]]


def peak_mib(command: list[str], folder: str) -> float:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 1024


def main() -> int:
    program = str(Path(sys.argv[1]).resolve())
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.toml").write_text(TABLE)
        rows = "".join(f"{number},{number % 2}\n" for number in range(200))
        Path(folder, "clicks.csv").write_text("item,label\n" + rows)
        print("| Run | Estimate, MiB | Peak, MiB | Share |\n|---|---:|---:|---:|")
        for title, words in CASES.items():
            command = [program, *words.split()]
            estimate, peak = estimate_mib(command, folder), peak_mib(command, folder)
            shares.append(estimate / peak)
            print(f"| {title} | {estimate:.0f} | {peak:.0f} | {shares[-1]:.0%} |", flush=True)
    return 0 if max(shares) <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())

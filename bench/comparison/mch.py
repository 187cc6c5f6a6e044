"""MCH's remapping and eviction, beside TorchRec's MCHManagedCollisionModule."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules import mc_modules

from comparison import mch_cost
from comparison.lookup_peers import keep_freed_memory
from comparison.lookup_shapes import Array, criteo, uniform, zipf
from comparison.measure import (
    DisagreementError,
    Options,
    Result,
    Shape,
    Worker,
    interleave,
    progress,
)

POLICIES = {
    "lfu": mc_modules.LFU_EvictionPolicy,
    "lru": mc_modules.LRU_EvictionPolicy,
    "distance_lfu": mc_modules.DistanceLFU_EvictionPolicy,
}
INTERVALS = (2, 4, 16)
STEPS_PER_ROUND = 16
IDS_PER_STEP = 16_384
CRITEO_COLUMNS = 26

Ids = Callable[[np.random.Generator, int], Array]


@dataclass(frozen=True)
class Case:
    zch_size: int
    traffic: str
    draw: Ids
    policy: str
    interval: int

    def __str__(self) -> str:
        return f"{self.zch_size:,} slots, {self.traffic}, {self.policy}, interval {self.interval}"


def workloads(options: Options) -> Iterator[tuple[int, str, Ids]]:
    def synthetic(slots: int) -> Iterator[tuple[int, str, Ids]]:
        yield slots, "uniform", lambda random, count: uniform(random, 0, 4 * slots, count)
        yield slots, "zipf", lambda random, count: zipf(random, 0, 2**31, count)

    yield from synthetic(10_000)
    yield from synthetic(1_000_000)
    sample = options.data / "criteo-kaggle-train-10k.tsv"
    if not sample.exists():
        progress(f"{sample} is absent, so Criteo's ids are left out")
        return
    column = criteo(sample)

    def all_columns(random: np.random.Generator, count: int) -> Array:
        each = count // CRITEO_COLUMNS + 1
        columns = [column(random, c, 2**32, each) + (c << 32) for c in range(CRITEO_COLUMNS)]
        return np.stack(columns, axis=1).ravel()[:count]

    yield 10_000, "Criteo", all_columns


def cases(options: Options) -> Iterator[Case]:
    """Each workload under each policy. The intervals take turns."""
    for row, workload in enumerate(workloads(options)):
        for column, policy in enumerate(POLICIES):
            if not options.quick or row % 3 == column:
                yield Case(*workload, policy, INTERVALS[(row + column) % 3])


def torchrec_rounds(case: Case, rounds: list[Array], outcomes: list[Array]) -> Iterator[float]:
    module = mc_modules.MCHManagedCollisionModule(
        case.zch_size, torch.device("cpu"), POLICIES[case.policy](), case.interval
    )
    for ids in rounds:
        lengths = torch.ones(ids.shape[1], dtype=torch.int32)
        offsets = torch.arange(ids.shape[1] + 1)
        batches = [
            {"f": JaggedTensor(values, lengths=lengths, offsets=offsets)}
            for values in torch.from_numpy(ids)
        ]
        start = time.perf_counter()
        with torch.no_grad():
            steps = [(module(batch)["f"].values(), module.evict()) for batch in batches]
        seconds = time.perf_counter() - start
        rows = [rows for rows, _ in steps] + [rows for _, rows in steps if rows is not None]
        outcomes.append(torch.cat(rows).numpy())
        yield seconds / len(ids)


def our_rounds(
    case: Case, rounds: list[Array], outcomes: list[Array], worker: Worker, folder: Path
) -> Iterator[float]:
    mch = {"eviction_policy": case.policy, "eviction_interval": case.interval}
    table = {"name": "t", "num_embeddings": case.zch_size, "embedding_dim": 4}
    worker.ask(table=table | {"managed_collision": mch | {"history": "first_batch"}})
    files = {name: folder / name for name in ("ids", "rows", "evicted")}
    for ids in rounds:
        ids.tofile(files["ids"])
        seconds = worker.ask(steps=len(ids), **files)["seconds"]
        outcomes.append(
            np.concatenate([np.fromfile(files[n], np.int64) for n in ("rows", "evicted")])
        )
        yield seconds / len(ids)


def measure(case: Case, worker: Worker, folder: Path, round_count: int) -> Shape:
    random = np.random.default_rng(1)
    # The first batch fills the table, and the first round lets it settle. Neither is timed.
    rounds = [case.draw(random, max(3 * case.zch_size, IDS_PER_STEP)).reshape(1, -1)] + [
        case.draw(random, STEPS_PER_ROUND * IDS_PER_STEP).reshape(STEPS_PER_ROUND, -1)
        for _ in range(1 + round_count)
    ]
    ours: list[Array] = []
    peer: list[Array] = []
    contenders = {
        "ours": our_rounds(case, rounds, ours, worker, folder).__next__,
        "peer": torchrec_rounds(case, rounds, peer).__next__,
    }
    interleave(contenders, 2)
    seconds = interleave(contenders, round_count)
    if not all(map(np.array_equal, ours, peer)):
        raise DisagreementError(f"{case}: the remapped or the evicted rows")
    return Shape(str(case), seconds["ours"], seconds["peer"])


def run(options: Options) -> list[Result]:
    torch.set_num_threads(1)
    keep_freed_memory()
    shapes = []
    with tempfile.TemporaryDirectory() as folder:
        with Worker(options.programs / "mch_worker") as worker:
            for case in cases(options):
                progress(f"mch: {case}")
                shapes.append(measure(case, worker, Path(folder), 2 if options.quick else 3))
        costs = mch_cost.results(options, Path(folder))
    peer = "TorchRec's MCHManagedCollisionModule"
    return [Result("mch", peer, shapes, target=10, least_per_shape=6), *costs]

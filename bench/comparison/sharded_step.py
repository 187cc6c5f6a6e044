"""A training step of sharded tables on two processes, beside TorchRec over gloo."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from comparison import step_worker
from comparison.lookup_shapes import Traffic, dlrm_tables, uniform, zipf
from comparison.measure import (
    DisagreementError,
    Options,
    Result,
    Shape,
    Worker,
    interleave,
    progress,
)
from comparison.step_worker import Model
from shardsim.ranks import Ranks

RANK_COUNT = 2
TALLEST = 100_000
STEPS_PER_ROUND = 3
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    sharding_type: str
    optimizer: str

    def __str__(self) -> str:
        return f"{self.name}, {self.sharding_type}, {self.optimizer}"

    def tables(self) -> list[dict[str, Any]]:
        sharding = {"sharding_type": self.sharding_type, "min_partition": self.model.dim // 2}
        return [table | sharding for table in self.model.tables(self.optimizer)]


def models(options: Options) -> Iterator[tuple[str, Model]]:
    yield "8 tables, dim 64, bag 20", Model([TALLEST] * 8, 64, Traffic("", 1024, [20] * 8, uniform))
    yield "8 tables, dim 16, bag 1", Model([TALLEST] * 8, 16, Traffic("", 8192, [1] * 8, zipf))
    dlrm = next(dlrm_tables(options))
    rows = [min(height, TALLEST) for height in dlrm.rows]
    for traffic in dlrm.traffic:
        if traffic.draw is not uniform:
            yield f"DLRMv2, {traffic.name}", Model(rows, dlrm.dim, traffic)


def cases(options: Options) -> Iterator[Case]:
    """Each model under each sharding type. The optimizers take turns."""
    for row, (name, model) in enumerate(models(options)):
        for column, sharding_type in enumerate(("table_wise", "row_wise", "column_wise")):
            if not options.quick or row % 3 == column:
                yield Case(
                    name, model, sharding_type, ("sgd", "rowwise_adagrad")[(row + column) % 2]
                )


def require_same_outputs(case: Case, folder: Path) -> None:
    """They follow updates, so they vouch for backward too. Only the order of additions differs."""
    for rank in range(RANK_COUNT):
        ours, peer = (
            np.fromfile(folder / f"{side}{rank}", np.float32) for side in ("ours", "peer")
        )
        if ours.shape != peer.shape or not np.allclose(ours, peer, rtol=1e-4, atol=1e-4):
            raise DisagreementError(f"{case}: the outputs of rank {rank}")


def measure(case: Case, worker: Worker, ranks: Ranks, folder: Path, rounds: int) -> Shape:
    random = np.random.default_rng(1)
    for rank in range(RANK_COUNT):
        case.model.draw_gradients(random).tofile(folder / f"gradients{rank}")
        for number in range(rounds + 1):
            ids = np.concatenate(case.model.draw_ids(random, STEPS_PER_ROUND), axis=1)
            ids.tofile(folder / f"ids{number}-{rank}")

    def ask_peer(**request: object) -> float:
        ranks.resume()
        seconds: float = ranks.ask(request, TIMEOUT_SECONDS)[0]
        ranks.pause()
        return seconds

    def ask_ours(**request: object) -> float:
        return float(worker.ask(**request)["seconds"])

    def requests(side: str) -> Iterator[dict[str, object]]:
        for number in range(rounds + 1):
            outputs = {"outputs": str(folder / side)} if number in (0, rounds) else {}
            yield {"ids": str(folder / f"ids{number}-"), **outputs}

    setup = {
        "tables": case.tables(),
        "batch_size": case.model.traffic.bag_count,
        "gradients": str(folder / "gradients"),
    }
    ask_peer(**setup, shards=worker.ask(**setup)["shards"])
    ours, peer = requests("ours"), requests("peer")
    contenders = {
        "ours": lambda: ask_ours(**next(ours)) / STEPS_PER_ROUND,
        "peer": lambda: ask_peer(**next(peer)) / STEPS_PER_ROUND,
    }
    interleave(contenders, 1)
    require_same_outputs(case, folder)
    seconds = interleave(contenders, rounds)
    require_same_outputs(case, folder)
    return Shape(str(case), seconds["ours"], seconds["peer"])


def run(options: Options) -> list[Result]:
    # PyTorch's switch for huge pages, which it reads before it first allocates.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    from comparison.torchrec_step import TorchRecRank

    shapes = []
    with (
        tempfile.TemporaryDirectory() as folder,
        step_worker.start(options, str(RANK_COUNT), folder) as worker,
        # Forked, the ranks hold the worker's input open, so they have to end first.
        contextlib.closing(Ranks(TorchRecRank, RANK_COUNT, RANK_COUNT)) as ranks,
    ):
        for case in cases(options):
            progress(f"sharded-step: {case}")
            shapes.append(measure(case, worker, ranks, Path(folder), 3 if options.quick else 5))
    return [Result("sharded-step", "TorchRec over gloo", shapes, target=5)]

"""What MCH adds to a training step of ours."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from comparison import step_worker
from comparison.lookup_shapes import Array, dlrm_tables, uniform
from comparison.measure import Options, Result, Shape, Worker, interleave, progress
from comparison.step_worker import Model

POLICIES = ("lfu", "lru", "distance_lfu")
TARGET = 1 / 1.15
DLRM = {"dense": [512, 256, 128], "over": [512, 256, 1]}
# Criteo's sample has so few ids that only low tables have to evict.
ROWS = {"zipf": 50_000, "Criteo": 2_000}
IDS_PER_ROW = 100
WARM_UP_STEPS = 48
STEPS_PER_ROUND = {False: 8, True: 2}  # By whether the dense layers run.


def cases(options: Options) -> Iterator[tuple[Model, str]]:
    dlrm = next(dlrm_tables(options))
    for traffic in dlrm.traffic:
        if traffic.draw is uniform:
            continue
        rows = [min(height, ROWS[traffic.name]) for height in dlrm.rows]
        for policy in POLICIES[:1] if options.quick else POLICIES:
            yield Model(rows, dlrm.dim, replace(traffic, bag_count=512)), policy


def measure(
    model: Model, policy: str, workers: dict[str, Worker], folder: Path, rounds: int
) -> dict[bool, Shape]:
    """The tall tables get ids of a far wider range: raw under MCH, and otherwise as remainders."""
    random = np.random.default_rng(1)
    tallest = max(model.rows)
    wide = replace(model, rows=[r * IDS_PER_ROW if r == tallest else r for r in model.rows])
    plain = model.tables("rowwise_adagrad")
    mch = {"eviction_policy": policy, "eviction_interval": 2, "mch_size": tallest // 4}
    managed = [
        t | {"managed_collision": mch} if t["num_embeddings"] == tallest else t for t in plain
    ]
    model.draw_gradients(random).tofile(folder / "gradients0")
    for side, tables in (("with", managed), ("without", plain)):
        workers[side].ask(
            tables=tables,
            batch_size=model.traffic.bag_count,
            gradients=folder / "gradients",
            dlrm=DLRM,
        )

    def times(side: str, batches: list[list[Array]], dense: bool) -> Iterator[float]:
        for ids in batches:
            if side == "without":
                ids = [each % rows for each, rows in zip(ids, model.rows, strict=True)]
            np.concatenate(ids, axis=1).tofile(folder / "ids0")
            yield workers[side].ask(ids=folder / "ids", dense=dense)["seconds"] / len(ids[0])

    shapes = {}
    for dense, steps in STEPS_PER_ROUND.items():
        counts = [steps if dense else WARM_UP_STEPS, *itertools.repeat(steps, rounds)]
        batches = [wide.draw_ids(random, count) for count in counts]
        contenders = {side: times(side, batches, dense).__next__ for side in workers}
        interleave(contenders, 1)
        seconds = interleave(contenders, rounds)
        name = f"DLRMv2, {model.traffic.name}, {policy}"
        shapes[dense] = Shape(name, seconds["with"], seconds["without"])
    return shapes


def results(options: Options, folder: Path) -> list[Result]:
    measured = []
    with step_worker.start(options) as managed, step_worker.start(options) as plain:
        for model, policy in cases(options):
            progress(f"mch-step-cost: {model.traffic.name}, {policy}")
            workers = {"with": managed, "without": plain}
            measured.append(measure(model, policy, workers, folder, 3 if options.quick else 7))
    return [
        Result(name, f"our {step} without MCH", [each[dense] for each in measured], TARGET)
        for name, step, dense in (
            ("mch-step-cost", "DLRM step", True),
            ("mch-embedding-step-cost", "step of embeddings alone", False),
        )
    ]

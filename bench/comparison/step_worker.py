"""Drives bench/workers/step_worker.cpp."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from comparison.lookup_shapes import Array, Traffic
from comparison.measure import Options, Worker


def start(options: Options, *arguments: str | Path) -> Worker:
    environment = os.environ | {"SHARDSIM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return Worker(options.programs / "step_worker", *arguments, env=environment)


@dataclass(frozen=True)
class Model:
    rows: list[int]
    dim: int
    traffic: Traffic

    def tables(self, optimizer: str) -> list[dict[str, Any]]:
        return [
            {
                "name": f"t{table}",
                "num_embeddings": rows,
                "embedding_dim": self.dim,
                "bag_length": length,
                "optimizer": optimizer,
                "learning_rate": 2**-10,
            }
            for table, (rows, length) in enumerate(self._heights_and_lengths())
        ]

    def draw_ids(self, random: np.random.Generator, steps: int) -> list[Array]:
        """For each table, a row of ids for each step."""
        count = steps * self.traffic.bag_count
        return [
            self.traffic.draw(random, table, rows, count * length).reshape(steps, -1)
            for table, (rows, length) in enumerate(self._heights_and_lengths())
        ]

    def draw_gradients(self, random: np.random.Generator) -> Array:
        shape = (self.traffic.bag_count, len(self.rows) * self.dim)
        return random.integers(-2, 3, shape).astype(np.float32)

    def _heights_and_lengths(self) -> list[tuple[int, int]]:
        return list(zip(self.rows, self.traffic.bag_lengths, strict=True))

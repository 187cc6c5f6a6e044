"""FBGEMM's table-batched operator and PyTorch's embedding_bag, each set up to be at its fastest."""

import ctypes
import itertools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from comparison.lookup_shapes import Array, Batches, Tables

Tensor = Any
# Does its work on the batch of this number.
Call = Callable[[int], Any]

HUGE_PAGE_BYTES = 2 << 20
OPTIMIZERS = {"sgd": EmbOptimType.EXACT_SGD, "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def keep_freed_memory() -> None:
    """Does what a caching allocator does for PyTorch: no output has to fault its pages in."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)


def copy_to_pages(values: Array, huge: bool) -> Tensor:
    memory = mmap.mmap(-1, values.nbytes + 2 * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE_BYTES
    copy = np.frombuffer(memory, values.dtype, values.size, start)
    copy[:] = values
    return torch.from_numpy(copy)


class Fbgemm:
    """Both optimizers work on one copy of the weights. Neither checks its ids."""

    def __init__(self, tables: Tables, weights: Tensor, learning_rate: float) -> None:
        place = (EmbeddingLocation.HOST, ComputeDevice.CPU)
        self._operators = {}
        for name, optimizer in OPTIMIZERS.items():
            operator = SplitTableBatchedEmbeddingBagsCodegen(
                [(rows, tables.dim, *place) for rows in tables.rows],
                weights_precision=SparseType.FP16 if tables.fp16 else SparseType.FP32,
                optimizer=optimizer,
                learning_rate=learning_rate,
                stochastic_rounding=False,
                bounds_check_mode=BoundsCheckMode.NONE,
                device="cpu",
            )
            operator.weights_host.data = weights
            if name != "sgd":
                operator.momentum1_host.data = copy_to_pages(
                    operator.momentum1_host.data.numpy(), True
                )
            self._operators[name] = operator

    def forward(self, batches: Batches) -> Call:
        ids, offsets = list(torch.from_numpy(batches.ids)), torch.from_numpy(batches.offsets)

        def pool(number: int) -> Tensor:
            with torch.no_grad():
                return self._operators["sgd"](ids[number], offsets)

        return pool

    def train(self, batches: Batches, optimizer: str) -> Call:
        ids, offsets = list(torch.from_numpy(batches.ids)), torch.from_numpy(batches.offsets)
        gradients = torch.from_numpy(batches.gradients)
        return lambda number: self._operators[optimizer](ids[number], offsets).backward(gradients)


class PyTorch:
    """A call for each table, with 32-bit ids. Its outputs are made fp32, but not joined."""

    def __init__(self, tables: Tables, weights: Tensor) -> None:
        self._tables = weights.view(-1, tables.dim).split(tables.rows)

    def forward(self, batches: Batches) -> Call:
        ids, offsets = (torch.from_numpy(x).int() for x in (batches.ids, batches.offsets))
        bags = batches.bag_count
        own_offsets = [
            offsets[first : first + bags + 1] for first in range(0, len(offsets) - 1, bags)
        ]
        calls = [
            [
                (table, batch[own[0] : own[-1]], own - own[0])
                for table, own in zip(self._tables, own_offsets, strict=True)
            ]
            for batch in ids
        ]

        def pool(table: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
            return torch.embedding_bag(table, ids, offsets, False, 0, False, None, True)[0].float()

        return lambda number: list(itertools.starmap(pool, calls[number]))


def as_matrix(output: Any) -> Array:
    joined = torch.cat(output, dim=1) if isinstance(output, list) else output
    return joined.numpy()

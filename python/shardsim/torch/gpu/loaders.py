"""Holds a DataLoader to what it can do with GPUs, and marks where its batches are."""

import multiprocessing
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import dataloader

from shardsim.torch import buffers
from shardsim.torch.gpu import places
from shardsim.torch.patches import Original, around

_ITERATING = ("torch/utils/data/", "/tqdm/")


def _from_worker(original: Original, iterator: Any, *args: Any) -> Any:
    """A forked worker cannot use CUDA, so its batch is on the host."""
    batch = original(iterator, *args)
    is_forked = (iterator._workers[0]._start_method or multiprocessing.get_start_method()) == "fork"
    if is_forked:
        places.on_host(tree_leaves(batch), through=_ITERATING)
    return batch


def _start(original: Original, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    iterator.would_pin = loader.pin_memory


def _from_this_process(original: Original, iterator: Any) -> Any:
    batch = original(iterator)
    if iterator.would_pin:
        for tensor in buffers.tensors_in(tree_leaves(batch)):
            places.require_on_host("a DataLoader's pin_memory", tensor, through=_ITERATING)
    return batch


def install() -> None:
    around(dataloader._MultiProcessingDataLoaderIter, "_process_data", _from_worker)
    around(dataloader._SingleProcessDataLoaderIter, "__init__", _start)
    around(dataloader._SingleProcessDataLoaderIter, "_next_data", _from_this_process)

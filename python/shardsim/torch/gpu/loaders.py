"""Holds a DataLoader to what it can do with GPUs, and marks where its batches are."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import dataloader

from shardsim.torch import buffers
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import places
from shardsim.torch.patches import Original, around

# These move a batch, or leave it, whether or not they are told of a GPU.
_ITERATING = ("torch/utils/data/", "/tqdm/", "/torchrec/distributed/")


def _tensors_of(batch: Any) -> Iterator[Tensor]:
    """Also those in dataclasses, and in objects that can be moved."""
    seen, waiting = set(), [batch]
    while waiting:
        for each in tree_leaves(waiting.pop()):
            if isinstance(each, torch.Tensor):
                yield each
            elif id(each) not in seen and (is_dataclass(each) or hasattr(type(each), "to")):
                seen.add(id(each))
                waiting.append(getattr(each, "__dict__", None))


def _from_worker(original: Original, iterator: Any, *args: Any) -> Any:
    """A forked worker cannot use CUDA, so its batch is on the host."""
    batch = original(iterator, *args)
    is_forked = (iterator._workers[0]._start_method or multiprocessing.get_start_method()) == "fork"
    if is_forked:
        places.on_host(list(_tensors_of(batch)), through=_ITERATING)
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

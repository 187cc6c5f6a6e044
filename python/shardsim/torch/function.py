"""The body of a rank for `shardsim.launch(function)`."""

import contextlib
import inspect
import pickle
from pathlib import Path
from typing import Any

import torch.distributed as dist

import shardsim
from shardsim.torch import link
from shardsim.torch.patches import around


def _init_again(original: Any, *args: Any, **kwargs: Any) -> None:
    """The function may have been written to join a group itself."""
    if dist.is_initialized():
        dist.destroy_process_group()
    original(*args, **kwargs)


def run(folder: str) -> None:
    import cloudpickle

    function, arguments = pickle.loads(Path(folder, "call.pickle").read_bytes())
    dist.init_process_group("gloo")
    around(dist, "init_process_group", _init_again)
    rank, world = dist.get_rank(), dist.get_world_size()
    required = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    value = function(*(rank, world)[: max(len(required) - len(arguments), 0)], *arguments)
    if rank == 0 and not link.process.records:
        with contextlib.suppress(TypeError):  # It need not be made of numbers.
            shardsim.record("rank 0's return value", value)
    Path(folder, f"value-{world}-{rank}.pickle").write_bytes(cloudpickle.dumps(value))

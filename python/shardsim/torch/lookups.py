"""One lookup in a sharded collection, and the files through which its ranks share what they saw.

TorchRec's own all-to-alls order each write before its reads, so watching adds no collective.
"""

import contextlib
import functools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardsim.protocol import Json
from shardsim.torch import buffers, link
from shardsim.torch.buffers import Tensor

ROUNDING = 2.0**-24
SMALLEST = 2.0**-126
MEAN_EPSILON = 1e-6  # TorchRec adds it to the length by which it divides a row-wise mean.

Bags = tuple[Tensor, Tensor, Tensor]  # The lengths, the ids and the weights.


class NotComparable(Exception):
    """Its text completes "they were not compared, as"."""


@dataclass
class Gap:
    """Why something was not compared, if it was not."""

    reason: str = ""

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            with buffers.unobserved():
                yield
        except NotComparable as error:
            self.reason = str(error)


@dataclass
class Lookup:
    module_name: str  # The same on every rank.
    number: int
    group: Any
    is_pooled: bool
    bags: dict[str, dict[str, Bags]]  # This rank's, by table and then by the output's key.
    place: Json = field(default_factory=dict)
    replicated: Json = field(default_factory=dict)  # The rows read of each data-parallel table.
    has_rows: bool = False  # They have been read, and not yet compared.

    def ids_of(self, table: str) -> Tensor:
        return torch.cat([ids for _, ids, _ in self.bags[table].values()])

    @functools.cached_property
    def all_ids(self) -> dict[str, Tensor]:
        """By table: the distinct ids of every rank, in order."""
        published = self.gather("ids")
        return {name: torch.cat([each[name] for each in published]).unique() for name in self.bags}

    def path(self, kind: str, member: int) -> Path:
        name = f"{self.module_name}-{self.number}-{kind}-{member}"
        return Path(link.process.settings["folder"], name)

    def publish(self, kind: str, value: object) -> None:
        """The first value of a kind stays, since another rank may be reading it."""
        if not (path := self.path(kind, self.group.rank())).exists():
            # Arrays pickle many times as fast as tensors.
            path.write_bytes(pickle.dumps(tree_map_only(torch.Tensor, torch.Tensor.numpy, value)))

    def gather(self, kind: str, is_optional: bool = False) -> list[Any]:
        import numpy as np  # TorchRec brings it, and torch alone does not.

        paths = [self.path(kind, member) for member in range(self.group.size())]
        values = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
        if len(values) < len(paths) and not is_optional:
            raise NotComparable("the ranks did not all take part in a lookup")
        return list(tree_map_only(np.ndarray, torch.from_numpy, values))

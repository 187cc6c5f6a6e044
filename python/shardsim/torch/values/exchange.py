"""The files through which ranks share what they saw of one call of a sharded module.

The module's own all-to-alls order each write before its reads, so watching adds no collective.
"""

import pickle
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardsim.torch import link
from shardsim.torch.values.coverage import NotComparable

_module_counts: Counter[str] = Counter()


def next_name(group: Any) -> str:
    """For a module. It is the same on every rank, since they shard their modules together."""
    key = group.identity["key"]
    _module_counts[key] += 1
    return f"module-{zlib.crc32(key.encode())}-{_module_counts[key]}"


def _array_of(tensor: Any) -> Any:
    """Arrays pickle many times as fast as tensors."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


@dataclass
class Exchange:
    module_name: str
    number: int
    group: Any

    def path(self, kind: str, member: int) -> Path:
        name = f"{self.module_name}-{self.number}-{kind}-{member}"
        return Path(link.process.settings["folder"], name)

    def publish(self, kind: str, value: object) -> None:
        """The first value of a kind stays, since another rank may be reading it."""
        if not (path := self.path(kind, self.group.rank())).exists():
            partial = path.with_suffix(".partial")
            partial.write_bytes(pickle.dumps(tree_map_only(torch.Tensor, _array_of, value)))
            partial.rename(path)

    def is_complete(self, kind: str) -> bool:
        return all(self.path(kind, member).exists() for member in range(self.group.size()))

    def gather(
        self, kind: str, is_optional: bool = False, members: list[int] | None = None
    ) -> list[Any]:
        import numpy as np  # TorchRec brings it, and torch alone does not.

        paths = [self.path(kind, member) for member in members or range(self.group.size())]
        values = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
        if len(values) < len(paths) and not is_optional:
            raise NotComparable("the ranks did not all take part in a call")
        return list(tree_map_only(np.ndarray, torch.from_numpy, values))

"""TCPStore and FileStore, kept by the simulator, so that waiting for a key can be seen to hang."""

import itertools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardsim.torch import link

Value = str | bytes
_USUAL_TIMEOUT = timedelta(seconds=300)
_free_ports = itertools.count(40000)
# C++ holds a store without holding its Python half.
_kept: list["Store"] = []


def _bytes(value: Value) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class Store(dist.Store):
    """Stores of one address share their keys."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.address = address
        _kept.append(self)

    def _ask(self, kind: str, **request: object) -> Any:
        link.process.counts["pairwise_calls"] += 1
        return link.ask(kind, {"store": self.address, **request})[0]

    def _read(self, keys: Sequence[str], **how: bool) -> list[bytes | None]:
        values = self._ask("read", keys=list(keys), **how)["values"]
        return [None if each is None else bytes.fromhex(each) for each in values]

    def _swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        """Replaces the value if it is still `old`. None stands for no value."""
        old_text, new_text = (None if each is None else each.hex() for each in (old, new))
        return bool(self._ask("write", key=key, old=old_text, new=new_text)["is_written"])

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Returns the value that it replaced."""
        while True:
            (old,) = self._read([key])
            if change(old) == old or self._swap(key, old, change(old)):
                return old

    def set(self, key: str, value: Value) -> None:
        self._ask("write", key=key, new=_bytes(value).hex())

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [each or b"" for each in self._read(keys, blocks=True)]

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + amount)) or 0) + amount

    def append(self, key: str, value: Value) -> None:
        self._update(key, lambda old: (old or b"") + _bytes(value))

    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        def change(old: bytes | None) -> bytes | None:
            return _bytes(desired) if (old or b"") == _bytes(expected) else old

        now = change(self._update(key, change))
        return _bytes(expected) if now is None else now

    def delete_key(self, key: str) -> bool:
        return self._update(key, lambda _: None) is not None

    def check(self, keys: Sequence[str]) -> bool:
        return None not in self._read(keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """A timeout of its own runs out once no rank can move, for the script may expect that."""
        expires = timeout is not None and timedelta(0) < timeout < _USUAL_TIMEOUT
        if None in self._read(keys, blocks=True, expires=expires):
            error = dist.DistStoreError(f"wait timeout, as no rank will set the keys {list(keys)}")
            raise link.failing("no-deadlock", error)

    def list_keys(self) -> list[str]:
        return list(self._ask("read", keys=[], lists=True)["keys"])

    def num_keys(self) -> int:
        return len(self.list_keys())

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "Store":
        return self

    def queue_push(self, *arguments: object, **keywords: object) -> None:
        link.unsupported("a store's queue")

    queue_pop = queue_len = queue_push


class TCPStore(Store):
    def __init__(self, host_name: str, port: int, *others: object, **keywords: object) -> None:
        self.host, self.port = host_name, port or next(_free_ports)
        super().__init__(f"port {self.port}")


class FileStore(Store):
    def __init__(self, file_name: str, world_size: int = -1) -> None:
        self.path = file_name
        super().__init__(f"file {os.path.realpath(file_name)}")

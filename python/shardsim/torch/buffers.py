"""A tensor as a stretch of memory that a call reads or writes."""

import ctypes
import functools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

Tensor = Any


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own work on tensors, which neither the watchers nor autograd should see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def is_a(value: object, name: str) -> bool:
    """By the class's name, so that its module need not be imported."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


@functools.cache
def wraps_tensors(kind: Any) -> bool:
    """As DTensor does."""
    is_plain = kind.__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    return not is_plain and kind.__name__ != "FakeTensor"


def has_values(tensor: Any) -> bool:
    kind: Any = type(tensor)
    is_plain = issubclass(kind, torch.Tensor) and not wraps_tensors(kind)
    return is_plain and not tensor.is_meta and torch._C._has_storage(tensor)


def storages_of(tensors: Iterable[Tensor]) -> set[int]:
    with unobserved():
        return {each.untyped_storage()._cdata for each in tensors if has_values(each)}


def memory_order(tensor: Tensor) -> list[int]:
    """A first axis of size 1 stays first, whatever its stride, since tensors are split along it."""
    kept = [0] if tensor.shape[:1] == (1,) else []
    return kept + sorted(range(len(kept), tensor.dim()), key=lambda axis: -tensor.stride(axis))


def permutation_of(tensor: Tensor) -> tuple[list[int], list[int]]:
    """The sizes of the axes that a dense tensor has out of order, and their order in memory.

    Axes that lie together count as one. So two tensors' memory can be copied from one to the other,
    a stretch of rows at a time, exactly if these are equal.
    """
    if tensor.is_contiguous():
        return [], []
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if size > 1:
            is_joined = bool(axes) and axes[-1][1] == size * stride
            axes.append((size * axes.pop()[0] if is_joined else size, stride))
    if axes[0][1] == max(stride for _, stride in axes):
        del axes[0]
    return [size for size, _ in axes], sorted(range(len(axes)), key=lambda axis: -axes[axis][1])


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in whatever order."""
    return bool(tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous())


def bytes_of(tensor: Tensor) -> bytes:
    """In the order of its indexes."""
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    # string_at takes the size as a C int, and an array does not.
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr() or 1))


def tensor_of(data: memoryview, dtype: Any) -> Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype)


def fill(tensor: Tensor, values: Tensor) -> None:
    """Leaves the version alone, as a real backend does."""
    with torch.inference_mode():
        tensor.data.copy_(values.view(tensor.shape))


def checksum(tensor: Tensor) -> int | None:
    """None if its storage has been freed."""
    if extent_of(tensor).end > tensor.untyped_storage().nbytes():
        return None
    return zlib.crc32(bytes_of(tensor))


class Extent(NamedTuple):
    """Where a tensor lies in its storage, in bytes."""

    storage: int
    begin: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_dense: bool

    def overlaps(self, other: "Extent") -> bool:
        begin, end = min(self.begin, other.begin), max(self.end, other.end)
        if self.storage != other.storage or max(self.begin, other.begin) >= min(
            self.end, other.end
        ):
            return False
        if self.is_dense and other.is_dense:
            return True
        # Two columns of a matrix span the same stretch, and share nothing.
        marks = torch.zeros(end - begin, dtype=torch.bool, device="cpu")
        marks.as_strided(self.shape, self.strides, self.begin - begin).fill_(True)
        return bool(marks.as_strided(other.shape, other.strides, other.begin - begin).any())


def extent_of(tensor: Tensor) -> Extent:
    size = tensor.element_size()
    shape, strides = (*tensor.shape, size), (*(each * size for each in tensor.stride()), 1)
    begin = tensor.storage_offset() * size
    last = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    if tensor.numel() == 0:
        begin, last = 0, -1
    storage = tensor.untyped_storage()._cdata
    return Extent(storage, begin, begin + last + 1, shape, strides, is_dense(tensor))


def describe(tensor: Tensor) -> str:
    return f"{name_of(tensor.dtype)}{list(tensor.shape)}"


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")

"""A module's inputs and outputs: tensors, nested in containers, TorchRec's types or awaitables."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardsim.torch import buffers
from shardsim.torch.buffers import Tensor, is_a
from shardsim.torch.values.coverage import NotComparable

Leaves = dict[str, Tensor]  # By a path, such as "[0]['clicks'].values".
Convert = Callable[[str, Tensor], Tensor]


@dataclasses.dataclass
class Awaited:
    """In an awaitable's place."""

    is_lazy: bool
    value: Any = None
    has_come: bool = False


@dataclasses.dataclass
class Opaque:
    """In the place of an object whose tensors cannot be found."""

    kind: str


def _rebuilt(value: Any, part: Callable[[str, Any], Any]) -> Any:
    """The container with `part(step, item)` for each item, where `step` extends a path."""
    if isinstance(value, dict):
        return {key: part(f"[{key!r}]", each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [part(f"[{index}]", each) for index, each in enumerate(value)]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    if is_a(value, "KeyedTensor"):
        values = part("", value.values())
        return type(value)([*value.keys()], [*value.length_per_key()], values, value.key_dim())
    if is_a(value, "JaggedTensor") or is_a(value, "KeyedJaggedTensor"):
        steps = {name: name.replace("_", ".") for name in ("_values", "_weights")}
        result = copy.copy(value)
        vars(result).update(
            _lengths=part(".lengths", value.lengths()), _offsets=None, _jt_dict=None
        )
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        steps = {each.name: f".{each.name}" for each in dataclasses.fields(value)}
        result = copy.copy(value)
    else:
        is_simple = isinstance(value, int | float | str | None | torch.dtype | torch.device)
        return value if is_simple else Opaque(type(value).__name__)
    for name, step in steps.items():
        object.__setattr__(result, name, part(step, getattr(value, name)))
    return result


def record(
    value: Any, on_tensor: Callable[[str, Tensor], object] | None = None, path: str = ""
) -> Any:
    """A detached copy. That of an awaitable is filled in when the script waits for it."""
    if isinstance(value, torch.Tensor):
        if not buffers.has_values(value):
            return Opaque(f"{type(value).__name__} on {value.device}")
        if on_tensor:
            on_tensor(path, value)
        with buffers.unobserved():
            return value.detach().clone()
    if not is_a(value, "Awaitable"):
        return _rebuilt(value, lambda step, each: record(each, on_tensor, path + step))
    awaited = Awaited(is_a(value, "LazyAwaitable"))

    def fill(result: Any) -> Any:
        if not awaited.has_come:
            awaited.value, awaited.has_come = record(result, on_tensor, path), True
        return result

    if (known := vars(value).get("_result")) is None:
        value.callbacks.append(fill)
    else:
        fill(known)
    return awaited


@functools.cache
def _lazy_class() -> Any:
    types: Any = sys.modules["torchrec.distributed.types"]
    return type("Lazy", (types.LazyGetItemMixin, types.LazyNoWait), {})


def restored(value: Any, convert: Convert, orders: Iterable[list[str]] = (), path: str = "") -> Any:
    """From a record. What is keyed by the names in one of `orders` comes in that order."""
    if isinstance(value, torch.Tensor):
        return convert(path, value)
    if isinstance(value, Opaque):
        raise NotComparable(f"it takes or gives a {value.kind}")
    if isinstance(value, Awaited):
        kind = _lazy_class() if value.is_lazy else sys.modules["torchrec.distributed.types"].NoWait
        return kind(restored(value.value, convert, orders, path))
    value = _rebuilt(value, lambda step, each: restored(each, convert, orders, path + step))
    keys = [*value.keys()] if isinstance(value, dict) or is_a(value, "KeyedTensor") else []
    for order in orders:
        if set(order) == set(keys) and order != keys:
            if isinstance(value, dict):
                return {key: value[key] for key in order}
            parts, axis = [value[key] for key in order], value.key_dim()
            return type(value)(order, [x.shape[axis] for x in parts], torch.cat(parts, axis), axis)
    return value


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Itself and all within it, with their paths. What has keys is taken apart by them."""
    yield path, value
    inner: list[tuple[str, Any]] = []
    if isinstance(value, Awaited):
        inner = [("", value.value)]
    elif is_a(value, "Awaitable"):
        inner = [("", value.wait())]
    elif not isinstance(value, Opaque):
        is_keyed = is_a(value, "KeyedTensor") or is_a(value, "KeyedJaggedTensor")
        _rebuilt(value.to_dict() if is_keyed else value, lambda *each: inner.append(each))
    for step, each in inner:
        yield from _parts(each, path + step)


def leaves(value: Any) -> Leaves:
    kinds = (torch.Tensor, int, float)
    return {path: torch.as_tensor(x) for path, x in _parts(value) if isinstance(x, kinds)}


def gaps_in(value: Any) -> list[str]:
    """The paths beneath which a record lacks tensors."""
    return [
        path
        for path, part in _parts(value)
        if isinstance(part, Opaque) or (isinstance(part, Awaited) and not part.has_come)
    ]


def has_variable_batch(value: Any) -> bool:
    batches = (part for _, part in _parts(value) if is_a(part, "KeyedJaggedTensor"))
    return any(each.variable_stride_per_key() for each in batches)


def is_reordered(value: Any, orders: Iterable[list[str]]) -> bool:
    own = orders_in(value)
    return any(set(order) == set(each) and order != each for order in orders for each in own)


def orders_in(value: Any) -> list[list[str]]:
    parts = (part for _, part in _parts(value))
    return [[*each.keys()] for each in parts if isinstance(each, dict) or is_a(each, "KeyedTensor")]

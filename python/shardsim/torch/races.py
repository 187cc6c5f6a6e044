"""happens-before: until a call is waited for, its outputs are untouched and its inputs unwritten.

A dispatch mode sees every operator, so the finding does not depend on the schedule or the values.
Writes that bypass the dispatcher, as through NumPy, are found by checksum when the call is waited
for. Reads through a NumPy array that was made before the call are not seen.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from shardsim.protocol import Json
from shardsim.torch import buffers, link
from shardsim.torch.buffers import Extent, Tensor
from shardsim.torch.patches import around

# These look at a tensor's shape and type, and not at its elements.
_BLIND = frozenset(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty "
    "new_empty_strided new_zeros new_ones new_full size sym_size stride sym_stride numel sym_numel "
    "dim storage_offset sym_storage_offset is_contiguous sym_is_contiguous is_same_size is_set_to "
    "is_pinned is_complex is_floating_point result_type device layout record_stream wait_tensor "
    "_has_compatible_shallow_copy_type _has_same_storage_numel _wrap_tensor_autograd".split()
)
_BLIND_TO_OTHER = frozenset("type_as expand_as view_as reshape_as resize_as_ to".split())

_READING_FUNCTIONS = frozenset(
    [
        torch.tensor,
        torch.as_tensor,
        torch.asarray,
        torch.Tensor.new_tensor,
        torch.tensor_split,
        torch.Tensor.tensor_split,
    ]
)


@dataclass(eq=False)
class Watch:
    """One buffer of a call in flight. It does not keep the buffer's memory alive."""

    call: str
    place: Json
    is_output: bool
    description: str
    extent: Extent
    storage: Any


_watches: dict[int, list[Watch]] = {}


def watch(tensor: Tensor, is_output: bool, call: str, place: Json) -> Watch:
    extent, storage = buffers.extent_of(tensor), StorageWeakRef(tensor.untyped_storage())
    new = Watch(call, place, is_output, buffers.describe(tensor), extent, storage)
    _watches.setdefault(extent.storage, []).append(new)
    link.process.counts["happens-before"] += 1
    return new


def release(watches: Sequence[Watch]) -> None:
    for each in watches:
        others = [other for other in _watches.pop(each.extent.storage, ()) if other is not each]
        if others:
            _watches[each.extent.storage] = others
    # Those of calls that nobody waits for go with their memory.
    for storage, same in list(_watches.items()):
        if same[0].storage.expired():
            _watches.pop(storage, None)


def forget_all() -> None:
    _watches.clear()


def report(watched: Watch, access: str) -> NoReturn:
    """`access` is such as "read (in div)"."""
    role = "output" if watched.is_output else "input"
    link.fail(
        "happens-before",
        f"{access} the {role} of {watched.call}, {watched.description}, before waiting for that "
        "call. Call wait() on its handle first.",
        earlier=watched.place | {"text": f"the call, {watched.place['text']}"},
    )


def _conflict(tensor: Tensor, writes: bool) -> Watch | None:
    if not torch._C._has_storage(tensor):
        return None
    for each in _watches.get(tensor.untyped_storage()._cdata, ()):
        if (writes or each.is_output) and each.extent.overlaps(buffers.extent_of(tensor)):
            return each
    return None


def require_free(tensor: Tensor, writes: bool, user: str) -> None:
    if watched := _watches and _conflict(tensor, writes):
        report(watched, f"{'wrote' if writes else 'read'}, in {user},")


@functools.cache
def _accesses(operator: Any) -> list[tuple[int, str, bool]]:
    """For each argument whose elements it may use: its position, its name, and if it writes."""
    if not isinstance(operator, torch._ops.OpOverload) or torch.Tag.inplace_view in operator.tags:
        return []
    name = operator.overloadpacket.__name__
    return [
        (position, argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for position, argument in enumerate(operator._schema.arguments)
        if "Tensor" in str(argument.type)
        and (name not in _BLIND or argument.is_out)
        and (name not in _BLIND_TO_OTHER or position == 0)
    ]


def _run_checked(operator: Any, args: Sequence[Any], kwargs: Json) -> Any:
    reads = []
    with torch._C.DisableTorchFunction():
        for position, name, writes in _accesses(operator):
            for tensor in buffers.tensors_in(
                args[position] if position < len(args) else kwargs.get(name)
            ):
                if writes:
                    require_free(tensor, True, operator.overloadpacket.__name__)
                elif watched := _conflict(tensor, False):
                    reads.append(watched)
    result = operator(*args, **kwargs)
    for watched in reads:
        # An operator that only makes views has read nothing.
        with torch._C.DisableTorchFunction():
            is_view = not operator._schema.is_mutable and {watched.extent.storage} == {
                torch._C._has_storage(each) and each.untyped_storage()._cdata
                for each in buffers.tensors_in(result)
            }
        if not is_view:
            name = operator.overloadpacket.__name__.replace("_local_scalar_dense", "item")
            report(watched, f"read, in {name},")
    return result


def check_function(function: Any, args: Sequence[Any]) -> None:
    """Some functions read the tensors in a list, or of sizes, without calling an operator."""
    if _watches and function in _READING_FUNCTIONS:
        for tensor in buffers.tensors_in(
            [a for i, a in enumerate(args) if i or isinstance(a, list | tuple)]
        ):
            require_free(tensor, False, function.__name__)


class Watcher(TorchDispatchMode):
    """It stays on all the time, since autograd undoes changes to the stack of modes."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: Any = (), kwargs: Json | None = None
    ) -> Any:
        if types and any(map(buffers.wraps_tensors, types)):
            return NotImplemented  # It comes back with its plain tensors.
        if _watches:
            return _run_checked(operator, args, kwargs or {})
        return getattr(operator, "_op", operator)(*args, **(kwargs or {}))


def _checking(name: str) -> Callable[..., Any]:
    original = getattr(torch.Tensor, name)

    @functools.wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _watches:
            with buffers.unobserved():
                require_free(self, False, name.replace("__reduce_ex__", "pickling"))
        return original(self, *args, **kwargs)

    return method


def _unobserved(original: Callable[..., Any], *args: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return original(*args)


def install() -> None:
    # The profiler's marks touch no tensor, and TorchRec makes more of them than of real operators.
    for name in ("__enter__", "__exit__"):
        around(torch.autograd.profiler.record_function, name, _unobserved)
    # These methods read a tensor without calling an operator.
    for name in ("tolist", "numpy", "__repr__", "__reduce_ex__", "__deepcopy__", "__dlpack__"):
        setattr(torch.Tensor, name, _checking(name))

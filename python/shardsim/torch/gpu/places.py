"""Follows which device each tensor would be on.

A tensor's storage is marked with its place as far as that is certain: "cpu", a GPU's place as
devices.py names it, or "". A GPU's tensor that was sent to an unknown device is taken to have
stayed, but is marked as doubtful, and so is all that is computed from it: it may be on the host
or on the current GPU instead.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils._device
import torch.utils._pytree
from torch.overrides import TorchFunctionMode

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link, races
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import autocast, devices, mixing
from shardsim.torch.gpu.devices import HOST, stand_in, stand_in_for
from shardsim.torch.patches import Original

# A call counts as the script's own if it comes through these only. They neither move a tensor nor
# choose a device: torchmetrics leaves that to the script, and its calls pass through the next two.
PASSIVE = (
    "/torchmetrics/",
    "/lightning_utilities/",
    "/contextlib.py",
    copy.__file__,
    "torch/overrides.py",
    "torch/_tensor.py",
    "/functional.py",
)
# These make tensors where their caller says, with or without a GPU.
_OBEDIENT = (
    *PASSIVE,
    "torch/nn/modules/",
    "torch/nn/parameter.py",
    "torch/nn/utils/rnn.py",
    "torch/optim/",
    "torch/utils/_contextlib.py",
    "torch/utils/data/",
)
# These ask where a tensor is, and leave it there.
_NEVER_MOVE = (
    *PASSIVE,
    "c10d",
    "nn/modules/",
    "torch/_tensor_str.py",
    "torch/serialization.py",
)
_LAZY_VALUES = "torchrec/distributed/types.py"
_CONVERTERS = (torch.tensor, torch.as_tensor, torch.asarray)
_LITERAL_CPU = sys.intern("cpu")
# Those of the functional collective that is running. Its group gets copies, which C++ makes unseen.
functional_inputs: ContextVar[Sequence[Tensor]] = ContextVar("functional_inputs", default=())


def place_of(tensor: Tensor) -> str:
    if not devices.may_be_used():
        return "cpu"
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", "") if _is_plain(tensor) else ""


def _is_doubtful(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return _is_plain(tensor) and getattr(tensor.untyped_storage(), "is_doubtful", False)


def sure_place_of(storage: Any) -> str:
    return "" if getattr(storage, "is_doubtful", True) else storage.place


def device_type_of(tensor: Tensor) -> str:
    """It would be "cuda" or "cpu" in production. Empty if that is not known."""
    return place_of(tensor).partition(":")[0]


def index_of(tensor: Tensor) -> int | None:
    """That of the GPU which it would be on, if that is known."""
    return devices.index_in(place_of(tensor))


def place_named(device: object, through: tuple[str, ...] = ()) -> str:
    if isinstance(device, torch.Tensor):
        return place_of(device)
    if gpu := stand_in_for(device):
        return devices.place_of(gpu)
    # Only the script's own literal is certain. A library may have named a GPU had it been told of
    # one, and a computed string may be a library's.
    is_host = device is HOST or (device is _LITERAL_CPU and frames.caller_is_users(through))
    return "cpu" if is_host else ""


def mark(storage: Any, place: str, is_doubtful: bool = False) -> None:
    storage.place, storage.is_doubtful = place, is_doubtful
    if place.startswith("cuda"):
        devices.note_use(place)


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(value)


def forget_host(tensors: Any) -> None:
    """For tensors that might have been moved to a GPU, had there been one.

    PyTorch's wrappers do not look inside TorchRec's batches.
    """
    leaves = torch.utils._pytree.tree_leaves(
        tensors, lambda x: buffers.is_a(x, "KeyedJaggedTensor")
    )
    with torch._C.DisableTorchFunction():
        for tensor in filter(_is_plain, leaves):
            if device_type_of(tensor) == "cpu":
                mark(tensor.untyped_storage(), "")


def on_host(result: Any, through: tuple[str, ...] = ()) -> Any:
    """For what is made on the host by a call that no function mode sees."""
    with torch._C.DisableTorchFunction():
        return _marked(result, "cpu" if frames.caller_is_users(through) else "")


def _marked(result: Any, place: str, inputs: Sequence[Tensor] = ()) -> Any:
    """A view of an input, or the input itself, stays where it is."""
    if devices.may_be_used() and place:
        sources = [each.untyped_storage() for each in filter(_is_plain, inputs)]
        for tensor in filter(_is_plain, buffers.tensors_in(result)):
            storage = tensor.untyped_storage()
            if all(storage is not each for each in sources):
                mark(storage, place, any(getattr(each, "is_doubtful", False) for each in sources))
    return result


def _require_one_device(name: str, tensors: Sequence[Tensor]) -> None:
    if len(tensors) < 2 or not devices.is_gpu_named():
        return
    places = list(map(place_of, tensors))
    problem = len(set(places)) > 1 and mixing.problem_with(name, tensors, places)
    if not (problem and frames.caller_is_users(through=(*_OBEDIENT, _LAZY_VALUES))):
        return
    if not devices.are_places_certain():
        places = ["" if place == "cpu" else place for place in places]
    alternatives = [
        [other if _is_doubtful(tensors[at]) else place for at, place in enumerate(places)]
        for other in ("cpu", devices.current_place())
    ]
    if mixing.is_known(name) and all(
        mixing.problem_with(name, tensors, each) for each in (places, *alternatives)
    ):
        error = RuntimeError(f"{problem}, and needs one device. Move them with .to(device).")
        raise link.failing("rank-error", error)
    link.note_doubt(name.strip("_"), "tensors on one device")


def require_on_host(
    name: str,
    tensor: Any,
    kind: type[Exception] = RuntimeError,
    through: tuple[str, ...] = ("/numpy/",),
) -> None:
    is_on_gpu = devices.is_gpu_named() and device_type_of(tensor) == "cuda"
    if not (is_on_gpu and frames.caller_is_users(through=(*_OBEDIENT, *through))):
        return
    if not _is_doubtful(tensor) and devices.are_places_certain():
        error = kind(f"{name} cannot take a tensor on {place_of(tensor)}. Call .cpu() first.")
        raise link.failing("rank-error", error)
    link.note_doubt(name, "a tensor on the host")


def require_ids_beside_tables(features: Any, device: object) -> None:
    """For a sharded module of TorchRec's, which leaves it to its caller to move them."""
    if not (devices.are_places_certain() and buffers.is_a(features, "KeyedJaggedTensor")):
        return
    if stand_in_for(device) and place_of(features.values()) == "cpu":
        error = RuntimeError("a sharded module on a GPU got ids on the host. Call .to(device).")
        raise link.failing("rank-error", error)


def _place_of_result(func: Original, args: Any, inputs: Sequence[Tensor]) -> str:
    converts = func in _CONVERTERS and args and isinstance(args[0], torch.Tensor)
    if not inputs or (func in torch.utils._device._device_constructors() and not converts):
        return place_named(torch.utils._device.CURRENT_DEVICE or "cpu", _OBEDIENT)
    # A scalar, which may be a size, mixes with any device. So do indexes, which never come first.
    decisive = [each for each in inputs if _is_plain(each) and each.dim() > 0]
    places = list(map(place_of, decisive or inputs))
    gpus = [each for each in places if each.startswith("cuda")]
    if gpus and not (decisive and places[0] == "cpu" and decisive[0].numel()):
        return max(gpus, key=len)  # One with an index, if there is one.
    return "" if "" in places else place_named("cpu", _OBEDIENT)


def _move(tensor: Tensor, moved: Tensor, place: str) -> Tensor:
    """A move to or from a GPU is a copy, which a collective in place must not undo."""
    if not devices.may_be_used() or not _is_plain(moved) or moved.is_meta:
        return moved
    before = place_of(tensor)
    crosses = before.startswith("cuda") != place.startswith("cuda")
    crosses |= ":" in before and ":" in place and before != place
    if moved is tensor and crosses and (before or frames.caller_is_users()):
        moved = tensor.clone()
    mark(moved.untyped_storage(), place)
    if crosses and moved is not tensor and moved.grad_fn is not None:
        moved.grad_fn.register_hook(lambda gradients, _: _moved_back(gradients[0], before))
    return moved


def _moved_back(gradient: Tensor | None, place: str) -> tuple[Tensor] | None:
    with torch._C.DisableTorchFunction():
        if gradient is None or not _is_plain(gradient):
            return None
        copied = gradient.clone()
        mark(copied.untyped_storage(), place)
        return (copied,)


def _to(func: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if device := stand_in_for(target):
        args, kwargs = (
            ((device, *args[1:]), kwargs) if args else (args, kwargs | {"device": device})
        )
    place = place_named(target)
    # Where a GPU's tensor is sent to a CPU device of unknown origin, that stands for the same GPU.
    is_named = isinstance(target, str) and frames.caller_is_users()
    stays = not place and not is_named and device_type_of(tensor) == "cuda"
    if target is None or isinstance(target, torch.dtype):
        return _marked(func(tensor, *args, **kwargs), place_of(tensor), [tensor])
    moved = _move(tensor, func(tensor, *args, **kwargs), place_of(tensor) if stays else place)
    if stays and _is_plain(moved):
        moved.untyped_storage().is_doubtful = True
    return moved


def _cuda(func: Original, tensor: Tensor, device: object = None, *args: Any, **kwargs: Any) -> Any:
    return _to(torch.Tensor.to, tensor, stand_in_for(device) or stand_in(None))


def _device(func: Original, *args: Any, **kwargs: Any) -> Any:
    kind, index, *_ = (*args, *kwargs.values(), None, None)
    if isinstance(kind, str) and kind == "cuda":
        return stand_in(index)
    if index is None and place_named(kind) == "cpu":
        return HOST
    return stand_in_for(kind) or func(*args, **kwargs)


def _parse_to(func: Original, *args: Any, **kwargs: Any) -> Any:
    target = args[0] if args else kwargs.get("device")
    place = place_named(target, through=("nn/modules/",))
    if place and isinstance(target, torch.Tensor):
        return (HOST if place == "cpu" else stand_in(index_of(target)), *func(*args, **kwargs)[1:])
    device = HOST if place == "cpu" else stand_in_for(target)
    if device is None:
        return func(*args, **kwargs)
    kwargs.pop("device", None)
    return (device, *func(device, *args[1:], **kwargs)[1:])


def _note_question(tensor: Tensor) -> None:
    """A library that asks where a tensor is takes every GPU for the host, and may skip a move."""
    is_on_host = devices.may_be_used() and device_type_of(tensor) == "cpu"
    if is_on_host and not frames.caller_is_users(through=_NEVER_MOVE):
        forget_host(tensor)


def _if_on_device(answer: Callable[[Tensor], Any]) -> Original:
    def handle(func: Original, tensor: Tensor) -> Any:
        _note_question(tensor)
        is_told = device_type_of(tensor) == "cuda" and frames.caller_is_users((_LAZY_VALUES,))
        return answer(tensor) if is_told else func(tensor)

    return handle


def _device_of(func: Original, tensor: Tensor) -> Any:
    """Libraries get the stand-in too, so that what they make on a tensor's device is marked."""
    device = func(tensor)
    if not devices.may_be_used() or devices.real_type.__get__(device) != "cpu":
        return device
    device_type = device_type_of(tensor)
    if device_type == "cpu" and frames.caller_is_users():
        # The script may then skip a move that it would make in production.
        asked = weakref.ref(tensor.untyped_storage())
        devices.at_doubt(lambda: mark(asked(), "") if asked() is not None else None)
        return HOST
    _note_question(tensor)
    return stand_in(index_of(tensor)) if device_type == "cuda" else device


def name_of_type(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


def _type(func: Original, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return _if_on_device(lambda _: func(tensor).replace(".", ".cuda.", 1))(func, tensor)
    if isinstance(dtype, torch.dtype):
        return _marked(func(tensor, dtype, *args), place_of(tensor), [tensor])
    name = name_of_type(dtype)
    moved = func(tensor, name.replace(".cuda", ""), *args)
    return _move(tensor, moved, place_named("cuda" if ".cuda" in name else "cpu"))


def _pin(func: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    require_on_host("pin_memory", tensor)
    return tensor


def _repack(func: Original, steps: Tensor, lengths: Tensor, *args: Any) -> Any:
    """A packed sequence keeps its lengths on the host."""
    require_on_host("the argument `lengths`", lengths)
    repacked, sizes = func(steps, lengths, *args)
    return _marked(repacked, place_of(steps), [steps]), _marked(sizes, "cpu")


def _collect(func: Original, inputs: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    token = functional_inputs.set(inputs)
    try:
        return func(*args, **kwargs)
    finally:
        functional_inputs.reset(token)


def _compute(func: Original, args: Any, kwargs: Json, unread: str = "") -> Any:
    """For a call that names no device. The argument `unread` may be anywhere."""
    if not devices.may_be_used():
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    read = [value for key, value in kwargs.items() if key != unread]
    inputs = list(buffers.tensors_in([*args, *read]))
    _require_one_device(name, inputs)
    if torch.is_autocast_enabled("cpu") and "cuda" in map(device_type_of, inputs):
        args, kwargs = autocast.arguments_of(name, args, kwargs)
    if getattr(func, "__module__", None) == "torch._ops._c10d_functional":
        func = functools.partial(_collect, func, inputs)
    result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor | tuple | list):
        return result
    return _marked(result, _place_of_result(func, args, inputs), inputs)


def _make_on(device: object, func: Original, args: Any, kwargs: Json) -> Any:
    result = func(*args, **kwargs)
    if func in _CONVERTERS and result is next(buffers.tensors_in([*args, *kwargs.values()]), None):
        return _to(torch.Tensor.to, result, device)
    return _marked(result, place_named(device, _OBEDIENT))


def _note_generator(func: Original, result: Any) -> None:
    """One that was made for a stand-in cannot be told from one of the host."""
    is_on_gpu = "cuda" in map(device_type_of, buffers.tensors_in(result))
    if is_on_gpu and frames.caller_is_users(through=(*_OBEDIENT, "torch/nn/init.py")):
        link.note_doubt(func.__name__, "a generator on the GPU")


def _assign(func: Original, tensor: Tensor, index: Any, value: Any) -> None:
    """Assigning to a slice is a copy, which may cross devices. Assigning to listed rows is not."""
    if devices.is_gpu_named():
        indexes = list(buffers.tensors_in(index))
        _require_one_device("setitem", [tensor, *indexes])
        parts = index if isinstance(index, tuple) else (index,)
        has_list = any(each.dim() for each in indexes) or list in map(type, parts)
        if has_list and isinstance(value, torch.Tensor) and value.numel() > 1:
            _require_one_device("assignment", [tensor, value])
    func(tensor, index, value)


def _set_gradient(func: Original, tensor: Tensor, gradient: Any) -> None:
    _require_one_device("assignment", list(buffers.tensors_in([tensor, gradient])))
    func(tensor, gradient)


def _attend_by_heads(func: Original, *args: Any, **kwargs: Any) -> Any:
    reads_mask = kwargs["need_weights"] or kwargs["key_padding_mask"] is not None
    unread = "attn_mask" if kwargs["is_causal"] and not reads_mask else ""
    return _compute(func, args, kwargs, unread)


def _attend(func: Original, *args: Any, **kwargs: Any) -> Any:
    """DTensor can shard CUDA's attention by sample and by head, but has no rule for the CPU's."""
    inputs = buffers.tensors_in([*args, *kwargs.values()])
    layouts = {getattr(each, "placements", None) for each in inputs}
    layout = layouts.pop() if len(layouts) == 1 and len(args) >= 3 else None
    if (
        not devices.is_asked_for()
        or layout is None
        or not all(each.is_replicate() or each.is_shard(0) or each.is_shard(1) for each in layout)
    ):
        return _compute(func, args, kwargs)
    local = func(*(each.to_local() for each in args[:3]), *args[3:], **kwargs).contiguous()
    whole = torch.empty(*args[0].shape[:-1], local.shape[-1], device="meta")
    return type(args[0]).from_local(
        local, args[0].device_mesh, layout, shape=whole.shape, stride=whole.stride()
    )


_HANDLERS: dict[Any, Original] = {
    torch.Tensor.to: _to,
    torch.Tensor.type_as: _to,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.cpu: lambda func, tensor, **kwargs: _move(tensor, func(tensor, **kwargs), "cpu"),
    torch.Tensor.type: _type,
    torch.Tensor.pin_memory: _pin,
    torch.Tensor.__setitem__: _assign,
    torch.Tensor.grad.__set__: _set_gradient,
    torch._pack_padded_sequence: _repack,
    torch._pad_packed_sequence: _repack,
    torch.Tensor.is_cuda.__get__: _if_on_device(lambda _: True),
    torch.Tensor.is_cpu.__get__: _if_on_device(lambda _: False),
    torch.Tensor.device.__get__: _device_of,
    torch.Tensor.get_device: _if_on_device(lambda tensor: index_of(tensor) or 0),
    torch.device: _device,
    torch.nn.functional.scaled_dot_product_attention: _attend,
    torch.nn.functional.multi_head_attention_forward: _attend_by_heads,
    torch._C._nn._parse_to: _parse_to,
}


class Mapper(TorchFunctionMode):
    def __torch_function__(
        self, func: Original, types: Sequence[type], args: Any = (), kwargs: Json | None = None
    ) -> Any:
        if types and not all(issubclass(each, torch.Tensor) for each in types):
            return NotImplemented  # Such as TorchRec's lazy values, which call again with tensors.
        races.check_function(func, args)
        if handler := _HANDLERS.get(func):
            return handler(func, *args, **(kwargs or {}))
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if (device := kwargs.get("device")) is not None:
            kwargs["device"] = stand_in_for(device) or device
        elif func in _CONVERTERS:
            device = torch.utils._device.CURRENT_DEVICE
        if device is None or not devices.may_be_used():
            result = _compute(func, args, kwargs)
        else:
            result = _make_on(device, func, args, kwargs)
        if kwargs.get("generator") is not None:
            _note_generator(func, result)
        return result

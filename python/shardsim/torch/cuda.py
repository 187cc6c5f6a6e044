"""Runs a script that was written for CUDA on the CPU.

The script's own code is told that it has GPUs, so that it takes the branches that it will take in
production. Libraries are told the truth, or they would call CUDA. A CUDA device becomes a stand-in:
a CPU device that is known by its identity.
"""

import collections
import contextlib
import ctypes
import gc
import inspect
import re
import sys
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, gpu_modules, link, races, work
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import Original, around, when_imported

_NAME = re.compile(r"cuda(?::(\d+))?")
_MEMORY_BYTES = 80 << 30
_real_type, _real_index = torch.device.type, torch.device.index
_stand_ins: dict[int | None, Any] = {}
_indexes: dict[int, int | None] = {}  # By the stand-in's id.
_current = SimpleNamespace(index=0, is_asked_for=False)


def is_asked_for() -> bool:
    return bool(_current.is_asked_for)


def note_request() -> None:
    if _current.is_asked_for:
        return
    _current.is_asked_for = True
    frames.expect_a_gpu()
    link.process.notes.add(
        "the script asked for CUDA, and ran on the CPU: CUDA's kernels, memory and streams, and "
        "which device each tensor is on"
    )


def _device_count() -> int:
    return int(link.process.settings["device_count"])


def _stand_in(index: int | None) -> Any:
    if (index or 0) >= _device_count() and link.process.settings["counts_devices"]:
        error = RuntimeError(f"invalid device ordinal {index} on a host of {_device_count()} GPUs")
        raise link.failing("rank-error", error)
    if frames.caller_is_users():
        note_request()
    if index not in _stand_ins:
        with torch._C.DisableTorchFunction():
            _stand_ins[index] = torch.device("cpu")
        _indexes[id(_stand_ins[index])] = index
    return _stand_ins[index]


def stand_in_for(device: object) -> Any:
    """None unless it names a CUDA device."""
    if isinstance(device, torch.device):
        if _real_type.__get__(device) == "cuda":
            return _stand_in(_real_index.__get__(device))
        return device if id(device) in _indexes else None
    if isinstance(device, str) and (name := _NAME.fullmatch(device)):
        return _stand_in(int(name[1]) if name[1] else None)
    return _stand_in(device) if type(device) is int else None


def is_on_device(tensor: Tensor) -> bool:
    """As far as is known: the mark follows a function's first argument to its result."""
    if not _current.is_asked_for:
        return False
    with torch._C.DisableTorchFunction():
        return _is_plain(tensor) and hasattr(tensor.untyped_storage(), "is_on_device")


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(value)


def _marked(value: Any) -> Any:
    if _is_plain(value):
        value.untyped_storage().is_on_device = True
    return value


def _move(tensor: Tensor, moved: Tensor, to_device: bool) -> Tensor:
    """A move between the host and a GPU is a copy, which a collective in place must not undo."""
    crosses = is_on_device(tensor) != to_device and _is_plain(tensor)
    if moved is tensor and crosses and frames.caller_is_users():
        moved = tensor.clone()
    return _marked(moved) if to_device else moved


def _to(func: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = args[0] if args else kwargs.get("device")
    if device := stand_in_for(target):
        args, kwargs = (
            ((device, *args[1:]), kwargs) if args else (args, kwargs | {"device": device})
        )
    moved = func(tensor, *args, **kwargs)
    is_host = isinstance(target, str) and target == "cpu"
    return _move(tensor, moved, not is_host and (bool(device) or is_on_device(tensor)))


def _cuda(func: Original, tensor: Tensor, device: object = None, *args: Any, **kwargs: Any) -> Any:
    return _move(tensor, tensor.to(stand_in_for(device) or _stand_in(None)), True)


def _device(func: Original, *args: Any, **kwargs: Any) -> Any:
    kind, index, *_ = (*args, *kwargs.values(), None, None)
    if isinstance(kind, str) and kind == "cuda":
        return _stand_in(index)
    return stand_in_for(kind) or func(*args, **kwargs)


def _parse_to(func: Original, *args: Any, **kwargs: Any) -> Any:
    device = stand_in_for(args[0] if args else kwargs.get("device"))
    if device is None:
        return func(*args, **kwargs)
    kwargs.pop("device", None)
    return (device, *func(device, *args[1:], **kwargs)[1:])


def _if_on_device(answer: Callable[[], Any]) -> Original:
    return lambda func, tensor: (
        answer() if is_on_device(tensor) and frames.caller_is_users() else func(tensor)
    )


def _type(func: Original, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if getattr(dtype, "is_cuda", False):
        dtype = dtype.dtype
    return func(tensor, dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype, *args)


def _attend(func: Original, *args: Any, **kwargs: Any) -> Any:
    """DTensor can shard CUDA's attention by sample and by head, but has no rule for the CPU's."""
    layouts = {
        getattr(each, "placements", None) for each in buffers.tensors_in([*args, *kwargs.values()])
    }
    layout = layouts.pop() if len(layouts) == 1 and len(args) >= 3 else None
    if (
        not _current.is_asked_for
        or layout is None
        or not all(each.is_replicate() or each.is_shard(0) or each.is_shard(1) for each in layout)
    ):
        return func(*args, **kwargs)
    local = func(*(each.to_local() for each in args[:3]), *args[3:], **kwargs).contiguous()
    whole = torch.empty(*args[0].shape[:-1], local.shape[-1], device="meta")
    return type(args[0]).from_local(
        local, args[0].device_mesh, layout, shape=whole.shape, stride=whole.stride()
    )


_HANDLERS: dict[Any, Original] = {
    torch.Tensor.to: _to,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.cpu: lambda func, tensor, **kwargs: _move(tensor, func(tensor, **kwargs), False),
    torch.Tensor.type: _type,
    torch.Tensor.pin_memory: lambda func, tensor, *args, **kwargs: tensor,
    torch.Tensor.is_cuda.__get__: _if_on_device(lambda: True),
    torch.Tensor.device.__get__: _if_on_device(lambda: _stand_in(_current.index)),
    torch.Tensor.get_device: _if_on_device(lambda: _current.index),
    torch.device: _device,
    torch.nn.functional.scaled_dot_product_attention: _attend,
    torch._C._nn._parse_to: _parse_to,
}


class Mapper(TorchFunctionMode):
    def __torch_function__(
        self, func: Original, types: object, args: Any = (), kwargs: Json | None = None
    ) -> Any:
        races.check_function(func, args)
        if handler := _HANDLERS.get(func):
            return handler(func, *args, **(kwargs or {}))
        if not kwargs:
            result = func(*args)
        elif device := stand_in_for(kwargs.get("device")):
            return _marked(func(*args, **(kwargs | {"device": device})))
        else:
            result = func(*args, **{k: v for k, v in kwargs.items() if k != "pin_memory"})
            if kwargs.get("device") == "cpu":
                return result
        if _current.is_asked_for and args and _is_plain(result) and is_on_device(args[0]):
            _marked(result)
        return result


class _Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self._seconds = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return max(end._seconds - self._seconds, 1e-9) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    synchronize = wait


class _Stream(contextlib.nullcontext[Any]):
    cuda_stream = 0
    device: Any

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(self)

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        pass

    wait_stream = wait_event = synchronize


def _set_device(device: object) -> None:
    if stand_in := stand_in_for(device):
        _current.index = _indexes[id(stand_in)] or 0


def _properties(device: object = None) -> Any:
    return SimpleNamespace(
        name="simulated GPU", major=9, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=1
    )


def _giving(value: object) -> Original:
    return lambda *args, **kwargs: value


def _answers() -> Json:
    """What the script's own code finds in torch.cuda and torch.accelerator."""
    names: list[tuple[str, Any]] = [
        ("is_available is_initialized is_bf16_supported", _giving(True)),
        ("device_count", _device_count),
        ("current_device current_device_index current_device_idx", lambda: _current.index),
        ("set_device set_device_index set_device_idx", _set_device),
        ("current_accelerator", lambda check_available=False: _stand_in(None)),
        # It waits for NCCL's streams too.
        ("synchronize", lambda device=None: work.wait_for_all(lambda group: group["has_nccl"])),
        ("Stream current_stream default_stream stream device device_index", _Stream),
        ("Event", _Event),
        ("get_device_properties", _properties),
        ("get_device_name", _giving("simulated GPU")),
        ("get_device_capability", _giving((9, 0))),
        ("mem_get_info", _giving((_MEMORY_BYTES, _MEMORY_BYTES))),
        ("memory_allocated max_memory_allocated memory_reserved max_memory_reserved", _giving(0)),
        ("memory_summary", _giving("")),
        ("memory_stats", lambda device=None: collections.defaultdict(int)),
        ("init set_stream empty_cache reset_peak_memory_stats ipc_collect", _giving(None)),
        ("reset_max_memory_allocated set_per_process_memory_fraction", _giving(None)),
        ("manual_seed manual_seed_all", lambda seed: None),
        ("get_rng_state", lambda device=None: torch.get_rng_state()),
        ("get_rng_state_all", lambda: [torch.get_rng_state()]),
        ("set_rng_state set_rng_state_all", _giving(None)),
    ]
    answers = {name: answer for group, answer in names for name in group.split()}
    for kind in "Float Double Half BFloat16 Long Int Byte Bool".split():
        answers[f"{kind}Tensor"] = getattr(torch, f"{kind}Tensor")
    return answers


def _answer_by_caller(module: ModuleType, answers: Json) -> None:
    def attribute(name: str) -> property:
        def get(self: ModuleType) -> Any:
            is_users = frames.is_users(sys._getframe(1).f_code.co_filename)
            return answers[name] if is_users else vars(self)[name]

        return property(get, lambda self, value: vars(self).update({name: value}))

    attributes = {name: attribute(name) for name in answers if name in vars(module)}
    module.__class__ = type("module", (type(module),), attributes)


def _disguise_stand_ins() -> None:
    """Scripts branch on `device.type`, and torch.device can be neither subclassed nor patched."""

    def attribute(real: Any, pretended: Original) -> property:
        def get(device: Any) -> Any:
            if id(device) in _indexes and frames.is_users(sys._getframe(1).f_code.co_filename):
                return pretended(device)
            return real.__get__(device)

        return property(get)

    (attributes,) = gc.get_referents(vars(torch.device))
    attributes["type"] = attribute(_real_type, _giving("cuda"))
    attributes["index"] = attribute(_real_index, lambda device: _indexes[id(device)])
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))


def _changing(**changes: Original) -> Original:
    """A wrapper that changes the named arguments."""

    def wrapper(original: Original, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        for name in changes.keys() & call.arguments.keys():
            call.arguments[name] = changes[name](call.arguments[name])
        return original(*call.args, **call.kwargs)

    return wrapper


def _on_cpu(device: Any) -> Any:
    if stand_in_for(device) is None:
        return device
    note_request()
    return "cpu"


def _plan_for(device: str) -> str:
    """TorchRec plans for the script's device, and its shards then land on the stand-ins."""
    chosen = link.process.settings["plan_for"]
    if not chosen and device == "cpu" and _current.is_asked_for and not frames.caller_is_users():
        chosen = "cuda"
    link.process.notes.add(
        f"TorchRec planned for {chosen or device}; --plan-for checks other plans"
    )
    return str(chosen or device)


def _backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    # A mode is off within a function that it has seen, and backward runs the script's hooks.
    with Mapper():
        return original(*args, **kwargs)


def install() -> None:
    for module in (torch.cuda, torch.accelerator):
        _answer_by_caller(module, _answers())
    _disguise_stand_ins()
    # Under a function mode, each rank would spend 20 ms on the table behind this.
    torch.overrides.is_tensor_method_or_property(torch.Tensor.add)
    around(torch.autograd, "_engine_run_backward", _backward)
    around(torch.autocast, "__init__", _changing(device_type=_on_cpu))
    around(torch.serialization, "default_restore_location", _changing(location=_on_cpu))
    around(torch.amp.GradScaler, "__init__", _changing(device=_on_cpu))
    around(torch.random, "fork_rng", _changing(devices=_giving([]), device_type=_giving("cuda")))
    torch.Tensor.record_stream = _giving(None)
    torch.cpu.Stream.device = _Stream.device = torch.device("cpu")
    gpu_modules.install(is_asked_for)
    around(torch.cuda.nvtx, "range_push", _giving(0))
    around(torch.cuda.nvtx, "range_pop", _giving(0))
    around(torch.distributed.DeviceMesh, "__init__", _changing(device_type=_on_cpu))
    around(
        torch.nn.parallel.DistributedDataParallel,
        "__init__",
        _changing(device_ids=_giving(None), output_device=_giving(None)),
    )
    when_imported(
        "torch.distributed.fsdp",
        lambda fsdp: around(
            fsdp.FullyShardedDataParallel,
            "__init__",
            _changing(device_id=lambda device: stand_in_for(device) or device),
        ),
    )
    when_imported(
        "torchrec.distributed.planner.types",
        lambda types: around(types.Topology, "__init__", _changing(compute_device=_plan_for)),
    )

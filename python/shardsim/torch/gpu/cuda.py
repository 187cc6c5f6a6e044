"""Runs a script that was written for CUDA on the CPU.

The script's own code is told that it has GPUs, so that it takes the branches that it will take in
production. Libraries are told the truth, or they would call CUDA.
"""

import collections
import inspect
import os
import sys
import time
from collections.abc import Iterable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import frames, link, work
from shardsim.torch.gpu import devices, gpu_modules, loaders, places, visible
from shardsim.torch.patches import Original, allow_changes, around, when_imported

_MEMORY_BYTES = 80 << 30
# PyTorch starts CUDA to answer these.
_START_CUDA = """init is_bf16_supported current_device current_device_index current_device_idx
    synchronize ipc_collect get_device_properties get_device_name get_device_capability
    mem_get_info set_per_process_memory_fraction get_rng_state get_rng_state_all""".split()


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


class _Stream(devices.Using):
    """Using a stream makes its GPU the current one."""

    cuda_stream = 0
    device: Any

    def __init__(self, device: object = None, *args: object, **kwargs: object) -> None:
        devices.start_cuda()
        place = devices.current_place() if device is None else places.place_named(device)
        super().__init__(devices.index_in(place))

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        pass

    wait_stream = wait_event = synchronize


class _GpuTensorType(type):
    """Stands for torch.cuda.FloatTensor or the like, by its name."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device", None)
        return getattr(torch, cls.__name__)(*args, **kwargs).cuda()

    def __instancecheck__(cls, value: Any) -> bool:
        return (
            isinstance(value, getattr(torch, cls.__name__))
            and places.device_type_of(value) != "cpu"
        )

    def __getattr__(cls, name: str) -> Any:
        return name == "is_cuda" or getattr(getattr(torch, cls.__name__), name)


def _properties(device: object = None) -> Any:
    return SimpleNamespace(
        name="simulated GPU", major=9, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=1
    )


def _giving(value: object) -> Original:
    return lambda *args, **kwargs: value


def _starting_cuda(answer: Original) -> Original:
    def start(*args: Any, **kwargs: Any) -> Any:
        devices.start_cuda()
        return answer(*args, **kwargs)

    return start


def _set_device(device: object) -> None:
    if device == -1:
        return
    lacks_index = devices.stand_in_for(device) is devices.stand_in(None)
    is_text_of_index = isinstance(device, str) and device.isdecimal()
    if lacks_index or is_text_of_index or places.place_named(device) == "cpu":
        error = ValueError("set_device needs an integer, or a GPU with an index such as cuda:0")
        raise link.failing("rank-error", error)
    devices.set_device(device)


def _require_host_states(new_states: Iterable[Any]) -> None:
    for state in new_states:
        places.require_on_host("set_rng_state", state, TypeError)


def _answers() -> Json:
    """What the script's own code finds in torch.cuda and torch.accelerator."""
    names: list[tuple[str, Any]] = [
        ("is_available", visible.is_available),
        ("is_initialized is_bf16_supported", _giving(True)),
        ("device_count", visible.device_count),
        ("current_device current_device_index current_device_idx", devices.current_index),
        ("set_device set_device_index set_device_idx", _set_device),
        ("current_accelerator", lambda check_available=False: devices.stand_in(None)),
        # It waits for NCCL's streams too.
        ("synchronize", lambda device=None: work.wait_for_all(lambda group: group["has_nccl"])),
        ("Stream current_stream default_stream", _Stream),
        ("stream", lambda stream: stream if isinstance(stream, _Stream) else devices.Using(None)),
        ("set_stream", lambda stream: stream.choose() if isinstance(stream, _Stream) else None),
        ("device_of", lambda tensor: devices.Using(places.index_of(tensor))),
        ("device device_index", devices.Using),
        ("Event", _Event),
        ("get_device_properties", _properties),
        ("get_device_name", _giving("simulated GPU")),
        ("get_device_capability", _giving((9, 0))),
        ("mem_get_info", _giving((_MEMORY_BYTES, _MEMORY_BYTES))),
        ("memory_allocated max_memory_allocated memory_reserved max_memory_reserved", _giving(0)),
        ("memory_summary", _giving("")),
        ("memory_stats", lambda device=None: collections.defaultdict(int)),
        ("init empty_cache reset_peak_memory_stats ipc_collect", _giving(None)),
        ("reset_max_memory_allocated set_per_process_memory_fraction", _giving(None)),
        ("manual_seed manual_seed_all", lambda seed: None),
        ("get_rng_state", lambda device=None: torch.get_rng_state()),
        ("get_rng_state_all", lambda: [torch.get_rng_state()]),
        ("set_rng_state", lambda new_state, device=None: _require_host_states([new_state])),
        ("set_rng_state_all", _require_host_states),
    ]
    answers = {name: answer for group, answer in names for name in group.split()}
    answers |= {name: _starting_cuda(answers[name]) for name in _START_CUDA}
    for kind in "Float Double Half BFloat16 Long Int Byte Bool".split():
        answers[f"{kind}Tensor"] = _GpuTensorType(f"{kind}Tensor", (), {"__module__": "torch.cuda"})
    return answers


def _answer_by_caller(module: ModuleType, answers: Json) -> None:
    def attribute(name: str) -> property:
        def get(self: ModuleType) -> Any:
            file = sys._getframe(1).f_code.co_filename
            if frames.is_users(file):
                return answers[name]
            devices.note_question(file)
            return vars(self)[name]

        return property(get, lambda self, value: vars(self).update({name: value}))

    attributes = {name: attribute(name) for name in answers if name in vars(module)}
    module.__class__ = type("module", (type(module),), attributes)


def _changing(**changes: Original) -> Original:
    """A wrapper that changes the named arguments."""

    def wrapper(original: Original, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        for name in changes.keys() & call.arguments.keys():
            call.arguments[name] = changes[name](call.arguments[name])
        return original(*call.args, **call.kwargs)

    return wrapper


def _on_cpu(device_type: Any) -> Any:
    """For a kind of device, which names no GPU: scripts for the CPU make a GradScaler too."""
    if not (isinstance(device_type, str) and device_type.startswith("cuda")):
        return device_type
    devices.note_request()
    return "CPU".lower()  # Not the literal, since the script can read it back.


def _mesh_on_cpu(device_type: Any) -> Any:
    # A library's own mesh would be on the GPUs too.
    if devices.stand_in_for(device_type) or not frames.caller_is_users(through=("device_mesh",)):
        devices.set_device_by_rank()
    return _on_cpu(device_type)


def _init_ddp(original: Original, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    gpus = [devices.stand_in_for(each) for each in given.pop("device_ids", None) or ()]
    given.pop("output_device", None)
    group = given.get("process_group") or torch.distributed.group.WORLD
    ignored = getattr(given["module"], "_ddp_params_and_buffers_to_ignore", ())
    tensors = [each for name, each in given["module"].named_parameters() if name not in ignored]
    types = set(map(places.device_type_of, tensors))
    if "cpu" in types and (any(gpus) or "cuda" in types) and frames.caller_is_users():
        error = ValueError(
            "DistributedDataParallel got a model for a GPU with parameters on the host"
        )
        raise link.failing("rank-error", error)
    held = {each for each in map(places.place_of, tensors) if ":" in each}
    for named in map(devices.place_of, filter(None, gpus)):
        if ":" in named and held - {named} and frames.caller_is_users():
            error = ValueError(
                f"DistributedDataParallel got device_ids of {named}, where it moves the inputs, "
                f"and parameters on {min(held - {named})}"
            )
            raise link.failing("rank-error", error)
    if group is not None and not given.get("device_mesh"):
        group.backends.choose("DistributedDataParallel", tensors)
    original(**given)


def _init_fsdp(original: Original, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    device = given.get("device_id")
    held = set(map(places.place_of, given["module"].parameters())) - {""}
    if device is None and len(held) == 1:
        device = devices.stand_in_for(held.pop())
    given["device_id"] = devices.stand_in_for(device) or device
    original(*call.args, **call.kwargs)


def _or_host_size(size: int | None) -> int | None:
    return visible.device_count() if size is None and devices.is_asked_for() else size


def _patch_fsdp(fsdp: ModuleType) -> None:
    around(fsdp.FullyShardedDataParallel, "__init__", _init_fsdp)
    # The hybrid strategies shard over a host's GPUs, and would count one CPU.
    by_host = _changing(
        num_devices_per_node=lambda one: visible.device_count() if devices.is_gpu_named() else one
    )
    around(fsdp._init_utils, "_init_intra_and_inter_node_groups", by_host)


def _has_values_only(args: Any, kwargs: Json) -> bool:
    return not kwargs and not any(isinstance(each, torch.Tensor) for each in args)


def _make_typed_tensor(kind: type, *args: Any, **kwargs: Any) -> Any:
    """torch.LongTensor and its like are on the host, whatever the default device."""
    tensor = type.__call__(kind, *args, **kwargs)
    return places.on_host(tensor) if _has_values_only(args, kwargs) else tensor


def _init_tensor(tensor: Any, *args: Any, **kwargs: Any) -> None:
    """torch.Tensor([1, 2]) is on the host, unless the default type is a GPU's."""
    if (
        type(tensor) is torch.Tensor
        and _has_values_only(args, kwargs)
        and torch.utils._device.CURRENT_DEVICE is None
    ):
        places.on_host(tensor)


def _to_numpy(original: Original, tensor: Any, **kwargs: Any) -> Any:
    if not kwargs.get("force"):
        places.require_on_host("NumPy", tensor, TypeError)
    return original(tensor, **kwargs)


def _set_rng_state(original: Original, new_state: Any) -> None:
    _require_host_states([new_state])
    original(new_state)


def _location_tag(original: Original, storage: Any) -> Any:
    """A tensor that the script saves or sends as an object comes back on the GPU that it left."""
    place = places.sure_place_of(storage)
    return place if ":" in place and frames.caller_is_users(devices.PICKLING) else original(storage)


def _restore_location(original: Original, storage: Any, location: Any) -> Any:
    place = places.place_named(location, through=("torch/serialization.py", "unpickler.py"))
    if place.startswith("cuda"):
        devices.note_request()
    restored = original(storage, "cpu" if place else location)
    places.mark(restored, place)
    return restored


def _set_default_tensor_type(original: Original, kind: Any) -> None:
    name = places.name_of_type(kind)
    original(name.replace(".cuda", ""))
    torch.set_default_device(devices.stand_in(None) if ".cuda" in name else None)


def _plan_for(device: str) -> str:
    """TorchRec plans for the script's device, and its shards then land on the stand-ins."""
    chosen = link.process.settings["plan_for"]
    if not chosen and device == "cpu" and devices.is_asked_for() and not frames.caller_is_users():
        chosen = "cuda"
    if (chosen or device) == "cuda":
        devices.note_plan_for_cuda()
    link.process.notes.add(
        f"TorchRec planned for {chosen or device}; --plan-for checks other plans"
    )
    return str(chosen or device)


def _backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    # A mode is off within a function that it has seen, and backward runs the script's hooks.
    with places.Mapper():
        return original(*args, **kwargs)


def _moving_inputs(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Stands around what may move its inputs to a GPU unseen, such as DDP and TorchScript."""
    if devices.is_asked_for():
        places.forget_host((args, kwargs))
    return original(*args, **kwargs)


def install() -> None:
    for module in (torch.cuda, torch.accelerator):
        _answer_by_caller(module, _answers())
    devices.disguise_stand_ins()
    os.register_at_fork(after_in_child=devices.note_fork)
    # Under a function mode, each rank would spend 20 ms on the table behind this.
    torch.overrides.is_tensor_method_or_property(torch.Tensor.add)
    around(torch.autograd, "_engine_run_backward", _backward)
    around(torch.autocast, "__init__", _changing(device_type=_on_cpu))
    around(torch.serialization, "location_tag", _location_tag)
    around(torch.serialization, "default_restore_location", _restore_location)
    around(torch, "set_default_tensor_type", _set_default_tensor_type)
    around(torch.amp.GradScaler, "__init__", _changing(device=_on_cpu))
    around(torch.random, "fork_rng", _changing(devices=_giving([]), device_type=_giving("cuda")))
    torch.Tensor.record_stream = _giving(None)
    torch.cpu.Stream.synchronize = _giving(None)  # FSDP1 calls it when it offloads.
    torch.cpu.Stream.device = _Stream.device = torch.device("cpu")
    gpu_modules.install(devices.is_asked_for)
    around(torch.cuda.nvtx, "range_push", _giving(0))
    around(torch.cuda.nvtx, "range_pop", _giving(0))
    around(torch.distributed.DeviceMesh, "__init__", _changing(device_type=_mesh_on_cpu))
    around(torch.nn.parallel.DistributedDataParallel, "__init__", _init_ddp)
    around(torch.nn.parallel.DistributedDataParallel, "_pre_forward", _moving_inputs)
    around(torch.nn.DataParallel, "forward", _moving_inputs)
    for scripted in torch.jit.ScriptFunction, torch._C.ScriptMethod:
        around(scripted, "__call__", _moving_inputs)
    around(torch, "from_numpy", lambda original, array: places.on_host(original(array)))
    around(torch.Tensor, "numpy", _to_numpy)
    around(torch.random, "set_rng_state", _set_rng_state)
    torch.set_rng_state = torch.random.set_rng_state
    loaders.install()
    torch.Tensor.__init__ = _init_tensor
    tensor_types: Any = type(torch.LongTensor)
    allow_changes(tensor_types)
    tensor_types.__call__ = _make_typed_tensor
    when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        lambda state: around(state.FSDPState, "_root_pre_forward", _moving_inputs),
    )
    around(torch.distributed.distributed_c10d, "new_subgroups", _changing(group_size=_or_host_size))
    when_imported("torch.distributed.fsdp", _patch_fsdp)
    when_imported(
        "torchrec.distributed.planner.types",
        lambda types: around(types.Topology, "__init__", _changing(compute_device=_plan_for)),
    )

"""Redirects torch.distributed, whatever backend a script names, to the simulator."""

import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardsim.protocol import Json
from shardsim.torch import frames, link, rank, store
from shardsim.torch.gpu import devices, visible
from shardsim.torch.group import Group
from shardsim.torch.patches import Original, around, replace, when_imported
from shardsim.torch.rules import Rules

_BACKEND = "shardsim"
_BOTH = "cpu:gloo,cuda:nccl"
# These would open real connections, or need NCCL's own communicators.
_UNSUPPORTED = {
    "torch.distributed": ["split_group", "shrink_group"],
    "torch.distributed.rpc": ["init_rpc"],
    "torch.distributed._symmetric_memory": ["rendezvous", "empty"],
}
_REAL_BACKENDS = ["ProcessGroupGloo", "ProcessGroupNCCL", "ProcessGroupMPI"]

_world_number = 0
_default_gpu: Any = None  # The script's device_id for its default group.
_next_group: Json = {}
_named: dict[Group, str] = {}  # It also keeps alive the Python half of what C++ holds.


def _backends_in(name: str) -> list[str]:
    names = [each.rpartition(":")[2] for each in name.split(",") if each != "undefined"]
    for each in names:
        if each not in ("gloo", "nccl"):
            link.unsupported(f'the backend "{each}"')
    return sorted(set(names))


def _address_of(used: Any) -> str:
    while isinstance(used, dist.PrefixStore):
        used = used.underlying_store
    return str(getattr(used, "address", ""))


def _create_group(options: Any, backend_options: object) -> Group:
    return Group(options.group_rank, store=options.store, **_next_group)


def _make_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Stands around the function through which PyTorch makes every group."""
    global _world_number
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    name, members = str(given["backend"]), list(given["global_ranks_in_group"])
    backends, is_default = _backends_in(name), not members
    if "nccl" in name and (is_default or len(backends) == 1):
        devices.note_request()
        devices.start_cuda()
    elif not backends:
        visible.is_available()  # PyTorch asks, in order to choose a backend.
    if is_default and backends == ["gloo"]:
        devices.expect_no_gpu()
    if is_default:
        _world_number = rank.join(given["group_rank"], given["group_size"])
        members = list(range(given["group_size"]))
    key = f"{_world_number} {given['group_name']} {members}"
    identity = {"key": key, "members": members, "is_default": is_default}
    identity["has_nccl"] = backends != ["gloo"]
    _next_group.update(identity=identity, backends=backends)
    given["backend"] = c10d.Backend(_BACKEND)
    group, group_store = original(*call.args, **call.kwargs)
    if isinstance(group, Group) and group not in _named:
        _named[group] = name
        # Libraries choose devices by the backend, so they are told of one that runs on the CPU.
        c10d._world.pg_map[group] = (c10d.Backend("gloo"), group_store)
        c10d._world.pg_backend_config[group] = "cpu:gloo"
        setting = [" and ".join(backends), _address_of(given["store"]) if is_default else ""]
        call_name = "init_process_group" if is_default else "new_group"
        group.meet_first(call_name, ", ".join(filter(None, setting)))
    return group, group_store


def _pop_gpu(name: str, given: Json) -> Any:
    """Takes `device_id` out of a call's arguments."""
    device = given.pop("device_id", None)
    gpu = devices.stand_in_for(device)
    lacks_index = device is devices.HOST or (gpu and gpu is devices.stand_in(None))
    if lacks_index and frames.caller_is_users(through=("c10d",)):
        error = ValueError(f"{name} needs a device_id that is a GPU with an index, such as cuda:0")
        raise link.failing("rank-error", error)
    return gpu


def _new_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    given, default = call.arguments, c10d._get_default_group()
    if not given.get("backend"):
        given["backend"] = _named[default]
    elif (
        given["backend"] == "gloo"
        and default.identity["has_nccl"]
        and not frames.caller_is_users(through=("c10d",))
    ):
        given["backend"] = _BOTH  # It may be passing on what get_backend told it.
    gpu = _pop_gpu("new_group", given)
    is_another = gpu and _default_gpu and gpu is not _default_gpu
    if is_another and frames.caller_is_users(through=("c10d",)):
        error = AssertionError("new_group got another device_id than init_process_group did")
        raise link.failing("rank-error", error)
    if not given.get("use_local_synchronization"):
        ranks = given.get("ranks")
        members = [int(each) for each in (range(default.size()) if ranks is None else ranks)]
        link.ask("group", {"members": sorted(members)})
    if isinstance(group := original(*call.args, **call.kwargs), Group):
        group.backends.claim_named_gpu("new_group", gpu)
    return group


def _init_process_group(original: Original, *args: Any, **kwargs: Any) -> None:
    global _default_gpu
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    if gpu := _pop_gpu("init_process_group", given):
        given["backend"] = given.get("backend") or "nccl"
    if link.process.role == "helper":
        rank.refuse_child()
    original(*call.args, **call.kwargs)
    _default_gpu = gpu if frames.caller_is_users() else None
    if isinstance(group := dist.group.WORLD, Group):
        group.backends.claim_named_gpu("init_process_group", gpu)


def _destroy_process_group(original: Original, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if link.process.role == "spawned" and not dist.is_initialized():
        rank.leave(frames.here())


def _get_backend(original: Original, group: Any = None) -> Any:
    told = original(group)
    return _named[group or c10d._get_default_group()] if frames.caller_is_users() else told


def _default_backend(original: Original, device: object) -> Any:
    return "nccl" if frames.caller_is_users() and devices.stand_in_for(device) else original(device)


def _barrier(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    group = call.arguments.get("group") or dist.group.WORLD
    gpus = [devices.stand_in_for(each) for each in call.arguments.pop("device_ids", None) or ()]
    if gpus and isinstance(group, Group):
        group.backends.claim_named_gpu("barrier", gpus[0])
    return original(*call.args, **call.kwargs)


def _batch_isend_irecv(original: Original, p2p_op_list: Sequence[Any]) -> list[Any]:
    c10d._check_p2p_op_list(p2p_op_list)
    group = p2p_op_list[0].group or c10d._get_default_group()
    group._start_coalescing()
    try:
        for each in p2p_op_list:
            each.op(each.tensor, each.peer, each.group, each.tag)
    finally:
        works: list[Any] = group.end_batch()
    return works


def _async_save(original: Original, *args: Any, **kwargs: Any) -> Any:
    group = kwargs.get("process_group") or dist.group.WORLD
    if group is not None and group.backends.all() == ["nccl"]:
        Rules("nccl", "async_save", group.size()).refuse(
            f'does not exist. Give it a gloo group, or use the backend "{_BOTH}".'
        )
    return original(*args, **kwargs)


def _refuse(name: str) -> Original:
    return lambda *args, **kwargs: link.unsupported(name)


def _refuse_unsupported(module: ModuleType) -> None:
    for name in _UNSUPPORTED[module.__name__]:
        if hasattr(module, name):
            around(module, name, _refuse(f"{module.__name__}.{name}"))


def install() -> None:
    dist.Backend.register_backend(_BACKEND, _create_group, extended_api=True, devices=["cpu"])
    around(c10d, "_new_process_group_helper", _make_group)
    around(c10d, "_new_group_with_tag", _new_group)
    around(c10d, "init_process_group", _init_process_group)
    around(c10d, "destroy_process_group", _destroy_process_group)
    around(c10d, "get_backend", _get_backend)
    around(c10d, "get_default_backend_for_device", _default_backend)
    around(c10d, "barrier", _barrier)
    around(c10d, "batch_isend_irecv", _batch_isend_irecv)
    around(c10d, "is_nccl_available", lambda original: frames.caller_is_users() or original())
    replace(dist, "TCPStore", store.TCPStore)
    replace(dist, "FileStore", store.FileStore)
    for name in _REAL_BACKENDS:
        if hasattr(dist, name):
            getattr(dist, name).__init__ = _refuse(f"{name} directly")
    when_imported(
        "torch.distributed.checkpoint.state_dict_saver",
        lambda saver: around(saver, "async_save", _async_save),
    )
    for name in _UNSUPPORTED:
        when_imported(name, _refuse_unsupported)

"""global-size-agreement, exact-cover and replica-agreement: what each rank says that it holds.

A rank sends these claims along with its next request, so observing adds no ordering.
sim/shardsim/runtime/process/claims.h compares them.
"""

import inspect
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import optimizer as optimizers

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import around, when_imported

Original = Callable[..., Any]

_occasions: Counter[str] = Counter()
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_modules_with_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_steps_under_way: list[Any] = []


def _claim(
    check: str, occasion: str, members: Sequence[int], values: Json, **words: object
) -> None:
    """All members should make the same claims on one occasion. `values` has a text by name."""
    if len(members) > 1 and values and link.process.rank >= 0:
        key = f"{check} {words.get('warning', '')} {occasion} {sorted(members)}"
        claim = {"check": check, "key": key, "size": len(members), "values": values}
        link.process.claims.append(claim | words | {"place": frames.here()})


def _next(occasion: str) -> str:
    _occasions[occasion] += 1
    return f"{occasion} {_occasions[occasion]}"


def _next_in(group: Any, event: str) -> str:
    """Counted from the group's latest collective, which DDP's join keeps in step for all."""
    key = group.identity["key"]
    return _next(f"{event} {key} {link.process.positions[key]}")


def _is_a(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _has_values(tensor: Any) -> bool:
    kind: Any = type(tensor)
    is_plain = issubclass(kind, torch.Tensor) and not buffers.wraps_tensors(kind)
    return is_plain and not tensor.is_meta and torch._C._has_storage(tensor)


def _summary(tensor: Tensor) -> str:
    with buffers.unobserved():
        text = f"{buffers.describe(tensor)} with checksum {buffers.checksum(tensor)}"
        is_summed = tensor.dtype.itemsize > 1 and not tensor.is_quantized and text[-4:] != "None"
        return f"{text} and sum {tensor.sum().item():.9g}" if is_summed else text


def storages_of(tensors: Iterable[Tensor]) -> set[int]:
    with buffers.unobserved():
        return {each.untyped_storage()._cdata for each in tensors if _has_values(each)}


def _require_own_share(name: str, tensor: Any) -> None:
    """DTensor cuts as torch.chunk does: shards of ceil(n / ranks), of which the last are short."""
    sizes, mesh = list(tensor.shape), tensor.device_mesh
    for placement, count, index in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if type(placement).__name__ == "Shard":
            whole, block = sizes[placement.dim], -(-sizes[placement.dim] // count)
            sizes[placement.dim] = min(max(whole - index * block, 0), block)
        elif not placement.is_replicate() and not placement.is_partial():
            return
    held = list(tensor._local_tensor.shape)
    link.process.counts["exact-cover"] += 1
    if held != sizes and (math.prod(held) or math.prod(sizes)):
        link.find(
            "exact-cover",
            f"held {held} of {name}, whose size {list(tensor.shape)} and placements "
            f"{list(tensor.placements)} give that rank {sizes}. Cut it as torch.chunk does.",
        )


def _require_tiling(name: str, tensor: Any) -> None:
    """torch has checked that the listed shards neither overlap nor leave a gap."""
    for shard in tensor.local_shards():
        link.process.counts["exact-cover"] += 1
        held, listed = list(shard.tensor.shape), list(shard.metadata.shard_sizes)
        if held != listed:
            link.find("exact-cover", f"held {held} of {name}, for a shard listed as {listed}")


def _claim_dtensors(occasion: str, tensors: Mapping[str, Any], checks_replicas: bool) -> None:
    sizes: dict[tuple[int, ...], Json] = {}
    replicas: dict[tuple[int, ...], Json] = {}
    for name, tensor in tensors.items():
        mesh, local = tensor.device_mesh, tensor._local_tensor
        if (coordinate := mesh.get_coordinate()) is None:
            continue
        with buffers.unobserved():
            kept = [placement.is_replicate() for placement in tensor.placements]
            copies = mesh.mesh[
                tuple(slice(None) if k else i for k, i in zip(kept, coordinate, strict=True))
            ]
            members, holders = (tuple(each.flatten().tolist()) for each in (mesh.mesh, copies))
        size = f"the global size {list(tensor.shape)} and placements {list(tensor.placements)}"
        sizes.setdefault(members, {})[name] = size
        if _has_values(local):
            _require_own_share(name, tensor)
            if checks_replicas and len(holders) > 1:
                replicas.setdefault(holders, {})[name] = _summary(local)
    remedy = "DTensor.from_local assumes equal shards, unless it is given `shape` and `stride`."
    for members, values in sizes.items():
        _claim("global-size-agreement", occasion, members, values, remedy=remedy)
    remedy = "It is placed as Replicate, which promises that every rank has the same values."
    for members, values in replicas.items():
        _claim("replica-agreement", occasion, members, values, remedy=remedy)


def claim_sizes(occasion: str, state: Mapping[str, Any], group: Any, checks_replicas: bool) -> None:
    """Of the sharded tensors in a state dict. `group` has every rank that calls this."""
    occasion = _next_in(group, occasion)
    dtensors = {name: value for name, value in state.items() if _is_a(value, "DTensor")}
    _claim_dtensors(occasion, dtensors, checks_replicas)
    layouts: dict[tuple[int, ...], Json] = {}
    for name, value in state.items():
        if _is_a(value, "ShardedTensor") and hasattr(value._process_group, "identity"):
            _require_tiling(name, value)
            shards = [(s.shard_offsets, s.shard_sizes) for s in value.metadata().shards_metadata]
            text = f"the global size {list(value.size())}, in the shards {sorted(shards)}"
            layouts.setdefault(tuple(value._process_group.identity["members"]), {})[name] = text
    for members, values in layouts.items():
        _claim("global-size-agreement", occasion + " shards", members, values, remedy="")


def _from_local(original: Original, *args: Any, **kwargs: Any) -> Any:
    tensor = original(*args, **kwargs)
    # Other libraries wrap memory that they have yet to fill.
    if link.process.rank >= 0 and frames.caller_is_users(
        through=("/torch/overrides",), or_in="/parallel/style.py"
    ):
        stack = frames.stack_of(sys._getframe())
        with buffers.unobserved():
            occasion = _next(f"{frames.place_of(stack)['text']} {tensor.device_mesh.mesh.tolist()}")
        _claim_dtensors(occasion, {"the DTensor made by from_local": tensor}, checks_replicas=True)
    return tensor


def _save(original: Original, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not given.get("no_dist") and given.get("use_collectives", True) and link.process.rank >= 0:
        group = given.get("process_group") or dist.group.WORLD
        flat = flatten_state_dict(given["state_dict"])[0]
        state = {f'"{key}" in the checkpoint': value for key, value in flat.items()}
        claim_sizes("save", state, group, checks_replicas=True)
        plain = {k: v for k, v in state.items() if not _is_a(v, "ShardedTensor") and _has_values(v)}
        own = storages_of(
            b for m in list(_modules_with_buffers.values()) for b in m._buffers.values()
        )
        # A save in the background has copies, which only their names tell from parameters.
        names = {name for m in list(_modules_with_buffers.values()) for name in m._buffers}
        is_buffer = {
            key: bool(storages_of([value]) & own) or key.split('"')[-2].rpartition(".")[2] in names
            for key, value in plain.items()
        }
        remedy = (
            "A plain tensor counts as replicated, so the checkpoint keeps one rank's and gives it "
            "to all. Wrap a shard in a DTensor, or put the rank in its key."
        )
        occasion, members = _next_in(group, "save plain"), group.identity["members"]
        for warning in ("", "buffers-differ"):
            values = {k: _summary(v) for k, v in plain.items() if is_buffer[k] == bool(warning)}
            _claim("replica-agreement", occasion, members, values, remedy=remedy, warning=warning)
    return original(*args, **kwargs)


def _wrap_in_ddp(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    _wrappers.add(wrapper)


def _before_step(optimizer: Any, args: object, kwargs: object) -> None:
    _steps_under_way.append(optimizer)


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    # One that wraps another, as ZeRO's does, makes the replicas agree only as its own step ends.
    del _steps_under_way[_steps_under_way.index(optimizer) :]
    if _steps_under_way or link.process.rank < 0 or "LocalSGD" in type(optimizer).__name__:
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    stepped = storages_of(parameters)
    for wrapper in list(_wrappers):
        _claim_ddp(wrapper, stepped)
    replicated = {
        f"parameter {number} of {type(optimizer).__name__}, after its step": each
        for number, each in enumerate(parameters)
        if _is_a(each, "DTensor") and any(place.is_replicate() for place in each.placements)
    }
    if replicated:
        _claim_dtensors(_next(f"step {frames.here()['text']}"), replicated, checks_replicas=True)


def _claim_ddp(wrapper: Any, stepped: set[int]) -> None:
    def summaries(named: Iterable[tuple[str, Tensor]], wanted: Callable[[Tensor], object]) -> Json:
        return {
            f'"{name}" in DistributedDataParallel, after a step': _summary(tensor)
            for name, tensor in named
            if name not in wrapper.parameters_to_ignore and _has_values(tensor) and wanted(tensor)
        }

    if any("post_localSGD" in hook.__name__ for hook, _ in getattr(wrapper, "_comm_hooks", ())):
        return
    values = summaries(wrapper.module.named_parameters(), lambda p: storages_of([p]) & stepped)
    if not values:
        return
    remedy = (
        "The ranks' gradients or optimizers differ, as after no_sync, a call of the inner module, "
        "or a rate or a clip that depends on the rank."
    )
    occasion = _next_in(wrapper.process_group, f"step {next(iter(values))}")
    members = wrapper.process_group.identity["members"]
    _claim("replica-agreement", occasion, members, values, remedy=remedy)
    values = summaries(wrapper.module.named_buffers(), lambda buffer: True)
    remedy = "Each rank updates its own buffers, and a checkpoint keeps one rank's."
    _claim("replica-agreement", occasion, members, values, remedy=remedy, warning="buffers-differ")


def _note_buffer(module: Any, name: str, buffer: Tensor) -> None:
    _modules_with_buffers[id(module)] = module


def _watch_dtensors(module: ModuleType) -> None:
    around(module.DTensor, "from_local", _from_local)
    module.DTensor.from_local = staticmethod(module.DTensor.from_local)


def install() -> None:
    around(torch.nn.parallel.DistributedDataParallel, "__init__", _wrap_in_ddp)
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    torch.nn.modules.module.register_module_buffer_registration_hook(_note_buffer)
    when_imported("torch.distributed.tensor._api", _watch_dtensors)
    when_imported(
        "torch.distributed.checkpoint.state_dict_saver",
        lambda module: around(module, "_save_state_dict", _save),
    )

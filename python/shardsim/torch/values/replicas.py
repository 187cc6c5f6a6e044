"""global-size-agreement, exact-cover and replica-agreement: what each rank says that it holds.

A rank sends these claims along with its next request, so observing adds no ordering.
sim/shardsim/runtime/process/claims.h compares them.
"""

import inspect
import math
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import optimizer as optimizers
from torch.utils._pytree import tree_leaves

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link
from shardsim.torch.buffers import Tensor, is_a
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values import untrained

_DDP_REMEDY = (
    "The ranks' updates differ, as after no_sync, a call of the inner module, a skipped step, or a "
    "rate or a clip that depends on the rank. Under static_graph, which DistributedModelParallel "
    "sets, they also differ if forward returns its tensors in a dataclass."
)
_FSDP_REMEDY = (
    "FSDP copies no rank's parameters to the others. Seed all ranks alike, or pass "
    "sync_module_states=True."
)
_UNWRAPPED_REMEDY = (
    "It is outside DDP and FSDP, so nothing averages its gradient. Wrap it, unless each rank is "
    "meant to have its own."
)
_SAVE_REMEDY = (
    "torch.save writes only the rank's own shards. Use torch.distributed.checkpoint, or gather "
    "them first."
)

_occasions: Counter[str] = Counter()
_replicas: weakref.WeakKeyDictionary[Any, "_Replica"] = weakref.WeakKeyDictionary()
_modules_with_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_fsdp_wrappers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # Their names.
_steps_under_way: list[Any] = []
_shard_saves: list[Json] = []  # Where the script gave shards to torch.save.


def _claim(
    check: str, occasion: str, members: Sequence[int], values: Json, **words: object
) -> None:
    """All members should make the same claims on one occasion. `values` has a text by name."""
    if len(members) > 1 and values and link.process.rank >= 0:
        key = f"{check} {words.get('warning', '')} {occasion} {sorted(members)}"
        claim = {"check": check, "key": key, "size": len(members), "values": values}
        link.process.claims.append(claim | {"place": frames.here()} | words)


def _next(occasion: str) -> str:
    _occasions[occasion] += 1
    return f"{occasion} {_occasions[occasion]}"


def _next_in(group: Any, event: str) -> str:
    """Counted from the group's latest collective, which DDP's join keeps in step for all."""
    key = group.identity["key"]
    return _next(f"{event} {key} {link.process.positions[key]}")


def _summary(tensor: Tensor) -> str:
    with buffers.unobserved():
        text = f"{buffers.describe(tensor)} with checksum {buffers.checksum(tensor)}"
        is_summed = tensor.dtype.itemsize > 1 and not tensor.is_quantized and text[-4:] != "None"
        return f"{text} and sum {tensor.sum().item():.9g}" if is_summed else text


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
        if buffers.has_values(local):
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
    dtensors = {name: value for name, value in state.items() if is_a(value, "DTensor")}
    _claim_dtensors(occasion, dtensors, checks_replicas)
    layouts: dict[tuple[int, ...], Json] = {}
    for name, value in state.items():
        if is_a(value, "ShardedTensor") and hasattr(value._process_group, "identity"):
            _require_tiling(name, value)
            shards = [(s.shard_offsets, s.shard_sizes) for s in value.metadata().shards_metadata]
            text = f"the global size {list(value.size())}, in the shards {sorted(shards)}"
            layouts.setdefault(tuple(value._process_group.identity["members"]), {})[name] = text
    for members, values in layouts.items():
        _claim("global-size-agreement", occasion + " shards", members, values, remedy="")


def claim_replicas(occasion: str, named: Mapping[str, Tensor], group: Any, remedy: str) -> None:
    values = {name: _summary(each) for name, each in named.items()}
    _claim("replica-agreement", occasion, group.identity["members"], values, remedy=remedy)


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
        plain = {
            k: v for k, v in state.items() if not is_a(v, "ShardedTensor") and buffers.has_values(v)
        }
        own = buffers.storages_of(
            b for m in list(_modules_with_buffers.values()) for b in m._buffers.values()
        )
        # A save in the background has copies, which only their names tell from parameters.
        names = {name for m in list(_modules_with_buffers.values()) for name in m._buffers}
        is_buffer = {
            key: bool(buffers.storages_of([value]) & own)
            or key.split('"')[-2].rpartition(".")[2] in names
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


def _note_torch_save(original: Original, obj: Any, *args: Any, **kwargs: Any) -> Any:
    def is_shard(value: Any) -> bool:
        is_cut = is_a(value, "DTensor") and any(each.is_shard() for each in value.placements)
        is_flat = buffers.has_values(value) and hasattr(value.untyped_storage(), "is_fsdp_shard")
        return is_cut or is_flat or is_a(value, "ShardedTensor")

    with buffers.unobserved():
        if frames.caller_is_users() and any(map(is_shard, tree_leaves(obj))):
            _shard_saves.append(frames.here())
    return original(obj, *args, **kwargs)


def claim_saves() -> None:
    """As a rank ends. Each must say whether it saved shards, so that those which did not show."""
    words: Json = {"remedy": _SAVE_REMEDY, "warning": "partial-checkpoint"}
    words |= {"place": _shard_saves[0]} if _shard_saves else {}
    values = {"whether they save sharded tensors": "yes" if _shard_saves else "no"}
    _claim("replica-agreement", "saves", range(link.process.world_size), values, **words)


class _Replica:
    """A module in DistributedDataParallel. It must not keep the wrapper, whose hooks would stay."""

    def __init__(self, wrapper: Any) -> None:
        self.module, self.group = wrapper.module, wrapper.process_group
        self._ignored, self._place = wrapper.parameters_to_ignore, frames.here()
        self._name = _next(f"replica {self.group.identity['key']}")
        self._stepped: Json = {}  # As of the steps since the latest training batch.
        self._is_compared_at_end = False
        self.may_differ = False
        link.process.at_end.append(self._claim_at_end)
        # TorchRec wraps its data-parallel tables too, which updates.py looks after.
        if not type(self.module).__module__.startswith("torchrec.distributed."):
            named = self.module.named_parameters()
            untrained.watch(each for each in named if each[0] not in self._ignored)

    def _summaries(self, named: Iterable[tuple[str, Tensor]]) -> Json:
        return {
            f'"{name}" in DistributedDataParallel': _summary(tensor)
            for name, tensor in named
            if name not in self._ignored and buffers.has_values(tensor)
        }

    def _claim(self, occasion: str, when: str, values: Json, **words: object) -> None:
        named = {f"{name}, {when}": text for name, text in values.items() if not self.may_differ}
        _claim("replica-agreement", occasion, self.group.identity["members"], named, **words)

    def note_batch(self, wrapper: Any) -> None:
        hooks = getattr(wrapper, "_comm_hooks", ())
        self.may_differ |= any("post_localSGD" in str(hook) for hook, _ in hooks)
        # Join copies the last rank's model to the others, which took fewer steps.
        self._stepped, self._is_compared_at_end = {}, not wrapper._join_config.enable

    def note_step(self, stepped: set[int], is_local: bool) -> None:
        named = self.module.named_parameters()
        values = self._summaries(each for each in named if buffers.storages_of(each[1:]) & stepped)
        if not values:
            return
        self.may_differ |= is_local
        self._stepped |= values
        occasion = _next_in(self.group, f"step {next(iter(values))}")
        self._claim(occasion, "after a step", values, remedy=_DDP_REMEDY)
        remedy = "Each rank updates its own buffers, and a checkpoint keeps one rank's."
        values = self._summaries(self.module.named_buffers())
        self._claim(occasion, "after a step", values, remedy=remedy, warning="buffers-differ")

    def _claim_at_end(self) -> None:
        """For a step that a rank skipped or made by hand. What follows a step is the rank's own."""
        if self._is_compared_at_end:
            values = self._stepped or self._summaries(self.module.named_parameters())
            self._claim(
                self._name, "when training ends", values, remedy=_DDP_REMEDY, place=self._place
            )


def _wrap_in_ddp(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    if hasattr(wrapper.process_group, "identity"):
        _replicas[wrapper] = _Replica(wrapper)


def _before_batch(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and wrapper.training and wrapper in _replicas:
        _replicas[wrapper].note_batch(wrapper)
    return original(wrapper, *args, **kwargs)


def _wrap_in_fsdp(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    link.process.notes.add("whether any clipping or GradScaler takes in all of FSDP's shards")
    _fsdp_wrappers[wrapper] = _next(f"FullyShardedDataParallel's {type(wrapper.module).__name__}")


def _mark_fsdp_shards(shards: list[Tensor], optimizer: Any) -> None:
    """They and their optimizer's state are plain tensors, and look like whole ones."""
    own = buffers.storages_of(shards)
    states = [state for key, state in optimizer.state.items() if buffers.storages_of([key]) & own]
    with buffers.unobserved():
        for tensor in filter(buffers.has_values, tree_leaves([shards, states])):
            if tensor.dim() > 0:
                tensor.untyped_storage().is_fsdp_shard = True


def _note_fsdp_step(optimizer: Any, stepped: set[int]) -> None:
    shards = []
    for wrapper, name in list(_fsdp_wrappers.items()):
        shard = wrapper._handle and wrapper._handle.flat_param.data
        if not buffers.storages_of([shard]) & stepped:
            continue
        group = wrapper.process_group  # Of the ranks that keep copies, if any do.
        if wrapper.sharding_strategy.name != "NO_SHARD":
            shards.append(shard)
            group = getattr(wrapper, "_inter_node_pg", None)
        if hasattr(group, "identity"):
            named = {f"{name}, after a step": shard}
            claim_replicas(_next_in(group, name), named, group, _FSDP_REMEDY)
    if shards:
        _mark_fsdp_shards(shards, optimizer)


def _claim_unwrapped(optimizer: Any, parameters: Sequence[Tensor]) -> None:
    """Only a warning, since they may be shards that the script keeps by hand."""
    replicas = list(_replicas.values())
    if not (replicas or _fsdp_wrappers or any(is_a(each, "DTensor") for each in parameters)):
        return
    wrapped = {id(each) for replica in replicas for each in replica.module.parameters()}
    name, group = type(optimizer).__name__, replicas[0].group if replicas else dist.group.WORLD
    with buffers.unobserved():
        values = {
            f"parameter {number} of {name}, {buffers.describe(each)}, after a step": _summary(each)
            for number, each in enumerate(parameters)
            if type(each) is torch.nn.Parameter
            and id(each) not in wrapped
            and each.grad is not None
            and not hasattr(each, "_fsdp_flattened")
            and not hasattr(each, "_is_flat_param")
        }
    if values and hasattr(group, "identity"):
        words = {"remedy": _UNWRAPPED_REMEDY, "warning": "parameters-differ"}
        occasion = _next_in(group, f"unwrapped {frames.here()['text']}")
        _claim("replica-agreement", occasion, group.identity["members"], values, **words)


def _before_step(optimizer: Any, args: object, kwargs: object) -> None:
    _steps_under_way.append(optimizer)


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    # One that wraps another, as ZeRO's does, makes the replicas agree only as its own step ends.
    del _steps_under_way[_steps_under_way.index(optimizer) :]
    if _steps_under_way or link.process.rank < 0:
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    stepped = buffers.storages_of(parameters)
    for replica in list(_replicas.values()):
        replica.note_step(stepped, is_local="LocalSGD" in type(optimizer).__name__)
    _note_fsdp_step(optimizer, stepped)
    _claim_unwrapped(optimizer, parameters)
    replicated = {
        f"parameter {number} of {type(optimizer).__name__}, after its step": each
        for number, each in enumerate(parameters)
        if is_a(each, "DTensor") and any(place.is_replicate() for place in each.placements)
    }
    if replicated:
        _claim_dtensors(_next(f"step {frames.here()['text']}"), replicated, checks_replicas=True)


def _note_buffer(module: Any, name: str, buffer: Tensor) -> None:
    _modules_with_buffers[id(module)] = module


def _watch_dtensors(module: ModuleType) -> None:
    around(module.DTensor, "from_local", _from_local)
    module.DTensor.from_local = staticmethod(module.DTensor.from_local)


def install() -> None:
    around(torch.nn.parallel.DistributedDataParallel, "__init__", _wrap_in_ddp)
    around(torch.nn.parallel.DistributedDataParallel, "_pre_forward", _before_batch)
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    torch.nn.modules.module.register_module_buffer_registration_hook(_note_buffer)
    around(torch.serialization, "save", _note_torch_save)
    torch.save = torch.serialization.save
    when_imported(
        "torch.distributed.fsdp",
        lambda fsdp: around(fsdp.FullyShardedDataParallel, "__init__", _wrap_in_fsdp),
    )
    when_imported("torch.distributed.tensor._api", _watch_dtensors)
    when_imported(
        "torch.distributed.checkpoint.state_dict_saver",
        lambda module: around(module, "_save_state_dict", _save),
    )

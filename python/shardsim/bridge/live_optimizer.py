"""What became of a table's fused optimizer after sharding: new settings, and wrappers."""

import struct
from collections.abc import Iterator
from typing import Any

from shardsim.bridge.model_tables import ModelTable, Notes, is_a, own_method
from shardsim.protocol import Json

FBGEMM_LEARNING_RATE = 0.01
# What `update_hyper_parameters` can change beside the rate, with FBGEMM's defaults.
_UPDATABLE = {"eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}


def parts_of(optimizer: Any) -> Iterator[Any]:
    """The optimizers within it, seen through the containers that only pass `step` on."""
    is_plain = not own_method(optimizer, "step")
    if is_plain and is_a(optimizer, "CombinedOptimizer"):
        for _, each in optimizer.optimizers:
            yield from parts_of(each)
    elif is_plain and is_a(optimizer, "KeyedOptimizerWrapper"):
        yield from parts_of(optimizer._optimizer)
    elif optimizer is not None:
        yield optimizer


def note_scheduler(group: Json, notes: Notes) -> None:
    if "initial_lr" in group:  # Torch's schedulers leave this key.
        notes.assume("scheduler", "the learning rate stays what it is now")


def changed_settings(table: ModelTable, built: Json, own: Any, notes: Notes) -> Json:
    """The settings of a sharded table's kernel that are no longer those it was `built` with."""
    key = f"{'embeddings' if table.sequence else 'embedding_bags'}.{table.config.name}.weight"
    local = [each for each in parts_of(table.collection.fused_optimizer) if key in each.params]
    # The weight has a second optimizer for the same kernel, with a group of its own.
    handles = [*local, *getattr(table.weight, "_in_backward_optimizers", [])]
    groups = [group for each in handles for group in each.param_groups]
    _check_unwrapped(table, own, groups)
    if not local:
        notes.assume("fused optimizer", "as it was built, since this rank has no shard to read")
        return {}
    kernel = local[0]._emb_module
    first_rate, rate = built.get("learning_rate", FBGEMM_LEARNING_RATE), kernel.get_learning_rate()
    changed = {
        name: value
        for name, default in _UPDATABLE.items()
        if (value := getattr(kernel.optimizer_args, name)) != built.get(name, default)
    }
    if not _same_rate(rate, first_rate):
        # The kernel keeps it in fp32, and a group as the user wrote it.
        written = (group["lr"] for group in groups if _same_rate(group["lr"], rate))
        changed["learning_rate"] = next(written, rate)
    if changed:
        notes.assume("changed optimizer", "its present settings on this rank hold for all shards")
    stepped = [group for part in parts_of(own) for group in part.param_groups]
    for group in groups:
        _check_group(table, group)
        note_scheduler(group, notes)
        in_use = any(group is each for each in stepped) or not _same_rate(group["lr"], first_rate)
        if in_use and not _same_rate(group["lr"], rate):
            notes.assume(
                "pending learning rate",
                "the kernel's rate holds, though param_groups has another for the next step() or "
                "zero_grad() to apply",
            )
    return changed


def _same_rate(left: float, right: float) -> bool:
    return struct.pack("f", left) == struct.pack("f", right)


def _check_group(table: ModelTable, group: Json) -> None:
    for key in sorted(group.keys() & {*_UPDATABLE, "betas", "momentum", "learning_rate"}):
        raise table.refusal(
            f"TorchRec ignores {key} in a fused optimizer's param_groups, and reads only lr",
            "Set it in fused_params, or with update_hyper_parameters.",
        )


def _check_unwrapped(table: ModelTable, own: Any, groups: list[Json]) -> None:
    for part in parts_of(own):
        shares_group = any(each is group for each in part.param_groups for group in groups)
        # A rank without a shard has no group, but still has the collection's optimizer.
        wraps = shares_group or _contains(part, table.collection.fused_optimizer)
        if not wraps or is_a(part, "EmbeddingFusedOptimizer"):
            continue
        if is_a(part, "GradientClippingOptimizer"):
            raise table.refusal(
                "GradientClippingOptimizer never sees its gradients, which the fused kernel "
                "applies in backward",
                "Wrap only the dense optimizer, and clip with gradient_clipping in fused_params.",
            )
        raise table.refusal(
            f"a scenario cannot represent {type(part).__name__} around its fused optimizer",
            "Give the optimizer that it wraps, to check the model at its present rate.",
        )


def _contains(optimizer: Any, inner: Any) -> bool:
    children = [each for _, each in getattr(optimizer, "optimizers", [])]
    children += [optimizer._optimizer] if hasattr(optimizer, "_optimizer") else []
    return optimizer is inner or any(_contains(each, inner) for each in children)

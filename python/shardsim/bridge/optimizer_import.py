"""The optimizer that really trains a table, as the keys of a scenario's `optimizer`.

FBGEMM trains a fused table, with the settings of its sharder and of apply_optimizer_in_backward.
Neither reaches a dense or data-parallel table, which only an ordinary optimizer trains.
"""

import struct
from collections.abc import Iterator
from typing import Any

from shardsim.bridge.model_tables import ModelTable, Notes, is_a, own_method, stock_name
from shardsim.bridge.scenario_file import optimizer_name, plain_name
from shardsim.protocol import Json
from shardsim.traits import OPTIMIZERS

_FBGEMM_LEARNING_RATE = 0.01
# What `update_hyper_parameters` can change beside the rate, with FBGEMM's defaults.
_UPDATABLE = {"eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}
# The classes that TorchRec turns into FBGEMM's optimizers. It takes no subclass.
_FUSED_CLASSES = [each.fused_class for each in OPTIMIZERS.values()]
_FUSED_TYPES = [each.fused_type for each in OPTIMIZERS.values()]
_SETTINGS = dict.fromkeys(key for each in OPTIMIZERS.values() for key in each.settings)
_NUMBERS = ["learning_rate", *_SETTINGS, "max_norm"]
_TRAINING_KEYS = {"optimizer", "weight_decay_mode", "gradient_clipping", "max_gradient", *_NUMBERS}
# These choose where rows are kept, what is logged, or what becomes of ids beyond the table.
_HARMLESS_KEYS = """bounds_check_mode cache_algorithm cache_load_factor cache_reserved_memory
    cache_sets enforce_hbm gather_uvm_cache_stats multipass_prefetch_config prefetch_pipeline
    record_cache_metrics stats_reporter_config use_one_tbe_per_table uvm_host_mapped
    uvm_non_rowwise_momentum""".split()
# An ordinary optimizer's keys that choose only its implementation, or that are not settings.
_IMPLEMENTATION_KEYS = "params param_names foreach fused differentiable initial_lr".split()

Holder = tuple[Any, Json]  # An ordinary optimizer, and its parameter group that has a given weight.


def optimizer_keys(table: ModelTable, sharding: Any, dense: bool, own: Any, notes: Notes) -> Json:
    """`own` is the user's ordinary optimizer, or None."""
    settings = table.fused_settings()
    given = settings.get("optimizer")
    kind = "sgd" if given is None else _fused_type(table, given)
    _take_precisions(table, settings, sharding)
    for key in [key for key in settings if key in _HARMLESS_KEYS]:
        notes.drop(key, "it changes no result for ids within the table")
        del settings[key]
    if table.sharded and table.in_backward_classes:
        raise table.refusal(
            "a scenario cannot represent apply_optimizer_in_backward after sharding",
            "Call it before sharding, or train a dense table with an ordinary optimizer.",
        )
    found = holders(own, table.weight)
    if dense:
        return _dense_keys(table, settings, own, found, notes)
    if found and not settings.keys() & _TRAINING_KEYS:
        raise table.refusal(
            "`optimizer` holds it, but TorchRec trains a fused table with FBGEMM's default SGD",
            "Set its optimizer with apply_optimizer_in_backward or the sharder's fused_params.",
        )
    if found:
        notes.drop("ordinary optimizer", "it holds a fused table, which only FBGEMM trains")
    if overridden := _overridden(table, settings, kind):
        notes.drop(
            f"{', '.join(overridden)} in fused_params", "apply_optimizer_in_backward overrides that"
        )
    if table.sharded:
        settings |= _changed_settings(table, settings, own, notes)
    if given is None and not table.sharded and table.sharder is None:
        notes.assume("optimizer", "FBGEMM's sgd; give `sharders` if theirs have fused_params")
    elif "learning_rate" not in settings:
        notes.assume("learning_rate", f"FBGEMM's default of {_FBGEMM_LEARNING_RATE}")
    stochastic = settings.pop("stochastic_rounding", True)
    if getattr(sharding, "stochastic_rounding", None) is not None:
        stochastic = sharding.stochastic_rounding
    keys = _fused_keys(table, kind, settings)
    traits = OPTIMIZERS[kind]
    used = {*traits.settings, "eps"} if traits.state else set(traits.settings)
    for key in [key for key in ("eps", "beta1", "beta2", "eta") if key in keys.keys() - used]:
        notes.drop(key, "the table's optimizer has no use for it")
    if plain_name(table.config.data_type) == "fp16":
        keys["stochastic_rounding"] = bool(stochastic)
    return keys


def _overridden(table: ModelTable, settings: Json, kind: str) -> list[str]:
    """The keys of the sharder's fused_params that do not reach this table."""
    return [
        key
        for key, value in table.sharder_settings.items()
        if key in settings
        and (optimizer_name(value) != kind if key == "optimizer" else value != settings[key])
    ]


def _fused_type(table: ModelTable, given: Any) -> str:
    if given in table.in_backward_classes:
        known = stock_name(given) in _FUSED_CLASSES
    else:
        known = is_a(given, "EmbOptimType") and given.name in _FUSED_TYPES
    if not known:
        raise table.refusal(
            f"TorchRec refuses the fused optimizer {given!r}, or a scenario has no such optimizer",
            f"Give apply_optimizer_in_backward one of torchrec.optim's {', '.join(_FUSED_CLASSES)}"
            ", or put its EmbOptimType in fused_params.",
        )
    return str(optimizer_name(given))


def _take_precisions(table: ModelTable, settings: Json, sharding: Any) -> None:
    """The plan's precisions win over the sharder's."""
    cache = getattr(sharding, "cache_params", None)
    for key, planned, usual in [
        ("output_dtype", getattr(sharding, "output_dtype", None), "fp32"),
        ("cache_precision", getattr(cache, "precision", None), plain_name(table.config.data_type)),
    ]:
        given = settings.pop(key, None)
        if (precision := plain_name(planned or given or usual)) != usual:
            raise table.refusal(
                f"a scenario cannot represent {key} = {precision}",
                f"Leave {key} out to check the model in {usual}.",
            )


def _fused_keys(table: ModelTable, kind: str, settings: Json) -> Json:
    """FBGEMM's defaults are ours, but for the learning rate."""
    for key in settings:
        if key not in _TRAINING_KEYS:
            spelling = {"lr": "learning_rate", "betas": "beta1 and beta2"}.get(key)
            raise table.refusal(
                f"TorchRec hands {key} to FBGEMM, which refuses it or trains in a way that a "
                "scenario cannot represent",
                f"Write {spelling} instead." if spelling else f"Leave {key} out.",
            )
    keys: Json = {"type": kind, "learning_rate": _FBGEMM_LEARNING_RATE}
    keys |= {key: float(settings[key]) for key in _NUMBERS if key in settings}
    if "weight_decay_mode" in settings:
        keys["weight_decay_mode"] = mode = plain_name(settings["weight_decay_mode"])
        if mode not in ("none", "l2", "decouple"):
            raise table.refusal(
                f"a scenario cannot represent weight_decay_mode = {mode}", "Use L2 or DECOUPLE."
            )
    if settings.get("gradient_clipping"):
        keys["max_gradient"] = float(settings.get("max_gradient", 1))
        if keys["max_gradient"] <= 0:
            raise table.refusal(
                f"it clips gradients to {keys['max_gradient']}", "Give a max_gradient above 0."
            )
    for key, remedy in _ignored(keys, settings):
        raise table.refusal(f"TorchRec's fused {kind} ignores {key}", remedy)
    return keys


def _ignored(keys: Json, settings: Json) -> Iterator[tuple[str, str]]:
    """Settings that FBGEMM accepts and does not apply, each with a remedy."""
    traits, mode = OPTIMIZERS[keys["type"]], keys.get("weight_decay_mode", "none")
    if keys.get("momentum") and "momentum" not in traits.settings:
        yield "momentum", "Leave it out, or use LarsSGD, which alone has it."
    if keys.get("max_norm") and not traits.has_max_norm:
        yield "max_norm", "Leave it out, or use RowWiseAdagrad, which alone has it."
    if "max_gradient" in settings and "gradient_clipping" not in settings:
        yield "max_gradient", "Leave it out, or add gradient_clipping=True."
    if keys.get("weight_decay"):
        if not (mode != "none" if traits.has_decay_mode else "weight_decay" in traits.settings):
            yield "weight_decay", "Leave it out, or use RowWiseAdagrad with a weight_decay_mode."
        elif not traits.has_decay_mode and mode != "none":
            yield "weight_decay_mode", "Leave it out: only RowWiseAdagrad has a choice."


def holders(optimizer: Any, weight: Any) -> list[Holder]:
    return [
        (part, group)
        for part in _parts_of(optimizer)
        for group in part.param_groups
        if any(each is weight for each in group["params"])
    ]


def _dense_keys(
    table: ModelTable, unused: Json, own: Any, found: list[Holder], notes: Notes
) -> Json:
    """`unused` has the settings that were meant for FBGEMM."""
    if not found and (own is not None or unused.keys() - {"stochastic_rounding"}):
        raise table.refusal(
            "it is data-parallel or dense, so TorchRec does not train it with fused_params or "
            "apply_optimizer_in_backward, and no `optimizer` that was given holds it",
            "Give the torch optimizer that trains it as `optimizer`, or shard it with the fused "
            "kernel.",
        )
    if unused:
        notes.drop(f"fused {', '.join(sorted(unused))}", "a dense table has no fused optimizer")
    if not found:
        notes.assume("optimizer", "your own trains a dense table, as sgd; give `optimizer`")
        return {"type": "sgd", "learning_rate": _FBGEMM_LEARNING_RATE}
    classes = tuple(e.ordinary.path.rpartition(".")[2] for e in OPTIMIZERS.values() if e.ordinary)
    remedy = (
        "Train it with plain SGD, Adagrad or RowWiseAdagrad, or shard it with the fused kernel."
    )
    return ordinary_keys(table, found, "a dense table", classes, remedy, notes)


def ordinary_keys(
    table: ModelTable,
    found: list[Holder],
    trained: str,
    classes: tuple[str, ...],
    remedy: str,
    notes: Notes,
) -> Json:
    """The keys of the one optimizer `found`, which must be a plain one of `classes`."""
    if len(found) > 1:
        raise table.refusal(
            f"a scenario cannot represent {len(found)} optimizers on {trained}", remedy
        )
    ((optimizer, group),) = found
    # Momentum, decay and Adam move rows that a batch does not use, which a scenario never does.
    others = [k for k in group if k not in ("lr", "eps", *_IMPLEMENTATION_KEYS) and group[k]]
    known = stock_name(type(optimizer)) in classes
    if not known or others:
        extras = f" with {', '.join(others)}" if known else ""
        raise table.refusal(
            f"a scenario cannot represent {type(optimizer).__name__}{extras} on {trained}", remedy
        )
    _note_scheduler(group, notes)
    keys = {"type": optimizer_name(type(optimizer)), "learning_rate": float(group["lr"])}
    return keys | ({"eps": float(group["eps"])} if "eps" in group else {})


def _parts_of(optimizer: Any) -> Iterator[Any]:
    """The optimizers within it, seen through the containers that only pass `step` on."""
    is_plain = not own_method(optimizer, "step")
    if is_plain and is_a(optimizer, "CombinedOptimizer"):
        for _, each in optimizer.optimizers:
            yield from _parts_of(each)
    elif is_plain and is_a(optimizer, "KeyedOptimizerWrapper"):
        yield from _parts_of(optimizer._optimizer)
    elif optimizer is not None:
        yield optimizer


def _note_scheduler(group: Json, notes: Notes) -> None:
    if "initial_lr" in group:  # Torch's schedulers leave this key.
        notes.assume("scheduler", "the learning rate stays what it is now")


def _changed_settings(table: ModelTable, built: Json, own: Any, notes: Notes) -> Json:
    """The settings of a sharded table's kernel that are no longer those it was `built` with."""
    key = f"{'embeddings' if table.sequence else 'embedding_bags'}.{table.config.name}.weight"
    local = [each for each in _parts_of(table.collection.fused_optimizer) if key in each.params]
    # The weight has a second optimizer for the same kernel, with a group of its own.
    handles = [*local, *getattr(table.weight, "_in_backward_optimizers", [])]
    groups = [group for each in handles for group in each.param_groups]
    _check_unwrapped(table, own, groups)
    if not local:
        notes.assume("fused optimizer", "as it was built, since this rank has no shard to read")
        return {}
    kernel = local[0]._emb_module
    first_rate, rate = built.get("learning_rate", _FBGEMM_LEARNING_RATE), kernel.get_learning_rate()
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
    stepped = [group for part in _parts_of(own) for group in part.param_groups]
    for group in groups:
        _check_group(table, group)
        _note_scheduler(group, notes)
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
    for part in _parts_of(own):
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

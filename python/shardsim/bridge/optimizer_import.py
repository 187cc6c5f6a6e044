"""The optimizer that really trains a table, as the keys of a scenario's `optimizer`.

FBGEMM trains a fused table, with the settings of its sharder and of apply_optimizer_in_backward.
Neither reaches a dense or data-parallel table, which only an ordinary optimizer trains.
"""

from collections.abc import Iterator
from typing import Any

from shardsim.bridge.live_optimizer import (
    FBGEMM_LEARNING_RATE,
    changed_settings,
    note_scheduler,
    parts_of,
)
from shardsim.bridge.model_tables import ModelTable, Notes, is_a, stock_name
from shardsim.bridge.scenario_file import optimizer_name, plain_name
from shardsim.protocol import Json

# The classes that TorchRec turns into FBGEMM's optimizers. It takes no subclass.
_FUSED_CLASSES = """SGD Adagrad RowWiseAdagrad Adam PartialRowWiseAdam LAMB PartialRowWiseLAMB
    LarsSGD""".split()
_FUSED_TYPES = """EXACT_SGD EXACT_ADAGRAD EXACT_ROWWISE_ADAGRAD ADAM PARTIAL_ROWWISE_ADAM LAMB
    PARTIAL_ROWWISE_LAMB LARS_SGD""".split()
_NUMBERS = "learning_rate eps beta1 beta2 weight_decay momentum eta max_norm".split()
_TRAINING_KEYS = {"optimizer", "weight_decay_mode", "gradient_clipping", "max_gradient", *_NUMBERS}
# These choose where rows are kept, what is logged, or what becomes of ids beyond the table.
_HARMLESS_KEYS = """bounds_check_mode cache_algorithm cache_load_factor cache_reserved_memory
    cache_sets enforce_hbm gather_uvm_cache_stats multipass_prefetch_config prefetch_pipeline
    record_cache_metrics stats_reporter_config use_one_tbe_per_table uvm_host_mapped
    uvm_non_rowwise_momentum""".split()
# An ordinary optimizer's keys that choose only its implementation, or that are not settings.
_IMPLEMENTATION_KEYS = "params param_names foreach fused differentiable initial_lr".split()

Holder = tuple[Any, Json]  # An ordinary optimizer, and its group that has some weight.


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
        settings |= changed_settings(table, settings, own, notes)
    if given is None and not table.sharded and table.sharder is None:
        notes.assume("optimizer", "FBGEMM's sgd; give `sharders` if theirs have fused_params")
    elif "learning_rate" not in settings:
        notes.assume("learning_rate", f"FBGEMM's default of {FBGEMM_LEARNING_RATE}")
    stochastic = settings.pop("stochastic_rounding", True)
    if getattr(sharding, "stochastic_rounding", None) is not None:
        stochastic = sharding.stochastic_rounding
    keys = _fused_keys(table, kind, settings)
    has_moments = kind.endswith(("adam", "lamb"))
    uses = {"eps": kind != "sgd", "beta1": has_moments, "beta2": has_moments, "eta": kind == "lars"}
    for key in [key for key, is_used in uses.items() if key in keys and not is_used]:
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
    keys: Json = {"type": kind, "learning_rate": FBGEMM_LEARNING_RATE}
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
    kind, mode = keys["type"], keys.get("weight_decay_mode", "none")
    if keys.get("momentum") and kind != "lars":
        yield "momentum", "Leave it out, or use LarsSGD, which alone has it."
    if keys.get("max_norm") and kind != "rowwise_adagrad":
        yield "max_norm", "Leave it out, or use RowWiseAdagrad, which alone has it."
    if "max_gradient" in settings and "gradient_clipping" not in settings:
        yield "max_gradient", "Leave it out, or add gradient_clipping=True."
    if keys.get("weight_decay"):
        if kind in ("sgd", "adagrad") or (kind == "rowwise_adagrad" and mode == "none"):
            yield "weight_decay", "Leave it out, or use RowWiseAdagrad with a weight_decay_mode."
        elif kind != "rowwise_adagrad" and mode != "none":
            yield "weight_decay_mode", "Leave it out: only RowWiseAdagrad has a choice."


def holders(optimizer: Any, weight: Any) -> list[Holder]:
    return [
        (part, group)
        for part in parts_of(optimizer)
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
        return {"type": "sgd", "learning_rate": FBGEMM_LEARNING_RATE}
    classes = ("SGD", "Adagrad", "RowWiseAdagrad")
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
    note_scheduler(group, notes)
    keys = {"type": optimizer_name(type(optimizer)), "learning_rate": float(group["lr"])}
    return keys | ({"eps": float(group["eps"])} if "eps" in group else {})

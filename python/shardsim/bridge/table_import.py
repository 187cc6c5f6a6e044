"""One table of a TorchRec model, as the keys of a scenario's `[[tables]]`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardsim.bridge.errors import BridgeError, quoted
from shardsim.bridge.model_tables import ModelTable, even_rows, is_a
from shardsim.bridge.scenario_file import optimizer_name, plain_name
from shardsim.protocol import Json

_CONFIG_FIELDS = """name num_embeddings embedding_dim feature_names pooling data_type need_pos
    weight_init_min weight_init_max init_fn""".split()
_PLAN_FIELDS = ["sharding_type", "compute_kernel", "ranks", "sharding_spec", "stochastic_rounding"]
_OPTIMIZER_NUMBERS = "learning_rate eps beta1 beta2 weight_decay momentum eta max_norm".split()
_KERNELS = ("fused", "dense", "fused_uvm", "fused_uvm_caching")
_FBGEMM_LEARNING_RATE = 0.01
_MCH_POLICIES = {
    "LFU_EvictionPolicy": "lfu",
    "LRU_EvictionPolicy": "lru",
    "DistanceLFU_EvictionPolicy": "distance_lfu",
}
# Each filter's name here, and its argument's name there and here.
_MCH_FILTERS = {
    "average_threshold_filter": ("average", None, None),
    "dynamic_threshold_filter": ("dynamic", "threshold_skew_multiplier", "filter_threshold"),
    "probabilistic_threshold_filter": ("probabilistic", "per_id_probability", "filter_probability"),
}


@dataclass
class Notes:
    """Each takes a field and the reason."""

    assume: Callable[[str, str], None]
    drop: Callable[[str, str], None]


def table_keys(table: ModelTable, sharders: list[Any], notes: Notes) -> Json:
    config = table.config
    keys: Json = {
        "name": table.name,
        "num_embeddings": int(config.num_embeddings),
        "embedding_dim": int(config.embedding_dim),
        "feature_names": table.features,
        "pooling": table.pooling,
    }
    if table.name != config.name:
        notes.assume("name", "has its module's path, as another module has a table of that name")
    if (data_type := plain_name(config.data_type)) in ("fp32", "fp16"):
        keys["data_type"] = data_type
    else:
        notes.drop("data_type", f"{data_type} runs as fp32")
    for bound in ("weight_init_min", "weight_init_max"):
        if (value := getattr(config, bound)) is not None:
            keys[bound] = float(value)
    if getattr(getattr(config.init_fn, "func", None), "__name__", "") != "uniform_":
        notes.drop("init_fn", "first weights are uniform")
    elif any(
        config.init_fn.keywords.get(argument) != bound
        for argument, bound in [
            ("a", config.get_weight_init_min()),
            ("b", config.get_weight_init_max()),
        ]
    ):
        notes.drop("init_fn", "first weights follow weight_init_min and weight_init_max")
    _drop_other_fields(config, _CONFIG_FIELDS, notes)
    if table.processors is not None and (processor := _processor_keys(table, notes)):
        keys["feature_processor"] = processor
    elif not table.sequence and table.collection._is_weighted:
        keys["weighted"] = True
    if table.sequence and table.sharded:
        keys["use_index_dedup"] = bool(table.collection._use_index_dedup)
    elif table.sequence and (sharder := table.inner_sharder(sharders)):
        keys["use_index_dedup"] = bool(getattr(sharder, "_use_index_dedup", False))
    elif table.sequence:
        notes.assume("use_index_dedup", "false; give `sharders` to have it read")
    if table.remapper is not None:
        keys |= _collision_keys(table, notes)
    return keys


def _drop_other_fields(record: Any, known: list[str], notes: Notes) -> None:
    for each in dataclasses.fields(record):
        if each.name not in known and getattr(record, each.name) not in (None, each.default):
            notes.drop(each.name, "shardsim has no such setting")


def _processor_keys(table: ModelTable, notes: Notes) -> Json | None:
    processors = table.processors
    if is_a(processors, "PositionWeightedModuleCollection"):
        lengths = [processors.max_feature_lengths.get(feature) for feature in table.features]
    else:
        by_feature = getattr(processors, "_feature_processors", processors)
        modules = [dict(by_feature.named_children()).get(feature) for feature in table.features]
        lengths = [
            len(each.position_weight) if each and is_a(each, "PositionWeightedModule") else None
            for each in modules
        ]
    known = [int(length) for length in lengths if length is not None]
    if len(known) < len(lengths):
        notes.drop("feature_processor", "not position weights on every feature; runs as weighted")
        return None
    if min(known) < max(known):
        notes.assume("feature_processor.max_length", f"the longest of its features' {known}")
    notes.assume("feature_processor.learning_rate", "the default; your own optimizer trains these")
    return {"max_length": max(known)}


def _collision_keys(table: ModelTable, notes: Notes) -> Json:
    remapper = table.remapper
    if is_a(remapper, "MCHManagedCollisionModule"):
        collision = _mch_keys(remapper, notes)
    elif is_a(remapper, "HashZchManagedCollisionModule"):
        collision = _mpzch_keys(remapper, table.features, notes)
    else:
        notes.drop("managed_collision", f"shardsim has no {type(remapper).__name__}")
        return {}
    keys: Json = {"managed_collision": collision}
    if collision["kind"] == "mch" and collision["input_hash_size"] == 0:
        # Here 0 routes by hash. Beyond its ranges an id goes by remainder, as TorchRec's 0 does.
        collision["input_hash_size"] = 1
        keys["id_range"] = 2 * table.config.num_embeddings
        notes.assume("managed_collision.input_hash_size", "1, which routes as TorchRec's 0 does")
        notes.assume("id_range", "synthetic ids are below twice the rows")
    return keys


def _mch_keys(remapper: Any, notes: Notes) -> Json:
    policy = remapper._eviction_policy
    keys: Json = {
        "kind": "mch",
        "input_hash_size": int(remapper._input_hash_size),
        "eviction_interval": int(remapper._eviction_interval),
        "history": "first_batch",
    }
    if name := _MCH_POLICIES.get(type(policy).__name__):
        keys["eviction_policy"] = name
    else:
        notes.drop("managed_collision.eviction_policy", f"{type(policy).__name__} runs as lfu")
    if name in ("lru", "distance_lfu"):
        keys["decay_exponent"] = float(policy._decay_exponent)
    if remapper._input_hash_func is not None:
        notes.drop("managed_collision.input_hash_func", "ids are taken as hashed already")
    if (admits := policy._threshold_filtering_func) is None:
        return keys
    known = _MCH_FILTERS.get(getattr(getattr(admits, "func", admits), "__name__", ""))
    if known is None:
        notes.drop("managed_collision.threshold_filtering_func", "every id is a candidate")
        return keys
    keys["filter"], theirs, ours = known
    if ours and theirs in getattr(admits, "keywords", {}):
        keys[ours] = float(admits.keywords[theirs])
    return keys


def _mpzch_keys(remapper: Any, features: list[str], notes: Notes) -> Json:
    keys: Json = {
        "kind": "mpzch",
        "input_hash_size": int(remapper._input_hash_size),
        "total_num_buckets": int(remapper._buckets),
        "max_probe": int(remapper._max_probe),
        "disable_fallback": bool(remapper._disable_fallback),
    }
    if remapper._opt_in_prob >= 0:
        keys["opt_in_prob"] = int(remapper._opt_in_prob)
        keys["percent_reserved_slots"] = percent = int(remapper._percent_reserved_slots)
        if percent != remapper._percent_reserved_slots:
            notes.assume("managed_collision.percent_reserved_slots", f"rounded down to {percent}")
    if (policy := remapper._eviction_policy_name) is not None:
        keys["eviction_policy"] = plain_name(policy).removesuffix("_eviction")
        config = remapper._eviction_config
        if keys["eviction_policy"] == "per_feature_ttl":
            ttls = dict(zip(config.features, config.per_feature_ttl, strict=True))
            keys["per_feature_ttl"] = [int(ttls[feature]) for feature in features]
        else:
            keys["single_ttl"] = int(config.single_ttl)
        notes.assume("managed_collision.ttl", "a step stands for an hour")
    for setting in ("track_id_freq", "no_bag", "write_runtime_meta_dim", "is_inference"):
        if getattr(remapper, f"_{setting}", None):
            notes.drop(f"managed_collision.{setting}", "shardsim has no such setting")
    if (suffix := remapper._read_only_suffix) != "_readonly":
        keys["read_only_features"] = [name for name in features if name.endswith(suffix)]
    return keys


def optimizer_keys(table: ModelTable, sharders: list[Any], sharding: Any, notes: Notes) -> Json:
    """FBGEMM's defaults are ours, but for the learning rate and stochastic rounding."""
    settings = table.optimizer_settings(sharders)
    if "lr" in settings:
        settings["learning_rate"] = settings.pop("lr")
    if "betas" in settings:
        settings["beta1"], settings["beta2"] = settings.pop("betas")
    given = settings.pop("optimizer", None)
    keys: Json = {"type": optimizer_name(given) or "sgd", "learning_rate": _FBGEMM_LEARNING_RATE}
    if given is not None and optimizer_name(given) is None:
        notes.drop("optimizer", f"{plain_name(getattr(given, '__name__', given))} runs as sgd")
    elif sharding is not None and sharding.compute_kernel == "dense":
        notes.assume("optimizer", f"{keys['type']}; a dense table's is yours, and cannot be read")
    elif given is None and not table.sharded and table.inner_sharder(sharders) is None:
        notes.assume("optimizer", "FBGEMM's sgd; give `sharders` if theirs have fused_params")
    elif "learning_rate" not in settings:
        notes.assume("optimizer.learning_rate", f"FBGEMM's default of {_FBGEMM_LEARNING_RATE}")
    keys |= {key: float(settings.pop(key)) for key in _OPTIMIZER_NUMBERS if key in settings}
    if "weight_decay_mode" in settings:
        mode = plain_name(settings.pop("weight_decay_mode"))
        if mode in ("none", "l2", "decouple"):
            keys["weight_decay_mode"] = mode
        else:
            notes.drop("optimizer.weight_decay_mode", f"shardsim has no {mode}")
    limit = float(settings.pop("max_gradient", 1))
    if settings.pop("gradient_clipping", False):
        keys["max_gradient"] = limit
    stochastic = settings.pop("stochastic_rounding", True)
    if getattr(sharding, "stochastic_rounding", None) is not None:
        stochastic = sharding.stochastic_rounding
    if plain_name(table.config.data_type) == "fp16":
        keys["stochastic_rounding"] = bool(stochastic)
    for key in settings:
        notes.drop(f"fused_params.{key}", "shardsim has no such setting")
    return keys


def shards_of(table: ModelTable, sharding: Any) -> list[Json]:
    """By column block and then row, in the shape of `shardsim plan --json`."""
    listed = sharding.sharding_spec.shards if sharding.sharding_spec else []
    shards = [
        {"rank": each.placement.rank(), "offsets": each.shard_offsets, "sizes": each.shard_sizes}
        for each in listed
    ]
    shape = [table.config.num_embeddings, table.config.embedding_dim]
    ends = [max((s["offsets"][i] + s["sizes"][i] for s in shards), default=0) for i in (0, 1)]
    area = sum(shard["sizes"][0] * shard["sizes"][1] for shard in shards)
    if shards and (ends != shape or area != shape[0] * shape[1]):
        raise BridgeError(
            f"table {quoted(table.name)} is {shape}, but the plan's shards reach {ends} and hold "
            f"{area} elements",
            "Give the plan that was made for this model.",
        )
    return sorted(shards, key=lambda shard: shard["offsets"][::-1])


def sharding_keys(table: ModelTable, sharding: Any, world_size: int | None, notes: Notes) -> Json:
    """Without `world_size`, only what holds for any world."""
    kind = plain_name(sharding.sharding_type)
    keys: Json = {"sharding_type": kind}
    if (kernel := plain_name(sharding.compute_kernel)) in _KERNELS:
        keys["compute_kernel"] = kernel
    else:
        notes.drop("compute_kernel", f"{kernel} runs as fused")
    _drop_other_fields(sharding, _PLAN_FIELDS, notes)
    if kind == "data_parallel":
        return keys
    if not (shards := shards_of(table, sharding)):
        notes.assume("ranks", "the planner's, as the plan has no sharding_spec")
        return keys
    widths = {shard["offsets"][1]: shard["sizes"][1] for shard in shards}
    if kind in ("column_wise", "table_column_wise", "grid_shard"):
        keys["column_sizes"] = list(widths.values())
    ranks = [shard["rank"] for shard in shards]
    heights = [shard["sizes"][0] for shard in shards if shard["offsets"][1] == 0]
    uneven = heights != even_rows(table.config.num_embeddings, len(heights))
    if world_size is None:
        if uneven:
            notes.drop("row_sizes", "rows are split evenly, to suit any world")
        return keys
    if kind != "row_wise" or ranks != list(range(world_size)):
        keys["ranks"] = ranks
    if uneven:
        keys["row_sizes"] = heights
    return keys

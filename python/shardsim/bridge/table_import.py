"""One table of a TorchRec model, as the keys of a scenario's `[[tables]]`."""

import dataclasses
import sys
from typing import Any

from shardsim.bridge.model_tables import (
    ModelTable,
    Notes,
    even_rows,
    has_gradient_hooks,
    stock_name,
)
from shardsim.bridge.optimizer_import import holders, ordinary_keys
from shardsim.bridge.scenario_file import plain_name
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.torchrec_model import EVICTION_POLICIES
from shardsim.traits import COLUMN_SPLIT_TYPES

_CONFIG_FIELDS = """name num_embeddings embedding_dim feature_names pooling data_type need_pos
    weight_init_min weight_init_max init_fn""".split()
_PLAN_FIELDS = """sharding_type compute_kernel ranks sharding_spec stochastic_rounding
    output_dtype""".split()
# These choose where rows are kept, who else may write them, or what becomes of ids beyond a table.
_HARMLESS_FIELDS = """stash_weights enable_embedding_update cache_params enforce_hbm
    bounds_check_mode key_value_params""".split()
KERNELS = ("fused", "fused_uvm_caching", "fused_uvm", "dense")
_READ_ONLY_SUFFIX = "_readonly"
_MCH_POLICIES = {theirs: ours for ours, theirs in EVICTION_POLICIES.items()}
# For each of TorchRec's filters: our name for it, its keyword, and our key for that keyword.
_MCH_FILTERS = {
    "average_threshold_filter": ("average", None, None),
    "dynamic_threshold_filter": ("dynamic", "threshold_skew_multiplier", "filter_threshold"),
    "probabilistic_threshold_filter": ("probabilistic", "per_id_probability", "filter_probability"),
}


def table_keys(table: ModelTable, notes: Notes) -> Json:
    config = table.config
    keys: Json = {
        "name": table.name,
        "num_embeddings": int(config.num_embeddings),
        "embedding_dim": int(config.embedding_dim),
        "feature_names": table.features,
        "pooling": table.pooling,
    }
    if table.path:
        keys["collection"] = table.path
    keys["data_type"] = plain_name(config.data_type)
    if keys["data_type"] not in ("fp32", "fp16"):
        raise table.refusal(
            f"a scenario cannot represent data_type = {keys['data_type']}", "Use FP32 or FP16."
        )
    for bound in ("weight_init_min", "weight_init_max"):
        if (value := getattr(config, bound)) is not None:
            keys[bound] = float(value)
    bounds = {"a": config.get_weight_init_min(), "b": config.get_weight_init_max()}
    is_uniform = stock_name(getattr(config.init_fn, "func", None)) == "uniform_"
    if not is_uniform or config.init_fn.keywords != bounds:
        notes.drop("init_fn", "initial weights are uniform from weight_init_min to weight_init_max")
    _check_other_fields(table, config, _CONFIG_FIELDS, notes)
    if table.processors is None and not table.sequence and table.collection._is_weighted:
        keys["weighted"] = True
    if table.sequence and table.sharded:
        keys["use_index_dedup"] = bool(table.collection._use_index_dedup)
    elif table.sequence:
        everywhere = getattr(sys.modules.get("torchrec.distributed.embedding"), "EC_INDEX_DEDUP", 0)
        if everywhere or table.sharder:
            keys["use_index_dedup"] = bool(everywhere or table.inner_sharder._use_index_dedup)
        else:
            notes.assume("use_index_dedup", "false; give `sharders` to have it read")
    if table.remapper is not None:
        keys |= _collision_keys(table, notes)
    return keys


def _check_other_fields(table: ModelTable, record: Any, known: list[str], notes: Notes) -> None:
    """TorchRec does not read the fields that a user's subclass adds."""
    stock = next(each for each in type(record).__mro__ if stock_name(each))
    for each in dataclasses.fields(stock):
        if each.name in known or getattr(record, each.name) in (None, each.default):
            continue
        if each.name not in _HARMLESS_FIELDS:
            raise table.refusal(
                f"a scenario cannot represent {each.name}",
                f"Leave {each.name} out to check the rest of the model.",
            )
        notes.drop(each.name, "it changes no result for ids within the table")


def _collision_keys(table: ModelTable, notes: Notes) -> Json:
    remapper = table.remapper
    read_only = []
    if stock_name(type(remapper)) == "MCHManagedCollisionModule":
        collision = _mch_keys(table)
    elif stock_name(type(remapper)) == "HashZchManagedCollisionModule":
        collision = _mpzch_keys(table, notes)
        read_only = [f for f in table.features if f.lower().endswith(remapper._read_only_suffix)]
    else:
        raise table.refusal(
            f"a scenario cannot represent {type(remapper).__name__}",
            "Use MCHManagedCollisionModule or HashZchManagedCollisionModule, and not a subclass.",
        )
    if read_only:
        collision["read_only_features"] = read_only
    for feature in table.features:
        if feature.endswith(_READ_ONLY_SUFFIX) and feature not in read_only:
            raise table.refusal(
                f"TorchRec admits the ids of {quoted(feature)}, which a scenario takes for "
                "read-only by its name",
                "Rename the feature.",
            )
    keys: Json = {"managed_collision": collision}
    if collision["kind"] == "mch" and collision["input_hash_size"] == 0:
        # Our 0 routes by hash, and TorchRec's by remainder, as our 1 does for ids beyond it.
        collision["input_hash_size"] = 1
        keys["id_range"] = 2 * table.config.num_embeddings
        notes.assume("input_hash_size", "1 routes as TorchRec's 0; ids are below twice the rows")
    return keys


def _mch_keys(table: ModelTable) -> Json:
    remapper = table.remapper
    policy = remapper._eviction_policy
    if (name := _MCH_POLICIES.get(stock_name(type(policy)) or "")) is None:
        raise table.refusal(
            f"a scenario cannot represent the eviction policy {type(policy).__name__}",
            f"Use one of {', '.join(_MCH_POLICIES)}, and not a subclass.",
        )
    if remapper._input_hash_func is not None:
        raise table.refusal(
            "a scenario cannot represent input_hash_func",
            "Import the model without it. The scenario's ids then stand for hashed ones.",
        )
    if not table.sharded and remapper._buckets != 1:
        raise table.refusal("sharding ignores MCH's buckets", "Leave buckets out.")
    keys: Json = {
        "kind": "mch",
        "input_hash_size": int(remapper._input_hash_size),
        "eviction_interval": int(remapper._eviction_interval),
        "history": "first_batch",
        "eviction_policy": name,
    }
    if name != "lfu":
        keys["decay_exponent"] = float(policy._decay_exponent)
    if (admits := policy._threshold_filtering_func) is None:
        return keys
    known = _MCH_FILTERS.get(stock_name(getattr(admits, "func", admits)) or "")
    positional, keywords = getattr(admits, "args", ()), getattr(admits, "keywords", {})
    if known is None or positional or keywords.keys() - {known[1]}:
        raise table.refusal(
            "a scenario cannot represent its threshold_filtering_func",
            f"Use one of {', '.join(_MCH_FILTERS)}, bare or in a functools.partial with keywords.",
        )
    keys["filter"], theirs, ours = known
    if ours and theirs in keywords:
        keys[ours] = float(keywords[theirs])
    return keys


def _mpzch_keys(table: ModelTable, notes: Notes) -> Json:
    remapper = table.remapper
    buckets, rows = int(remapper._buckets), table.config.num_embeddings
    even = [rows // buckets * bucket for bucket in range(buckets + 1)]
    for setting, is_set in {
        "no_bag": getattr(remapper, "_no_bag", False),
        "is_inference": remapper._is_inference,
        "enable_per_feature_lookups": getattr(remapper, "_enable_per_feature_lookups", False),
        "uneven output_segments": list(remapper._output_segments) != even,
        "a fraction in percent_reserved_slots": remapper._percent_reserved_slots % 1,
    }.items():
        if is_set:
            raise table.refusal(
                f"a scenario cannot represent {setting}",
                "Leave that out to check the rest of the model.",
            )
    keys: Json = {
        "kind": "mpzch",
        "input_hash_size": int(remapper._input_hash_size),
        "total_num_buckets": buckets,
        "max_probe": int(remapper._max_probe),
        "disable_fallback": bool(remapper._disable_fallback),
    }
    if remapper._opt_in_prob >= 0:
        keys["opt_in_prob"] = int(remapper._opt_in_prob)
        keys["percent_reserved_slots"] = int(remapper._percent_reserved_slots)
    if (policy := remapper._eviction_policy_name) is not None:
        keys["eviction_policy"] = plain_name(policy).removesuffix("_eviction")
        config = remapper._eviction_config
        if keys["eviction_policy"] == "per_feature_ttl":
            ttls = dict(zip(config.features, config.per_feature_ttl, strict=True))
            keys["per_feature_ttl"] = [int(ttls[feature]) for feature in table.features]
        else:
            keys["single_ttl"] = int(config.single_ttl)
        notes.assume("ttl", "a step stands for an hour")
    for setting in ("track_id_freq", "write_runtime_meta_dim"):
        if getattr(remapper, f"_{setting}", None):
            notes.drop(setting, "it only keeps statistics")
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
    keys: Json = {"sharding_type": kind, "compute_kernel": plain_name(sharding.compute_kernel)}
    if keys["compute_kernel"] not in KERNELS:
        raise table.refusal(
            f"a scenario cannot represent the {keys['compute_kernel']} kernel",
            f"Plan it with one of {', '.join(KERNELS)}.",
        )
    _check_other_fields(table, sharding, _PLAN_FIELDS, notes)
    if kind == "data_parallel":
        return keys
    if not (shards := shards_of(table, sharding)):
        raise table.refusal(
            f"TorchRec refuses a {kind} plan without a sharding_spec",
            "Make the plan with its planner or construct_module_sharding_plan.",
        )
    widths = {shard["offsets"][1]: shard["sizes"][1] for shard in shards}
    if kind in COLUMN_SPLIT_TYPES:
        keys["column_sizes"] = list(widths.values())
    ranks = [shard["rank"] for shard in shards]
    heights = [shard["sizes"][0] for shard in shards if shard["offsets"][1] == 0]
    if heights != even_rows(table.config.num_embeddings, len(heights)):
        if world_size is None:
            raise table.refusal(
                f"its uneven row shards {heights} cannot be kept without their ranks",
                "Split its rows evenly, or import it with keep_ranks and without 2D parallel.",
            )
        keys["row_sizes"] = heights
    if world_size is not None and (kind != "row_wise" or ranks != list(range(world_size))):
        keys["ranks"] = ranks
    return keys


def check_position_weights_unshared(tables: list[ModelTable]) -> None:
    owners: dict[int, str] = {}
    for table in tables:
        for feature in table.features if table.processors is not None else []:
            reader = f"{quoted(feature)} of table {quoted(table.name)}"
            if (first := owners.setdefault(id(_weights_of(table, feature)), reader)) != reader:
                raise table.refusal(
                    f"its feature {quoted(feature)} shares position weights with {first}, and in "
                    "a scenario each has its own",
                    "Give each table features of its own, and each feature its own weights.",
                )


def processor_keys(table: ModelTable, own: Any, notes: Notes) -> Json:
    """The keys of `feature_processor`. `own` is the user's ordinary optimizer, or None."""
    weights = {feature: _weights_of(table, feature) for feature in table.features}
    lengths = {feature: len(each) for feature, each in weights.items()}
    if len(set(lengths.values())) > 1:
        raise table.refusal(
            f"its features take bags of up to {lengths} ids, and a scenario has one max_length "
            "for a table",
            "Import the model with one length for them all: the shortest to check it, or the "
            "longest to convert its checkpoint.",
        )
    rates = {feature: _rate_of(table, each, own, notes) for feature, each in weights.items()}
    if len(set(rates.values())) > 1:
        raise table.refusal(
            f"its position weights learn at the rates {rates}, and a scenario has one for a table",
            "Train them all alike, and give that optimizer as `optimizer`.",
        )
    first = table.features[0]
    keys: Json = {"max_length": lengths[first]}
    return keys | ({} if rates[first] is None else {"learning_rate": rates[first]})


def _weights_of(table: ModelTable, feature: str) -> Any:
    processor = table.processors
    if stock_name(type(processor)) == "PositionWeightedModuleCollection":
        if feature in processor.position_weights:
            return processor.position_weights[feature]
    else:
        by_feature = getattr(processor, "_feature_processors", processor)
        processor = by_feature._modules.get(feature, processor)
        if stock_name(type(processor)) == "PositionWeightedModule":
            return processor.position_weight
    raise table.refusal(
        f"a scenario cannot represent what {type(processor).__name__} does to {quoted(feature)}",
        "Use TorchRec's position weights on every feature, or import the weighted "
        "EmbeddingBagCollection alone.",
    )


def _rate_of(table: ModelTable, weights: Any, own: Any, notes: Notes) -> float | None:
    if not weights.requires_grad:
        return 0.0
    if has_gradient_hooks(weights):
        raise table.refusal(
            "a scenario cannot represent the gradient hooks on its position weights",
            "Remove them to check the rest of the model.",
        )
    if getattr(weights, "_in_backward_optimizers", None):
        raise table.refusal(
            "its position weights have an optimizer in backward, which sharding drops from the "
            "meta device, and which a scenario cannot represent",
            "Give apply_optimizer_in_backward only the tables' weights, and train these with "
            "`optimizer`.",
        )
    found = holders(own, weights)
    if not found and own is None:
        notes.assume("position weights", "trained by sgd at the default rate; give `optimizer`")
        return None
    if not found:
        raise table.refusal(
            "no `optimizer` that was given holds its position weights",
            "Give the optimizer that trains them, or freeze them with requires_grad=False.",
        )
    remedy = "Import the model with plain SGD on them to check the rest of it."
    keys = ordinary_keys(table, found, "its position weights", ("SGD",), remedy, notes)
    return float(keys["learning_rate"])

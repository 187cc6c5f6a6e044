"""TorchRec's modules, plan, sharders and batches for the tables of a `case` request.

Everything here returns calls (see calls.py) over the variable `device`, and needs no torch.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from shardsim.calls import Call, Name
from shardsim.protocol import Json
from shardsim.traits import OPTIMIZERS

HARNESS = "shardsim.harness"
DEVICE = Name(None, "device")
TORCH = Name(None, "torch")
META = TORCH.dot("device")("meta")

EVICTION_POLICIES = {
    "lfu": "LFU_EvictionPolicy",
    "lru": "LRU_EvictionPolicy",
    "distance_lfu": "DistanceLFU_EvictionPolicy",
}


@dataclass
class Collection:
    """Tables that TorchRec can keep in one module, which is called `name` in the model."""

    name: str
    sequence: bool
    weighted: bool
    processed: bool
    managed: bool
    tables: list[Json] = field(default_factory=list)

    def features(self) -> list[str]:
        return list(dict.fromkeys(chain(*(table["feature_names"] for table in self.tables))))

    def output_key(self, table: str, feature: str) -> str:
        readers = Counter(chain(*(each["feature_names"] for each in self.tables)))
        return f"{feature}@{table}" if readers[feature] > 1 else feature

    def weight_key(self, table: str) -> str:
        """In the model's state_dict, and its optimizer's."""
        wrapper = "._embedding_bag_collection" if self.processed else ""
        wrapper = "._embedding_module" if self.managed else wrapper
        holder = "embeddings" if self.sequence else "embedding_bags"
        return f"{self.name}{wrapper}.{holder}.{table}.weight"

    def collision_prefix(self, table: str) -> str:
        return f"{self.name}._managed_collision_collection._managed_collision_modules.{table}."

    def position_weights_key(self, feature: str) -> str:
        return f"{self.name}._feature_processors.position_weights.{feature}"


def collections_of(tables: list[Json]) -> list[Collection]:
    """One for each `collection` and kind of table, since a module holds tables of one kind."""
    collections: dict[tuple[str, str], Collection] = {}
    for table in tables:
        sequence = table["pooling"] == "none"
        processed = bool(table.get("feature_processor"))
        weighted = processed or table["weighted"]
        managed = bool(table.get("managed_collision"))
        kind = f"sequence{table['embedding_dim']}" if sequence else "pooled"
        kind += "_processed" if processed else "_weighted" if weighted else ""
        kind += "_managed" if managed else ""
        given = table.get("collection") or ""
        if (given, kind) not in collections:
            # A module's name has no dots.
            name = re.sub(r"\W", "_", f"{given}_{kind}") if given else kind
            while any(each.name == name for each in collections.values()):
                name += "_"
            collections[given, kind] = Collection(name, sequence, weighted, processed, managed)
        collections[given, kind].tables.append(table)
    return list(collections.values())


def collection_with(collections: list[Collection], table: str) -> Collection:
    return next(c for c in collections if any(each["name"] == table for each in c.tables))


def model(collections: list[Collection], return_remapped: bool = False) -> Call:
    """The unsharded model, on the meta device."""
    return Name(HARNESS, "Model")(
        {each.name: _module(each, return_remapped) for each in collections}
    )


def _module(collection: Collection, return_remapped: bool) -> Call:
    configs = [_config(table) for table in collection.tables]
    if collection.sequence:
        module = Name("torchrec", "EmbeddingCollection")(configs, device=META)
    else:
        weighted = {"is_weighted": True} if collection.weighted else {}
        module = Name("torchrec", "EmbeddingBagCollection")(configs, **weighted, device=META)
    if collection.managed:
        remappers = {table["name"]: _remapper(table) for table in collection.tables}
        return Name(HARNESS, "with_managed_collision")(module, remappers, return_remapped)
    if collection.processed:
        lengths = {
            feature: table["feature_processor"]["max_length"]
            for table in collection.tables
            for feature in table["feature_names"]
        }
        positions = Name("torchrec.modules.feature_processor_", "PositionWeightedModuleCollection")
        wrapper = "FeatureProcessedEmbeddingBagCollection"
        return Name("torchrec.modules.fp_embedding_modules", wrapper)(module, positions(lengths))
    return module


def _config(table: Json) -> Call:
    keys = {key: table[key] for key in ("name", "num_embeddings", "embedding_dim", "feature_names")}
    if table["pooling"] == "mean":
        keys["pooling"] = Name("torchrec", "PoolingType.MEAN")
    if table["data_type"] == "fp16":
        keys["data_type"] = Name("torchrec", "DataType.FP16")
    if table.get("managed_collision"):
        # A random initialiser would leave the oracle nothing to expect of an evicted row.
        keys["init_fn"] = Name("functools", "partial")(TORCH.dot("nn.init.constant_"), val=0.5)
    sequence = table["pooling"] == "none"
    return Name("torchrec", "EmbeddingConfig" if sequence else "EmbeddingBagConfig")(**keys)


def _remapper(table: Json) -> Call:
    module = "torchrec.modules.mc_modules"
    collision = table["managed_collision"]
    policy: Json = {}
    if collision["eviction_policy"] != "lfu":
        policy["decay_exponent"] = collision["decay_exponent"]
    if collision["filter"] == "average":
        policy["threshold_filtering_func"] = Name(module, "average_threshold_filter")
    elif collision["filter"] == "dynamic":
        policy["threshold_filtering_func"] = Name("functools", "partial")(
            Name(module, "dynamic_threshold_filter"),
            threshold_skew_multiplier=collision["filter_threshold"],
        )
    return Name(module, "MCHManagedCollisionModule")(
        zch_size=table["num_embeddings"] - collision["mch_size"],
        device=META,
        eviction_policy=Name(module, EVICTION_POLICIES[collision["eviction_policy"]])(**policy),
        eviction_interval=collision["eviction_interval"],
        **{key: collision[key] for key in ("input_hash_size", "mch_size") if collision[key]},
    )


def compute_kernel(table: Json) -> str:
    """TorchRec has no fused kernel for data-parallel tables."""
    return "dense" if table["sharding_type"] == "data_parallel" else str(table["compute_kernel"])


def plan(collections: list[Collection], device_type: str) -> Call:
    """Written shard by shard, since TorchRec's planner offers no row split on the CPU."""
    types = "torchrec.distributed.types"
    return Name(types, "ShardingPlan")(
        {
            each.name: Name(types, "EmbeddingModuleShardingPlan")(
                {table["name"]: parameter_sharding(table, device_type) for table in each.tables}
            )
            for each in collections
        }
    )


def parameter_sharding(table: Json, device_type: str, local_world_size: int | None = None) -> Call:
    """Rank r has GPU r modulo `local_world_size` or, by default, all ranks share one machine."""
    types = "torchrec.distributed.types"

    def placement(rank: int) -> str:
        index = rank % local_world_size if local_world_size else rank
        return f"rank:{rank}/" + ("cpu" if device_type == "cpu" else f"{device_type}:{index}")

    shards = [
        Name(types, "ShardMetadata")(shard["offsets"], shard["sizes"], placement(shard["rank"]))
        for shard in table["shards"]
    ]
    kernel = compute_kernel(table)
    replicated = table["sharding_type"] == "data_parallel"
    return Name(types, "ParameterSharding")(
        sharding_type=table["sharding_type"],
        # The UVM kernels differ from the fused one in where a GPU keeps the rows.
        compute_kernel="fused" if device_type == "cpu" and kernel != "dense" else kernel,
        ranks=[shard["rank"] for shard in table["shards"]],
        sharding_spec=None if replicated else Name(types, "EnumerableShardingSpec")(shards),
    )


def sharders(collections: list[Collection], qcomms: Json) -> list[Call]:
    """TorchRec's own, one for each type of module."""
    common: Json = {}
    if qcomms["forward_precision"] != "fp32" or qcomms["backward_precision"] != "fp32":
        common["qcomm_codecs_registry"] = _codecs(qcomms)
    tables = chain(*(each.tables for each in collections))
    dedup = {"use_index_dedup": True} if any(t["use_index_dedup"] for t in tables) else {}

    def sharder(module: str, name: str) -> Name:
        return Name(f"torchrec.distributed.{module}", f"{name}CollectionSharder")

    pooled = sharder("embeddingbag", "EmbeddingBag")(**common)
    sequence = sharder("embedding", "Embedding")(**common, **dedup)
    result: list[Call] = []
    for each in collections:
        if each.managed and each.sequence:
            wanted = sharder("mc_embedding", "ManagedCollisionEmbedding")(sequence)
        elif each.managed:
            wanted = sharder("mc_embeddingbag", "ManagedCollisionEmbeddingBag")(pooled)
        elif each.processed:
            wanted = sharder("fp_embeddingbag", "FeatureProcessedEmbeddingBag")(pooled)
        else:
            wanted = sequence if each.sequence else pooled
        if wanted not in result:
            result.append(wanted)
    return result


def _codecs(qcomms: Json) -> Call:
    module = "torchrec.distributed.fbgemm_qcomm_codec"
    keys: Json = {}
    for way in ("forward", "backward"):
        keys[f"{way}_precision"] = Name(module, f"CommType.{qcomms[f'{way}_precision'].upper()}")
        if qcomms[f"{way}_loss_scale"] != 1:
            keys[f"{way}_loss_scale"] = qcomms[f"{way}_loss_scale"]
    config = Name(module, "QCommsConfig")(**keys)
    return Name(module, "get_qcomm_codecs_registry")(config, device=DEVICE)


def fused_optimizers(
    collections: list[Collection], any_kernel: bool = False
) -> dict[str, tuple[Name, Json]]:
    """The class and settings of each fused table's optimizer, by the key of its weights."""
    return {
        each.weight_key(table["name"]): (
            Name("torchrec", "optim").dot(OPTIMIZERS[table["optimizer"]["type"]].fused_class),
            _fused_settings(table),
        )
        for each in collections
        for table in each.tables
        if any_kernel or compute_kernel(table) != "dense"
    }


def _plain_settings(optimizer: Json) -> Json:
    keys = OPTIMIZERS[optimizer["type"]].settings
    return {"lr": optimizer["learning_rate"]} | {key: optimizer[key] for key in keys}


def _fused_settings(table: Json) -> Json:
    optimizer = table["optimizer"]
    traits = OPTIMIZERS[optimizer["type"]]
    settings = _plain_settings(optimizer)
    if _decays_by_mode(optimizer):
        module = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
        mode = Name(module, "WeightDecayMode").dot(optimizer["weight_decay_mode"].upper())
        settings |= {"weight_decay": optimizer["weight_decay"], "weight_decay_mode": mode}
    if traits.has_max_norm and optimizer["max_norm"]:
        settings["max_norm"] = optimizer["max_norm"]
    if optimizer["max_gradient"]:
        settings |= {"gradient_clipping": True, "max_gradient": optimizer["max_gradient"]}
    if table["data_type"] == "fp16":
        settings["stochastic_rounding"] = optimizer["stochastic_rounding"]
    return settings


def _decays_by_mode(optimizer: Json) -> bool:
    return bool(
        OPTIMIZERS[optimizer["type"]].has_decay_mode
        and optimizer["weight_decay"]
        and optimizer["weight_decay_mode"] != "none"
    )


def has_ordinary_optimizer(table: Json) -> bool:
    optimizer = table["optimizer"]
    extras = _decays_by_mode(optimizer) or optimizer["max_gradient"] or optimizer["max_norm"]
    return OPTIMIZERS[optimizer["type"]].ordinary is not None and not extras


def dense_optimizers(collections: list[Collection], any_kernel: bool = False) -> Json:
    """As `fused_optimizers`, for tables with the dense kernel and for position weights."""
    result = {}
    for each in collections:
        for table in each.tables:
            optimizer = table["optimizer"]
            if (any_kernel or compute_kernel(table) == "dense") and has_ordinary_optimizer(table):
                ordinary = OPTIMIZERS[optimizer["type"]].ordinary
                result[each.weight_key(table["name"])] = (ordinary, _plain_settings(optimizer))
            for feature in table["feature_names"] if each.processed else []:
                settings = {"lr": table["feature_processor"]["learning_rate"]}
                result[each.position_weights_key(feature)] = (TORCH.dot("optim.SGD"), settings)
    return result


def batch(collection: Collection, rank_batch: Json, variable: bool) -> Call:
    """One rank's KeyedJaggedTensor for one collection."""
    names = collection.features()
    features = [feature for feature in rank_batch["features"] if feature["name"] in names]
    keys: dict[str, Any] = {"bags": {feature["name"]: feature["ids"] for feature in features}}
    if collection.sequence:
        # A feature whose samples share bags has fewer bags. Empty ones pad it, and add no output.
        count = max(rank_batch["batch_size"], *(len(feature["ids"]) for feature in features))
        keys["bags"] = {f["name"]: f["ids"] + [[]] * (count - len(f["ids"])) for f in features}
    if collection.weighted:
        keys["weights"] = {
            feature["name"]: feature.get("weights") or [[1.0] * len(bag) for bag in feature["ids"]]
            for feature in features
        }
    if variable and not collection.sequence:
        in_order = list(range(rank_batch["batch_size"]))
        keys["inverse"] = {f["name"]: f.get("inverse_indices") or in_order for f in features}
    return Name(HARNESS, "jagged")(**keys)

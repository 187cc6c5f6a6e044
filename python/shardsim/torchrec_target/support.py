"""What the target can run on TorchRec, and where TorchRec differs from shardsim by design.

A case is declined here only if it needs a GPU, has no form in TorchRec's terms, or has no model
in the oracle. Whatever TorchRec itself refuses or gets wrong is left to be found.
"""

from collections import Counter
from collections.abc import Iterator

from shardsim.protocol import Json
from shardsim.torchrec_model import (
    Collection,
    compute_kernel,
    fused_optimizers,
    has_ordinary_optimizer,
)
from shardsim.torchrec_target.recipe import Step
from shardsim.traits import LATE_MEAN_TYPES, OPTIMIZERS, ROW_SPLIT_TYPES

_DIFFERENCES = [
    "mean_by_reciprocal",
    "gradient_divided_first",
    "mch_routing_by_range",
    "mch_history_first_batch",
    "eviction_fills_half",
]
_CUDA_DIFFERENCES = [
    "bias_correction_in_fp32",
    "adam_by_reciprocal",
    "step_counts_evaluations",
    "max_norm_rounds_twice",
]

_FEATURES = """hosts mean sequence weighted weighted_mean shared_tables shared_features
    uneven_batches empty_batches variable_batch evaluation float_arithmetic dense_kernel
    empty_shards uneven_columns weight_decay max_gradient fp16_tables quantized_comms
    position_weights mch mch_filters mch_fallback custom_rows""".split()
_CUDA_FEATURES = ["index_dedup", "max_norm"]


def supports(gpu_count: int, max_table_elements: int) -> Json:
    return {
        "optimizers": [
            name for name, each in OPTIMIZERS.items() if gpu_count or not each.needs_cuda
        ],
        "features": _FEATURES + (_CUDA_FEATURES if gpu_count else []),
        "max_world_size": gpu_count or 64,
        "max_table_elements": max_table_elements,
        "column_multiple": 4,
    }


def differences(device_type: str) -> list[str]:
    return _DIFFERENCES + (["fp16_step_rounded"] if device_type == "cpu" else _CUDA_DIFFERENCES)


def obstacles(case: Json, collections: list[Collection], device_type: str) -> Iterator[str]:
    """Reasons to skip a case that `supports` lets through."""
    for collection in collections:
        for table in collection.tables:
            yield from _table_obstacles(table, collection, case, device_type)
        readers = Counter(name for table in collection.tables for name in table["feature_names"])
        if collection.processed and max(readers.values()) > 1:
            yield "TorchRec keeps position weights by feature, so two tables cannot each have some"
        if "variable_batch" in case["needs"] and device_type == "cpu" and _merges(collection):
            yield "variable batch needs CUDA where a rank has tables of several lookup groups"
    sequences = [table for each in collections if each.sequence for table in each.tables]
    if len({table["use_index_dedup"] for table in sequences}) > 1:
        yield "TorchRec's use_index_dedup holds for all sequence tables or for none"


def step_obstacle(step: Step, collections: list[Collection]) -> str | None:
    """The synchronous collectives give gradients of a type that the dense kernel cannot read."""
    has_sharded_dense_table = any(
        table["compute_kernel"] == "dense" and table["sharding_type"] != "data_parallel"
        for collection in collections
        if collection.name in step.synchronous
        for table in collection.tables
    )
    if step.training and has_sharded_dense_table:
        return "uneven batches over row shards, beside a sharded dense table, need CUDA"
    return None


def _merges(collection: Collection) -> bool:
    """Whether some rank joins the outputs of several fused kernels under one sharding type."""
    settings = fused_optimizers([collection])
    kernels: dict[tuple[str, int], object] = {}
    for table in [] if collection.sequence else collection.tables:
        key = collection.weight_key(table["name"])
        kernel = (table["pooling"], table["data_type"], settings.get(key))
        for shard in table["shards"] if key in settings else []:
            if kernels.setdefault((table["sharding_type"], shard["rank"]), kernel) != kernel:
                return True
    return False


def _table_obstacles(
    table: Json, collection: Collection, case: Json, device_type: str
) -> Iterator[str]:
    optimizer = table["optimizer"]
    if collection.managed and collection.processed:
        yield "TorchRec has no module with both managed collision and a feature processor"
    if collection.managed and optimizer["type"] == "rowwise_adagrad" and device_type == "cpu":
        yield "resetting an evicted row under rowwise_adagrad needs CUDA"
    if compute_kernel(table) == "dense":
        if not has_ordinary_optimizer(table):
            yield (
                "TorchRec leaves a dense or data-parallel table to your own optimizer, and the "
                "target has only plain sgd, adagrad and rowwise_adagrad for it"
            )
        if table["data_type"] == "fp16":
            yield "a dense or data-parallel fp16 table is trained in fp16, which is not modelled"
    divided_late = table["pooling"] == "mean" and table["sharding_type"] in ROW_SPLIT_TYPES
    if optimizer["max_gradient"] and (divided_late or "variable_batch" in case["needs"]):
        yield "TorchRec clips a gradient after dividing or summing it, which is not modelled"
    if table["sharding_type"] != "data_parallel":
        yield from _quantisation_obstacles(table, case, device_type)


def _quantisation_obstacles(table: Json, case: Json, device_type: str) -> Iterator[str]:
    qcomms = case["qcomms"]
    ways = [way for way in ("forward", "backward") if qcomms[f"{way}_precision"] != "fp32"]
    if not ways:
        return
    if device_type == "cpu" and any(qcomms[f"{way}_precision"] == "bf16" for way in ways):
        yield "bf16 collectives need CUDA"
    sums_rows = table["sharding_type"] in ROW_SPLIT_TYPES and table["pooling"] != "none"
    if (
        case["world_size"] == 1  # Nothing is sent, so nothing is rounded.
        or any(qcomms[f"{way}_loss_scale"] != 1 for way in ways)  # Divided out before widening.
        or table["pooling"] == "mean"
        or table["optimizer"]["max_gradient"]
        # The synchronous collectives leave a gradient of row shards unrounded.
        or (sums_rows and {"variable_batch", "uneven_batches"} & set(case["needs"]))
        or (sums_rows and (ways != ["backward"] or table["sharding_type"] != "row_wise"))
    ):
        yield "TorchRec rounds these quantised collectives at other points than the oracle models"


def table_differences(collections: list[Collection], types: dict[str, str]) -> dict[str, list[str]]:
    """`types` has each table's sharding type, as the ranks report it."""
    by_table = {}
    for collection in collections:
        divided_late = [
            table["name"]
            for table in collection.tables
            if table["pooling"] == "mean" and types[table["name"]] in LATE_MEAN_TYPES
        ]
        for table in collection.tables if divided_late else []:
            by_table[table["name"]] = ["divisor_epsilon"]
            if collection.weighted and table["name"] in divided_late:
                by_table[table["name"]].append("mean_by_weight_sum")
    return by_table

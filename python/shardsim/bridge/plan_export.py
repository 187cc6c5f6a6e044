"""Turns the output of `shardsim plan --json` into TorchRec's ShardingPlan."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardsim.bridge.model_tables import ModelTable, even_rows, is_a, tables_of
from shardsim.calls import evaluate
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.torchrec_model import compute_kernel, parameter_sharding
from shardsim.traits import HOST_SPLIT_TYPES, LATE_MEAN_TYPES, ROW_SPLIT_TYPES, SEQUENCE_TYPES

_FUSED_WIDTH_MULTIPLE = 4


def preferred_types(table: ModelTable, offered: list[str]) -> list[str]:
    """The types under which TorchRec trains this table correctly, and with its fused optimizer.

    If there are none, a plan that the export refuses is better than one that loses `fused_params`.
    """
    fused = [each for each in offered if each != "data_parallel"]
    if table.config.embedding_dim % _FUSED_WIDTH_MULTIPLE:
        has_fused_params = getattr(table.inner_sharder, "fused_params", None)
        right = [] if has_fused_params else [each for each in offered if each not in fused]
    else:
        right = [each for each in fused if table.pooling != "mean" or each not in ROW_SPLIT_TYPES]
    return right or fused or offered


def to_torchrec_plan(
    plan: Json | str | os.PathLike[str], model: Any, device_type: str = "cuda"
) -> Any:
    """The ShardingPlan of the unsharded `model`. `plan` is the JSON document, or its file.

    Raises BridgeError with each known way in which this plan would make TorchRec fail or be wrong.
    """
    device_type = getattr(device_type, "type", device_type)  # A torch.device will do.
    if device_type not in ("cpu", "cuda"):
        raise BridgeError(f"the device type is {quoted(device_type)}", 'Give "cuda" or "cpu".')
    world, planned = _read(plan)
    tables = tables_of(model).tables
    if any(table.sharded for table in tables):
        raise BridgeError("the model is sharded already", "Give it as it was before that.")
    names = {table.name for table in tables}
    if differing := sorted(names ^ planned.keys()):
        where = "model" if differing[0] in names else "plan"
        raise BridgeError(
            f"table {quoted(differing[0])} is only in the {where}",
            "Plan the scenario that shardsim.from_torchrec makes of this model.",
        )
    refusals = [
        f"table {quoted(table.name)}: {cause}. {workaround}."
        for table in tables
        for cause, workaround in _refusals(table, tables, planned, world, device_type)
    ]
    if refusals:
        raise BridgeError(
            "\n  ".join(["TorchRec cannot take this plan:", *refusals]),
            "Change the scenario, and plan again.",
        )

    from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan

    modules = {table.path: EmbeddingModuleShardingPlan() for table in tables}
    for table in tables:
        call = parameter_sharding(planned[table.name], device_type, world["local_world_size"])
        modules[table.path][table.config.name] = evaluate(call)
    return ShardingPlan(modules)


def _read(plan: Json | str | os.PathLike[str]) -> tuple[dict[str, int], dict[str, Json]]:
    try:
        document = plan if isinstance(plan, dict) else json.loads(Path(plan).read_bytes())
        if not document["ok"] or document["format"] != 1:
            raise ValueError("it reports a failure, or has another format")
        kernels = {each["name"]: each["compute_kernel"] for each in document["estimate"]["tables"]}
        world = {key: int(document[key]) for key in ("world_size", "local_world_size")}
        group_size = document["sharding_group_size"] or world["world_size"]
        planned = {
            table["name"]: {
                "sharding_type": table["sharding_type"],
                "global_size": table["global_size"],
                "compute_kernel": kernels[table["name"]],
                "shards": [
                    {"rank": int(shard["rank"]), "mch_size": shard.get("mch_size")}
                    | {
                        key: [int(shard[key][0]), int(shard[key][1])]
                        for key in ("offsets", "sizes")
                    }
                    for shard in table["shards"]
                ],
            }
            for table in document["tables"]
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BridgeError(
            f"cannot read the plan: {cause}", "Give the output of `shardsim plan SCENARIO --json`."
        ) from None
    if group_size != world["world_size"]:
        raise BridgeError(
            "the plan has 2D replicas, which a ShardingPlan cannot express",
            "Plan one sharding group for DMPCollection: no [replication], and --world its size.",
        )
    return world, planned


def _refusals(
    table: ModelTable,
    tables: list[ModelTable],
    planned: dict[str, Json],
    world: dict[str, int],
    device_type: str,
) -> Iterator[tuple[str, str]]:
    """Each cause, and its workaround."""
    layout = planned[table.name]
    kind, shards = layout["sharding_type"], layout["shards"]
    shape = [table.config.num_embeddings, table.config.embedding_dim]
    if layout["global_size"] != shape:
        yield (
            f"it is {shape} in the model but {layout['global_size']} in the plan",
            "Import it anew",
        )
        return
    dense = compute_kernel(layout) == "dense"
    empty = any(shard["sizes"][0] == 0 for shard in shards)
    if table.sequence and kind not in SEQUENCE_TYPES:
        yield f"an EmbeddingCollection cannot be {kind}", "Use row_wise or column_wise"
    if not dense and any(shard["sizes"][1] % _FUSED_WIDTH_MULTIPLE for shard in shards):
        yield (
            "the fused kernel needs shards whose width 4 divides",
            "Change column_sizes, pad embedding_dim, or use data_parallel",
        )
    yield from _width_refusals(table, tables, planned)
    # Buckets and fallback rows make row shards uneven too, and are then the cause to name.
    if refusals := list(_collision_refusals(table, layout, world["world_size"])):
        yield from refusals
    elif kind in ROW_SPLIT_TYPES:
        yield from _row_refusals(layout, world)
    if empty and (table.remapper is not None or (device_type == "cpu" and not dense)):
        yield "a shard has no rows", "Use table_wise, or give the table more rows"
    if dense and table.in_backward_classes:
        yield (
            "TorchRec never runs the optimizer in backward of a data-parallel or dense table",
            "Use the fused kernel and shard it, or leave it out of apply_optimizer_in_backward and "
            "train it with your own optimizer",
        )
    if dense and table.sequence and device_type == "cpu":
        yield "on the CPU the dense kernel pools a sequence", "Use the fused kernel and shard it"
    if table.pooling == "mean":
        siblings = [(t, planned[t.name]["sharding_type"]) for t in tables if t.path == table.path]
        yield from _mean_refusals(table, kind, siblings)


def _width_refusals(
    table: ModelTable, tables: list[ModelTable], planned: dict[str, Json]
) -> Iterator[tuple[str, str]]:
    layout = planned[table.name]
    held = {(shard["rank"], shard["sizes"][1]) for shard in layout["shards"]}
    if len(held) > len({rank for rank, _ in held}):
        yield "one rank has column blocks of two widths", "Give them one width, or a rank each"
    if table.sequence and layout["sharding_type"] == "column_wise":
        widths = {
            shard["sizes"][1]
            for other in tables
            if other.path == table.path and planned[other.name]["sharding_type"] == "column_wise"
            for shard in planned[other.name]["shards"]
        }
        if len(widths) > 1:
            yield (
                f"its EmbeddingCollection has column blocks of widths {sorted(widths)}",
                "Give its tables one min_partition, and no column_sizes",
            )


def _row_refusals(layout: Json, world: dict[str, int]) -> Iterator[tuple[str, str]]:
    whole = layout["sharding_type"] not in HOST_SPLIT_TYPES
    count = world["world_size" if whole else "local_world_size"]
    blocks: dict[int, list[Json]] = {}
    for shard in layout["shards"]:
        blocks.setdefault(shard["offsets"][1], []).append(shard)
    for block in blocks.values():
        first = block[0]["rank"] // count * count
        if [shard["rank"] for shard in block] != list(range(first, first + count)):
            yield (
                f"its shards are not on every rank of the {'world' if whole else 'host'} in turn",
                "Give it all of those ranks in order, and one row shard for each",
            )
            return
        if [shard["sizes"][0] for shard in block] != even_rows(layout["global_size"][0], count):
            yield (
                "its row shards are not equal blocks, which TorchRec's routing assumes",
                "Leave out row_sizes and row_capacities",
            )
            return


def _collision_refusals(table: ModelTable, layout: Json, ranks: int) -> Iterator[tuple[str, str]]:
    if table.remapper is None:
        return
    if layout["sharding_type"] != "row_wise":
        yield "managed collision is only sharded by rows", 'Set sharding_type = "row_wise"'
    if layout["compute_kernel"] == "dense":
        yield "managed collision needs the fused kernel", 'Set compute_kernel = "fused"'
    if any(shard["mch_size"] for shard in layout["shards"]):
        yield "TorchRec has no fallback rows", "Set mch_size = 0"
    if is_a(table.remapper, "HashZchManagedCollisionModule") and table.remapper._buckets % ranks:
        yield (
            f"{ranks} ranks cannot share {table.remapper._buckets} buckets equally",
            "Use a world that divides total_num_buckets",
        )


def _mean_refusals(
    table: ModelTable, kind: str, siblings: list[tuple[ModelTable, str]]
) -> Iterator[tuple[str, str]]:
    workaround = "Use table_wise or column_wise"
    if kind == "grid_shard":
        yield "under grid_shard TorchRec returns the sum for the mean", workaround
    if kind not in LATE_MEAN_TYPES:
        return
    if table.processors is not None:
        yield f"under {kind} TorchRec divides a processed mean by its positions", workaround
    features = [feature for each, _ in siblings for feature in each.features]
    for other, other_kind in siblings:
        shared = any(features.count(feature) > 1 for feature in other.features)
        if other_kind not in LATE_MEAN_TYPES or (shared and other.pooling == "sum"):
            yield (
                f"under {kind} TorchRec applies its mean's divisor to table {quoted(other.name)}",
                f"{workaround}, or give it an EmbeddingBagCollection of its own",
            )
            return

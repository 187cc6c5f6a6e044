"""Turns a TorchRec model and its plan into a scenario."""

import os
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardsim.bridge import sharding_rules, table_import
from shardsim.bridge.atomic import replace_file
from shardsim.bridge.model_tables import ModelTable, ModelTables, Notes, is_a, stock_name, tables_of
from shardsim.bridge.optimizer_import import optimizer_keys
from shardsim.bridge.scenario_file import plain_name
from shardsim.errors import BridgeError, quoted
from shardsim.libraries import require
from shardsim.protocol import Json
from shardsim.traits import HOST_SPLIT_TYPES, SHARDING_TYPES

_NAMES_IN_A_NOTE = 3
_ALL_TO_ALL = "POOLED_EMBEDDINGS_ALL_TO_ALL"
_REDUCE_SCATTER = "POOLED_EMBEDDINGS_REDUCE_SCATTER"


@dataclass
class ImportedScenario:
    """`assumed` and `dropped` are sections of `scenario`: what was guessed or left out, and why."""

    scenario: Json

    @property
    def assumed(self) -> dict[str, str]:
        return self.scenario.setdefault("assumed", {})  # type: ignore[no-any-return]

    @property
    def dropped(self) -> dict[str, str]:
        return self.scenario.setdefault("dropped", {})  # type: ignore[no-any-return]

    def notes(self) -> list[str]:
        return [
            f"{label} {name}: {reason}"
            for label, reasons in [("assumed", self.assumed), ("dropped", self.dropped)]
            for name, reason in reasons.items()
        ]

    def toml(self) -> str:
        keys = {k: v for k, v in self.scenario.items() if v or k not in ("assumed", "dropped")}
        return str(require("tomli-w", "writing a scenario as TOML").dumps(keys))

    def write(self, path: str | os.PathLike[str]) -> None:
        replace_file(Path(path), self.toml())


def from_torchrec(
    model: Any,
    plan: Any = None,
    *,
    sharders: list[Any] | None = None,
    optimizer: Any = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
    batch_size: int | None = None,
    keep_ranks: bool = True,
) -> ImportedScenario:
    """The scenario of a model, before or after DistributedModelParallel. It calls no collective.

    Raises BridgeError for what a scenario cannot represent, and what TorchRec would ignore or
    refuse. A sharded model knows its plan, sharders and world. `optimizer` is the ordinary one,
    which trains data-parallel and dense tables and position weights. Without `keep_ranks` the
    plan's sharding types and column blocks are kept but not their places, so that `--world` may
    vary.
    """
    if plan is not None and not isinstance(getattr(plan, "plan", None), dict):
        raise BridgeError(f"a {type(plan).__name__} is not a plan", "Give a ShardingPlan.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise BridgeError(f"{optimizer!r} is not an optimizer", "Give a torch.optim.Optimizer.")
    found = tables_of(model)
    _check_job(found)
    sharding_rules.match_sharders(found, sharders)
    table_import.check_position_weights_unshared(found.tables)
    shardings = sharding_rules.shardings_of(found, plan)
    # Our exact arithmetic would replace the model's initial weights with its own.
    result = ImportedScenario({"arithmetic": "float", "assumed": {}, "dropped": {}})
    world = _read_world(result, found.tables, shardings, world_size, local_world_size)
    if keep_ranks and "replication" in result.scenario:
        result.dropped["ranks"] = "under 2D parallel the planner places the shards"
        keep_ranks = False
    elif not keep_ranks and any(shardings.values()):
        result.dropped["ranks"] = "the planner places the shards, as keep_ranks is off"
    if sharders is not None and found.tables[0].sharded:
        result.dropped["sharders"] = "a sharded model keeps the settings that it was built with"
    if batch_size is None:
        result.assumed["batch_size"] = "the default; give `batch_size`"
    else:
        result.scenario["batch_size"] = batch_size
    result.assumed["data"] = "synthetic bags, steps and seed, and no pipeline"
    if qcomms := _qcomms_keys(found.tables, shardings):
        result.scenario["qcomms"] = qcomms
    elif sharders is None and not found.tables[0].sharded:
        result.assumed["qcomms"] = "fp32; give `sharders` if theirs have codecs"

    notes = _MergedNotes()
    result.scenario["tables"] = [
        _table(
            table,
            shardings[table.name],
            optimizer,
            world if keep_ranks else None,
            notes.of(table.name),
        )
        for table in found.tables
    ]
    for path, kind in found.other_embeddings.items():
        notes.of(path).drop(kind, "it is not one of the tables, and is not checked")
    notes.add_to(result.scenario, [table.name for table in found.tables])
    if found.has_dense_layers:
        result.dropped["dense layers"] = "seeded gradients stand in for them"
    return result


class _MergedNotes:
    """Merges a note that several tables or modules share into one that names them."""

    def __init__(self) -> None:
        self._names: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)

    def of(self, name: str) -> Notes:
        return Notes(
            assume=lambda topic, reason: self._names["assumed", topic, reason].append(name),
            drop=lambda topic, reason: self._names["dropped", topic, reason].append(name),
        )

    def add_to(self, scenario: Json, all_tables: list[str]) -> None:
        for (section, topic, reason), repeated in self._names.items():
            names = list(dict.fromkeys(repeated))
            if names != all_tables:
                topic += " of " + ", ".join(map(quoted, names[:_NAMES_IN_A_NOTE]))
                if len(names) > _NAMES_IN_A_NOTE:
                    topic += f" and {len(names) - _NAMES_IN_A_NOTE} more"
            scenario[section][topic] = reason


def _check_job(found: ModelTables) -> None:
    for path, kind in found.unknown.items():
        raise BridgeError(
            f"a scenario cannot represent the {kind} at {quoted(path)}",
            "Import the model's other collections, without that module.",
        )
    if not getattr(sys.modules.get("torchrec.distributed.comm_ops"), "GRADIENT_DIVISION", True):
        raise BridgeError(
            "set_gradient_division(False) makes TorchRec sum gradients over the ranks, and a "
            "scenario averages them",
            "Leave the division on, and multiply your loss by the world size if you want the sum.",
        )


def _read_world(
    result: ImportedScenario,
    tables: list[ModelTable],
    shardings: Json,
    world_size: int | None,
    local_world_size: int | None,
) -> int | None:
    scenario = result.scenario
    planned = [(table, shardings[table.name]) for table in tables if shardings[table.name]]
    shards = [shard for each in planned for shard in table_import.shards_of(*each)]
    ranks = [s["rank"] for s in shards] + [r for _, each in planned for r in each.ranks or []]
    env = _env_of(tables)
    if is_a(env, "ShardingEnv2D") and env is not None:
        world_size = world_size or env.global_world_size
        scenario["replication"] = {
            "sharding_group_size": env.world_size,
            "use_inter_host_allreduce": bool(env.use_inter_host_allreduce),
        }
        result.assumed["replication.sync_interval"] = "1; your loop calls sync()"
    elif env is not None:
        world_size = world_size or env.world_size
    if world_size is None and ranks:
        world_size = max(ranks) + 1
        result.assumed["world_size"] = f"{world_size}, from the plan's highest rank"
    if world_size is None:
        result.assumed["world_size"] = "the default; give `world_size`, or --world"
    elif ranks and max(ranks) >= world_size:
        raise BridgeError(
            f"the plan uses rank {max(ranks)}, but the world has {world_size} ranks",
            "Give the plan's own world_size. To change it, use keep_ranks=False and --world.",
        )
    else:
        scenario["world_size"] = world_size

    if env is not None and os.environ.get("LOCAL_WORLD_SIZE", "").isdigit():
        local_world_size = local_world_size or int(os.environ["LOCAL_WORLD_SIZE"])
    for table, sharding in planned:
        if not local_world_size and sharding.sharding_type in HOST_SPLIT_TYPES:
            offsets = [shard["offsets"] for shard in table_import.shards_of(table, sharding)]
            local_world_size = sum(column == 0 for _, column in offsets)
    if local_world_size:
        scenario["local_world_size"] = local_world_size
    else:
        result.assumed["local_world_size"] = "one host; give `local_world_size`"
    return world_size


def _env_of(tables: list[ModelTable]) -> Any:
    envs = [table.collection._env for table in tables if table.sharded]
    for table, env in zip(tables, envs, strict=False):
        strategy = plain_name(getattr(env, "sharding_strategy", "default"))
        for setting, is_set in {
            f"the {strategy} sharding strategy": strategy != "default",
            "node_group_size": getattr(env, "node_group_size", None),
            "a sharding group of its own size": env.world_size != envs[0].world_size,
        }.items():
            if is_set:
                raise table.refusal(
                    f"a scenario cannot represent {setting}",
                    "Leave that out to check the rest of the model.",
                )
    return envs[0] if envs else None


def _table(
    table: ModelTable,
    sharding: Any,
    optimizer: Any,
    world_size: int | None,
    notes: Notes,
) -> Json:
    sharding_rules.check_hooks(table, notes)
    keys = table_import.table_keys(table, notes)
    if table.processors is not None:
        keys["feature_processor"] = table_import.processor_keys(table, optimizer, notes)
    if sharding is not None:
        keys |= table_import.sharding_keys(table, sharding, world_size, notes)
    else:
        keys |= sharding_rules.restrictions(table)
    types = [keys["sharding_type"]] if sharding is not None else keys.get("sharding_types")
    dense = keys.get("compute_kernel") == "dense" or types == ["data_parallel"]
    if not types or "data_parallel" in types:
        sharding_rules.check_replicas_sync(table)
        if not dense:
            notes.assume(
                "plan",
                "none was given. If yours makes a table data_parallel, its fused optimizer will "
                "not train it: give `plan`",
            )
    return keys | {"optimizer": optimizer_keys(table, sharding, dense, optimizer, notes)}


def _qcomms_keys(tables: list[ModelTable], shardings: Json) -> Json:
    """Empty for fp32. A scenario has one setting for all of its collectives."""
    used = [
        (table, collective, _codec_keys(table, collective))
        for table in tables
        for collective in _collectives(table, shardings[table.name])
    ]
    for table, collective, keys in used:
        first, first_collective, first_keys = used[0]
        if keys != first_keys:
            raise BridgeError(
                f"table {quoted(first.name)} has {first_keys or 'fp32'} in {first_collective}, but "
                f"table {quoted(table.name)} has {keys or 'fp32'} in {collective}, and a scenario "
                "has one precision for all",
                "Give every sharder the same codecs, or import each collection alone.",
            )
    return used[0][2] if used else {}


def _collectives(table: ModelTable, sharding: Any) -> list[str]:
    kind = plain_name(sharding.sharding_type) if sharding else ""
    if kind == "data_parallel":
        return []
    if table.sequence:
        return ["SEQUENCE_EMBEDDINGS_ALL_TO_ALL"]
    if kind not in SHARDING_TYPES or kind in HOST_SPLIT_TYPES:
        return [_ALL_TO_ALL, _REDUCE_SCATTER]
    return [_REDUCE_SCATTER if SHARDING_TYPES[kind].rows_over else _ALL_TO_ALL]


def _codec_keys(table: ModelTable, collective: str) -> Json:
    owner = table.collection if table.sharded else table.inner_sharder
    codecs = (getattr(owner, "qcomm_codecs_registry", None) or {}).get(collective)
    keys: Json = {}
    for way in ("forward", "backward") if codecs else ():
        codec = getattr(codecs, way)
        name = stock_name(type(codec))
        if name == "NoOpQuantizedCommCodec":
            continue
        precision = plain_name(codec._comm_precision) if name == "QuantizedCommCodec" else None
        output = plain_name(getattr(codec, "_output_dtype", None) or "fp32")
        if precision not in ("fp32", "fp16", "bf16") or output != "fp32":
            raise table.refusal(
                f"a scenario cannot represent its {way} codec "
                f"({precision or type(codec).__name__}, decoded to {output})",
                "Use get_qcomm_codecs_registry with FP32, FP16 or BF16, and no output_dtype.",
            )
        if precision != "fp32":
            keys[f"{way}_precision"] = precision
        if codec._loss_scale is not None:
            keys[f"{way}_loss_scale"] = float(codec._loss_scale)
    return keys

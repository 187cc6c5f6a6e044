"""Turns a TorchRec model and its plan into a scenario."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardsim.bridge import table_import
from shardsim.bridge.atomic import replace_file
from shardsim.bridge.errors import BridgeError, quoted
from shardsim.bridge.model_tables import ModelTable, is_a, tables_of
from shardsim.bridge.plan_export import sharding_types_for
from shardsim.bridge.scenario_file import scenario_text
from shardsim.protocol import Json


@dataclass
class ImportedScenario:
    """`assumed` and `dropped` give the reason for each field."""

    scenario: Json
    assumed: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    def notes(self) -> list[str]:
        return [
            f"{label} {name}: {reason}"
            for label, reasons in [("assumed", self.assumed), ("dropped", self.dropped)]
            for name, reason in reasons.items()
        ]

    def toml(self) -> str:
        return scenario_text(self.scenario, ["Imported from a TorchRec model.", *self.notes()])

    def write(self, path: str | os.PathLike[str]) -> None:
        replace_file(Path(path), self.toml())


def from_torchrec(
    model: Any,
    plan: Any = None,
    *,
    sharders: list[Any] | None = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
    batch_size: int | None = None,
    keep_ranks: bool = True,
) -> ImportedScenario:
    """The scenario of a model, before or after DistributedModelParallel. It calls no collective.

    A sharded model knows its plan, sharders and world. Tables without a plan are left to our
    planner. Without `keep_ranks` it keeps the plan's sharding types and column blocks but not
    their places, so that `--world` may vary.
    """
    found = tables_of(model)
    if plan is not None and not isinstance(getattr(plan, "plan", None), dict):
        raise BridgeError(f"a {type(plan).__name__} is not a plan", "Give a ShardingPlan.")
    shardings = {table.name: _sharding_of(table, plan) for table in found.tables}
    # Our exact arithmetic would replace the model's first weights with its own.
    result = ImportedScenario({"arithmetic": "float"})
    world = _read_world(result, found.tables, shardings, world_size, local_world_size)
    if keep_ranks and "replication" in result.scenario:
        result.dropped["ranks"] = "under 2D parallel the planner places the shards"
        keep_ranks = False
    elif not keep_ranks and any(shardings.values()):
        result.dropped["ranks"] = "the planner places the shards, as keep_ranks is off"
    if batch_size is None:
        result.assumed["batch_size"] = "the default; give `batch_size`"
    else:
        result.scenario["batch_size"] = batch_size
    result.assumed["data"] = "synthetic bags, steps and seed, and no pipeline"
    result.scenario["tables"] = [
        _table(result, table, shardings[table.name], sharders or [], world if keep_ranks else None)
        for table in found.tables
    ]
    for path, kind in found.foreign.items():
        result.dropped[f"module {quoted(path)}"] = f"a {kind} is not imported"
    if found.has_dense_layers:
        result.dropped["dense layers"] = "seeded gradients stand in for them"
    owners = [table.collection for table in found.tables] + (sharders or [])
    if any(getattr(owner, "qcomm_codecs_registry", None) for owner in owners):
        result.dropped["qcomms"] = "codecs do not tell their precision; write [qcomms] yourself"
    elif not sharders and not found.tables[0].sharded:
        result.assumed["qcomms"] = "fp32"
    _note_unused_plan(result, found.tables, plan)
    _note_merged_collections(result, found.tables)
    return result


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _sharding_of(table: ModelTable, plan: Any) -> Any:
    if plan is None:
        return table.collection.module_sharding_plan[table.config.name] if table.sharded else None
    # A tower's plan is under the tower's path.
    paths = [path for path in plan.plan if _is_within(table.path, path)]
    parts = [plan.plan[path] for path in sorted(paths, key=len, reverse=True)]
    name = table.config.name
    return next((part[name] for part in parts if isinstance(part, dict) and name in part), None)


def _note_unused_plan(result: ImportedScenario, tables: list[ModelTable], plan: Any) -> None:
    for path, part in plan.plan.items() if plan else []:
        held = {table.config.name for table in tables if _is_within(table.path, path)}
        for name in part if isinstance(part, dict) else [""]:
            if name not in held:
                key = f"plan {quoted(f'{path}.{name}'.strip('.'))}"
                result.dropped[key] = "the model has no such table there"


def _note_merged_collections(result: ImportedScenario, tables: list[ModelTable]) -> None:
    """A scenario has no collections, and some of TorchRec's faults depend on them."""
    paths_by_kind: dict[tuple[object, ...], set[str]] = {}
    for table, keys in zip(tables, result.scenario["tables"], strict=True):
        extras = [bool(keys.get(k)) for k in ("weighted", "feature_processor", "managed_collision")]
        kind = (table.sequence and table.config.embedding_dim, *extras)
        paths_by_kind.setdefault(kind, set()).add(table.path)
    for paths in paths_by_kind.values():
        if len(paths) > 1:
            result.dropped["collections " + ", ".join(map(quoted, sorted(paths)))] = (
                "--as and --target torchrec take them for one, and may find a fault between "
                "their tables that the model lacks; import each alone to be sure"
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
    env = next((table.collection._env for table in tables if table.sharded), None)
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
        if not local_world_size and sharding.sharding_type in ("table_row_wise", "grid_shard"):
            offsets = [shard["offsets"] for shard in table_import.shards_of(table, sharding)]
            local_world_size = sum(column == 0 for _, column in offsets)
    if local_world_size:
        scenario["local_world_size"] = local_world_size
    else:
        result.assumed["local_world_size"] = "one host; give `local_world_size`"
    return world_size


def _table(
    result: ImportedScenario,
    table: ModelTable,
    sharding: Any,
    sharders: list[Any],
    world_size: int | None,
) -> Json:
    prefix = f"tables.{quoted(table.name)}."
    notes = table_import.Notes(
        assume=lambda key, reason: result.assumed.update({prefix + key: reason}),
        drop=lambda key, reason: result.dropped.update({prefix + key: reason}),
    )
    keys = table_import.table_keys(table, sharders, notes)
    keys["optimizer"] = table_import.optimizer_keys(table, sharders, sharding, notes)
    if sharding is not None:
        return keys | table_import.sharding_keys(table, sharding, world_size, notes)
    notes.assume("sharding_type", "our planner's choice among those that TorchRec takes")
    return keys | {"sharding_types": sharding_types_for(table)}

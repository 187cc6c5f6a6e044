"""Matches modules with sharders and plans as DistributedModelParallel does, and refuses a model
that it would leave unsharded or would change."""

from typing import Any

from shardsim.bridge.model_tables import (
    ModelTable,
    ModelTables,
    Notes,
    has_gradient_hooks,
    own_method,
    stock_name,
)
from shardsim.bridge.plan_export import preferred_types
from shardsim.bridge.scenario_file import plain_name
from shardsim.bridge.table_import import KERNELS
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.traits import SEQUENCE_TYPES, SHARDING_TYPES

_SHARDED_METHODS = ("forward", "input_dist", "compute", "output_dist", "compute_and_output_dist")


def match_sharders(found: ModelTables, sharders: list[Any] | None) -> None:
    """Sets each table's `sharder`."""
    # TorchRec goes by a module's exact type, and the last sharder for it wins.
    by_type = {sharder.module_type: sharder for sharder in sharders or []}
    was_sharded = found.is_distributed or any(table.sharded for table in found.tables)
    owners: dict[int, ModelTable] = {}
    for table in found.tables:
        kind = type(table.module)
        if not table.sharded:
            table.sharder = by_type.get(kind)
            has_sharder = stock_name(kind) if sharders is None else table.sharder
            if was_sharded or not has_sharder:
                raise table.refusal(
                    f"TorchRec does not shard its {kind.__name__}, which takes a sharder and a "
                    "plan for exactly that class",
                    "Give a sharder for it; get_default_sharders() has TorchRec's own."
                    if stock_name(kind)
                    else "Hold TorchRec's collection in a module of your own instead of "
                    "subclassing it.",
                )
            _check_embedding(table)
        _check_own_code(table)
        if not table.weight.requires_grad:
            raise table.refusal(
                "it has requires_grad=False, which sharding and the fused kernel ignore",
                "Freeze it with a learning rate of 0 instead.",
            )
        if (first := owners.setdefault(id(table.weight), table)) is not table:
            raise table.refusal(
                f"it shares its weights with table {quoted(first.name)}, and sharding unties them",
                "Make them one table with the feature_names of both.",
            )


def _check_own_code(table: ModelTable) -> None:
    for module in (table.module, table.collection):
        if method := own_method(module, *_SHARDED_METHODS):
            raise table.refusal(
                f"a scenario cannot represent {method}, and TorchRec's sharders ignore it",
                "Move that code to a module that holds TorchRec's collection.",
            )
    for sharder in (table.sharder, table.inner_sharder):
        if method := own_method(sharder, "shard"):
            raise table.refusal(
                f"a scenario cannot represent {method}",
                "Import the model with TorchRec's sharder, and check yours with "
                "--target torchrec --factory.",
            )


def _check_embedding(table: ModelTable) -> None:
    """Sharding builds a table anew from its config, whatever was done to torch's module."""
    embedding, config = table.embedding, table.config
    kind = type(embedding)
    if stock_name(kind) not in ("Embedding", "EmbeddingBag"):
        raise table.refusal(
            f"sharding ignores or refuses its {kind.__name__}",
            "Keep the module that its collection made.",
        )
    dtype = "float32" if plain_name(config.data_type) == "fp32" else "float16"
    for setting, actual, built in [
        ("padding_idx", embedding.padding_idx, None),
        ("max_norm", embedding.max_norm, None),
        ("scale_grad_by_freq", embedding.scale_grad_by_freq, False),
        ("mode", getattr(embedding, "mode", "none"), table.pooling),
        ("dtype", plain_name(table.weight.dtype), dtype),
        ("shape", list(table.weight.shape), [config.num_embeddings, config.embedding_dim]),
    ]:
        if actual != built:
            raise table.refusal(
                f"its {kind.__name__} has {setting} = {actual}, which sharding ignores",
                f"Leave {setting} as the collection made it: only the table's config counts.",
            )


def check_hooks(table: ModelTable, notes: Notes) -> None:
    if has_gradient_hooks(table.weight):
        raise table.refusal(
            "its weight has gradient hooks, which sharding drops and the fused kernel never calls",
            "Hook the collection's output instead, or clip with gradient_clipping in fused_params.",
        )
    kept = [table.remapper] if table.remapper is not None else []
    kept += table.processors.modules() if table.processors is not None else []
    for module in [table.embedding, *kept]:
        if hooks := _hooks_of(module):
            raise table.refusal(
                f"a scenario cannot represent the {hooks} on its {type(module).__name__}, and "
                "sharding may drop them",
                "Remove them to check the rest of the model.",
            )
    if hooks := _hooks_of(table.module) or _hooks_of(table.collection):
        if not table.sharded:
            raise table.refusal(
                f"its collection has {hooks}, which sharding drops",
                "Register them on the sharded module.",
            )
        notes.assume(hooks, "they change no ids, outputs or gradients")


def _hooks_of(module: Any) -> str | None:
    if module._forward_hooks or module._forward_pre_hooks:
        return "forward hooks"
    return "backward hooks" if module._backward_hooks or module._backward_pre_hooks else None


def check_replicas_sync(table: ModelTable) -> None:
    marks = ("_torchrec_data_parallel_skip_grad_sync", "_skip_data_parallel_grad_sync")
    if any(getattr(table.collection, mark, False) for mark in marks):
        raise table.refusal(
            "a scenario cannot represent mark_data_parallel_skip_grad_sync",
            "Leave it out, or give a plan in which the table is not data_parallel.",
        )


def shardings_of(found: ModelTables, plan: Any) -> Json:
    """Each table's ParameterSharding by its name, or None for all if there is no plan yet."""
    if plan is None:
        return {
            t.name: t.collection.module_sharding_plan[t.config.name] if t.sharded else None
            for t in found.tables
        }
    remedy = "Give the plan that was made for this model, with the module that it was made for."
    for path, part in plan.plan.items():
        for name in (
            [] if path in found.other_embeddings else part if isinstance(part, dict) else [""]
        ):
            if name not in found.names.get(path, []):
                raise BridgeError(
                    f"the plan has table {quoted(name)} at {quoted(path)}, where the model has no "
                    "such table in a collection",
                    remedy,
                )
    for table in found.tables:
        if table.config.name not in plan.plan.get(table.path, {}):
            raise table.refusal(
                f"the plan does not have it at {quoted(table.path)}, so TorchRec would raise or "
                "leave it unsharded",
                remedy,
            )
    return {table.name: plan.plan[table.path][table.config.name] for table in found.tables}


def restrictions(table: ModelTable) -> Json:
    """For a table without a plan: the sharding types and kernel that its sharder offers, and those
    of the types that our planner should prefer because they can be exported."""
    if table.sharder is not None:
        offers = {
            kind: kernels
            for device in ("cpu", "cuda")
            for kind in table.sharder.sharding_types(device)
            if (kernels := table.sharder.compute_kernels(kind, device))
        }
    elif table.remapper is not None:
        offers = {"row_wise": KERNELS}
    else:
        offers = dict.fromkeys(SEQUENCE_TYPES if table.sequence else SHARDING_TYPES, KERNELS)
    types = [kind for kind in SHARDING_TYPES if kind in offers]
    offered = {kernel for kind in types if kind != "data_parallel" for kernel in offers[kind]}
    kernel = next((each for each in KERNELS if each in offered), None)
    if not types or (offered and kernel is None):
        raise table.refusal(
            f"its sharder offers {offers}, and none of that will do",
            f"Let it offer one of {', '.join(SHARDING_TYPES)}, with the fused kernel.",
        )
    keys: Json = {} if types == list(SHARDING_TYPES) else {"sharding_types": types}
    if (preferred := preferred_types(table, types)) != types:
        keys["preferred_sharding_types"] = preferred
    return keys | ({} if kernel in (None, "fused") else {"compute_kernel": kernel})

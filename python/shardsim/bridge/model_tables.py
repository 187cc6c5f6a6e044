"""Finds the embedding tables in a TorchRec model, sharded or not.

Classes are recognised by name, so that nothing here imports torch.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shardsim.bridge.errors import BridgeError
from shardsim.bridge.scenario_file import plain_name
from shardsim.protocol import Json

_COLLECTIONS = ("EmbeddingBagCollection", "EmbeddingCollection")
_WRAPPERS = {
    "FeatureProcessedEmbeddingBagCollection": "_embedding_bag_collection",
    "BaseManagedCollisionEmbeddingCollection": "_embedding_module",
    "BaseShardedManagedCollisionEmbeddingCollection": "_embedding_module",
}
_PARALLEL = ("DistributedModelParallel", "DistributedDataParallel", "FullyShardedDataParallel")


def is_a(value: object, *names: str) -> bool:
    """Whether it is one of these classes of torch or TorchRec, sharded or not, unquantised."""
    return any(
        each.__name__.removeprefix("Sharded") in names
        and each.__module__.startswith("torch")
        and "quant" not in each.__module__
        for each in type(value).__mro__
    )


@dataclass
class ModelTable:
    name: str  # In a scenario: `path.table` if several modules have a table of that name.
    path: str  # Of the module that a sharder takes.
    config: Any
    module: Any  # The one at `path`.
    collection: Any  # The EmbeddingBagCollection or EmbeddingCollection that it is or wraps.

    @property
    def sequence(self) -> bool:
        return is_a(self.collection, "EmbeddingCollection")

    @property
    def sharded(self) -> bool:
        return hasattr(self.collection, "module_sharding_plan")

    @property
    def pooling(self) -> str:
        return "none" if self.sequence else plain_name(self.config.pooling)

    @property
    def features(self) -> list[str]:
        return list(self.config.feature_names) or [self.config.name]

    @property
    def remapper(self) -> Any:
        collisions = getattr(self.module, "_managed_collision_collection", None)
        if collisions is None:
            return None
        return collisions._managed_collision_modules[self.config.name]

    @property
    def processors(self) -> Any:
        return getattr(self.module, "_feature_processors", None)

    def optimizer_settings(self, sharders: list[Any]) -> Json:
        """What TorchRec hands to FBGEMM for this table, or would."""
        if self.sharded:
            return self._built_settings()
        settings = dict(getattr(self.inner_sharder(sharders), "fused_params", None) or {})
        holder = self.collection.embeddings if self.sequence else self.collection.embedding_bags
        weight = holder[self.config.name].weight
        for optimizer in getattr(weight, "_optimizer_classes", [])[:1]:
            settings |= {"optimizer": optimizer} | weight._optimizer_kwargs[0]
        return settings

    def inner_sharder(self, sharders: list[Any]) -> Any:
        sharder = next((s for s in sharders if s.module_type is type(self.module)), None)
        return getattr(sharder, "_e_sharder", None) or getattr(sharder, "_ebc_sharder", sharder)

    def _built_settings(self) -> Json:
        if self.sequence:
            shardings = self.collection._sharding_type_to_sharding.values()
        else:
            shardings = self.collection._embedding_shardings
        return next(
            dict(table.fused_params or {})
            for sharding in shardings
            for groups in sharding._grouped_embedding_configs_per_rank
            for group in groups
            for table in group.embedding_tables
            if table.name == self.config.name
        )


@dataclass
class ModelTables:
    tables: list[ModelTable] = field(default_factory=list)
    # The classes, by path, of modules that hold embeddings in some other way.
    foreign: dict[str, str] = field(default_factory=dict)
    has_dense_layers: bool = False


def tables_of(model: Any) -> ModelTables:
    if not hasattr(model, "named_children"):
        raise BridgeError(f"a {type(model).__name__} is not a model", "Give a torch.nn.Module.")
    found = ModelTables()
    _visit(model, "", found, set())
    if not found.tables:
        raise BridgeError(
            "the model has no EmbeddingBagCollection or EmbeddingCollection with tables",
            "Give the model that you train, before any quantisation.",
        )
    uses = Counter(table.name for table in found.tables)
    for table in found.tables:
        if uses[table.name] > 1:
            table.name = f"{table.path}.{table.name}"
    return found


def _visit(module: Any, path: str, found: ModelTables, seen: set[int]) -> None:
    while is_a(module, *_PARALLEL):
        module = module.module
    if id(module) in seen:
        return
    seen.add(id(module))
    inner = next((key for name, key in _WRAPPERS.items() if is_a(module, name)), None)
    collection = getattr(module, inner) if inner else module
    kind = type(module).__name__
    if is_a(collection, *_COLLECTIONS):
        pooled = is_a(collection, "EmbeddingBagCollection")
        configs = collection._embedding_bag_configs if pooled else collection._embedding_configs
        found.tables += [ModelTable(each.name, path, each, module, collection) for each in configs]
    elif is_a(module, "Embedding", "EmbeddingBag", "ObjectPool", "BaseGroupedFeatureProcessor") or (
        type(module).__module__.startswith("torchrec")
        and kind.endswith(("Pool", "ManagedCollisionCollection", *_COLLECTIONS))
    ):
        found.foreign[path] = kind
    else:
        found.has_dense_layers |= any(True for _ in module.parameters(recurse=False))
        for name, child in module.named_children():
            _visit(child, f"{path}.{name}" if path else name, found, seen)


def even_rows(rows: int, shard_count: int) -> list[int]:
    """How both libraries split rows unless told otherwise."""
    block = -(-rows // shard_count)
    return [max(0, min(block, rows - index * block)) for index in range(shard_count)]

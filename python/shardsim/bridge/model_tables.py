"""Finds the embedding tables in a TorchRec model, sharded or not.

Classes are recognised by name, so that nothing here imports torch.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardsim.bridge.scenario_file import plain_name
from shardsim.errors import BridgeError, quoted
from shardsim.libraries import too_old
from shardsim.protocol import Json

_COLLECTIONS = ("EmbeddingBagCollection", "EmbeddingCollection")
_WRAPPERS = {
    "FeatureProcessedEmbeddingBagCollection": "_embedding_bag_collection",
    "BaseManagedCollisionEmbeddingCollection": "_embedding_module",
    "BaseShardedManagedCollisionEmbeddingCollection": "_embedding_module",
}
_PARALLEL = ("DistributedModelParallel", "DistributedDataParallel", "FullyShardedDataParallel")


def stock_name(definition: Any) -> str | None:
    """The name of a class or function of torch, TorchRec or FBGEMM, and None for a user's own."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    is_stock = package in ("torch", "torchrec", "fbgemm_gpu")
    return getattr(definition, "__name__", None) if is_stock else None


def is_a(value: object, *names: str) -> bool:
    """Whether it is one of these classes of torch or TorchRec, sharded or not, unquantised."""
    return any(
        (stock_name(each) or "").removeprefix("Sharded") in names
        and not each.__module__.startswith(("torchrec.quant", "torchrec.distributed.quant"))
        for each in type(value).__mro__
    )


def own_method(value: object, *methods: str) -> str | None:
    """The first of these that a user's subclass defines."""
    for kind in type(value).__mro__:
        for method in methods if stock_name(kind) is None else ():
            if method in vars(kind):
                return f"{kind.__name__}.{method}"
    return None


def has_gradient_hooks(weight: Any) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@dataclass
class Notes:
    """Each takes a topic and the reason. Nothing that changes results may be dropped."""

    assume: Callable[[str, str], None]
    drop: Callable[[str, str], None]


@dataclass
class ModelTable:
    name: str  # In a scenario: `path.table` if several modules have a table of that name.
    path: str  # Of the module that a sharder takes.
    config: Any
    module: Any  # The one at `path`.
    collection: Any  # The EmbeddingBagCollection or EmbeddingCollection that it is or wraps.
    sharder: Any = None  # The user's for `module`, if `sharders` were given.

    def refusal(self, cause: str, remedy: str) -> BridgeError:
        return BridgeError(f"table {quoted(self.name)}: {cause}", remedy)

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

    @property
    def embedding(self) -> Any:
        """Torch's Embedding or EmbeddingBag, or after sharding a bare module with its weight."""
        holder = self.collection.embeddings if self.sequence else self.collection.embedding_bags
        return holder[self.config.name]

    @property
    def weight(self) -> Any:
        return self.embedding.weight

    @property
    def in_backward_classes(self) -> list[Any]:
        """Those given to apply_optimizer_in_backward. Sharding leaves none."""
        return list(getattr(self.weight, "_optimizer_classes", []))

    @property
    def inner_sharder(self) -> Any:
        """The one for `collection`."""
        sharder = self.sharder
        return getattr(sharder, "_e_sharder", None) or getattr(sharder, "_ebc_sharder", sharder)

    @property
    def sharder_settings(self) -> Json:
        return dict(getattr(self.inner_sharder, "fused_params", None) or {})

    def fused_settings(self) -> Json:
        """What TorchRec hands to FBGEMM for this table, or would, with classes left as they are."""
        if self.sharded:
            return self._built_settings()
        settings = self.sharder_settings
        if len(classes := self.in_backward_classes) > 1:
            raise self.refusal(
                f"it has {len(classes)} optimizers in backward, and TorchRec refuses more than one",
                "Call apply_optimizer_in_backward once for each table.",
            )
        if not classes:
            return settings
        own = dict(self.weight._optimizer_kwargs[0])
        if "lr" in own:
            own["learning_rate"] = own.pop("lr")
        # Only an EmbeddingBagCollection lets this keyword win over the class.
        if self.sequence or "optimizer" not in own:
            own["optimizer"] = classes[0]
        return settings | own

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
    # The names of the tables at each path. A module that is used twice has two paths.
    names: dict[str, list[str]] = field(default_factory=dict)
    # The classes, by path, of modules that keep embeddings beside the tables, such as pools.
    other_embeddings: dict[str, str] = field(default_factory=dict)
    # The same for TorchRec's other ways to hold tables or to remap their ids.
    unknown: dict[str, str] = field(default_factory=dict)
    is_distributed: bool = False  # It is, or holds, a DistributedModelParallel.
    has_dense_layers: bool = False


def tables_of(model: Any) -> ModelTables:
    if not hasattr(model, "named_children"):
        raise BridgeError(f"a {type(model).__name__} is not a model", "Give a torch.nn.Module.")
    if cause := too_old("torchrec"):
        raise BridgeError(cause, "Upgrade TorchRec, or write the scenario by hand.")
    found = ModelTables()
    _visit(model, "", found)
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


def _visit(module: Any, path: str, found: ModelTables) -> None:
    while is_a(module, *_PARALLEL):
        found.is_distributed |= is_a(module, "DistributedModelParallel")
        module = module.module
    inner = next((key for name, key in _WRAPPERS.items() if is_a(module, name)), None)
    collection = getattr(module, inner) if inner else module
    kind = type(module).__name__
    ancestors = [stock_name(each) or "" for each in type(module).__mro__]
    if is_a(collection, *_COLLECTIONS):
        pooled = is_a(collection, "EmbeddingBagCollection")
        configs = collection._embedding_bag_configs if pooled else collection._embedding_configs
        found.names[path] = [each.name for each in configs]
        if not any(table.module is module for table in found.tables):
            found.tables += [ModelTable(c.name, path, c, module, collection) for c in configs]
    elif is_a(module, "Embedding", "EmbeddingBag", "ObjectPool", "BaseGroupedFeatureProcessor") or (
        any(name.endswith("Pool") for name in ancestors)
    ):
        found.other_embeddings[path] = kind
    elif any(
        name.endswith(("ManagedCollisionCollection", "ManagedCollisionModule", *_COLLECTIONS))
        or name.startswith("ShardedEmbeddingTower")
        for name in ancestors
    ):
        found.unknown[path] = kind
    else:
        found.has_dense_layers |= any(True for _ in module.parameters(recurse=False))
        for name, child in module.named_children():
            _visit(child, f"{path}.{name}" if path else name, found)


def even_rows(rows: int, shard_count: int) -> list[int]:
    """How both libraries split rows unless told otherwise."""
    block = -(-rows // shard_count)
    return [max(0, min(block, rows - index * block)) for index in range(shard_count)]

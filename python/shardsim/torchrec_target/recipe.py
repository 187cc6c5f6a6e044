"""The requests of a case, turned into what each rank is to do. Ranks and scripts both follow it."""

from dataclasses import dataclass

from shardsim import torchrec_model
from shardsim.calls import Call, Name
from shardsim.protocol import Json
from shardsim.traits import ROW_SPLIT_TYPES


@dataclass
class Step:
    training: bool
    synchronous: list[str]  # Collections that take TorchRec's synchronous collectives.
    load: dict[str, dict[int, list[float]]]  # Rows, by the key of their table's weights.
    batches: list[dict[str, Call]]  # For each rank, by collection.
    gradients: list[dict[tuple[str, str], list[list[float]]]]  # By collection and output.
    watch: dict[str, list[int]]  # By table.


class Recipe:
    def __init__(self, case: Json, device_type: str, factory: Name | None) -> None:
        self.world_size: int = case["world_size"]
        self.local_world_size: int = case["local_world_size"]
        self.device_type = device_type
        self.factory = factory
        self.lookups = [(each["table"], each["feature"]) for each in case["lookups"]]
        self.collections = torchrec_model.collections_of(case["tables"])
        self.load = self._rows(case)
        self._qcomms: Json = case["qcomms"]
        # TorchRec fixes from the first batch whether batches have inverse indices.
        self.variable_batch = "variable_batch" in case["needs"]
        # It cannot return remapped ids with inverse indices, or to a rank without samples.
        self._remapped = not self.variable_batch and "empty_batches" not in case["needs"]

    def definitions(self) -> Json:
        """The calls that make the model and what shards it. The last two are optimizers."""
        any_kernel = self.factory is not None  # Its plan may choose another kernel.
        return {
            "model": torchrec_model.model(self.collections, self._remapped),
            "sharders": torchrec_model.sharders(self.collections, self._qcomms),
            "plan": torchrec_model.plan(self.collections, self.device_type),
            "fused": torchrec_model.fused_optimizers(self.collections, any_kernel),
            "dense": torchrec_model.dense_optimizers(self.collections, any_kernel),
        }

    def collection(self, table: str) -> torchrec_model.Collection:
        return torchrec_model.collection_with(self.collections, table)

    def weight_key(self, table: str) -> str:
        return self.collection(table).weight_key(table)

    def is_dense(self, table: str) -> bool:
        (config,) = (each for each in self.collection(table).tables if each["name"] == table)
        return torchrec_model.compute_kernel(config) == "dense"

    def output_key(self, table: str, feature: str) -> tuple[str, str]:
        collection = self.collection(table)
        return collection.name, collection.output_key(table, feature)

    def next_step(self, request: Json) -> Step:
        ranks = request["ranks"]
        keys = [self.output_key(*lookup) for lookup in self.lookups]
        training = request["training"]
        return Step(
            training=training,
            synchronous=self._synchronous_collections(ranks),
            load=self._rows(request),
            batches=[
                {
                    each.name: torchrec_model.batch(each, rank, self.variable_batch)
                    for each in self.collections
                }
                for rank in ranks
            ],
            gradients=[
                dict(zip(keys, rank["gradients"], strict=True)) if training else {}
                for rank in ranks
            ],
            watch=request.get("watch") or {},
        )

    def _synchronous_collections(self, ranks: list[Json]) -> list[str]:
        """Gloo cannot scatter or gather uneven parts, which TorchRec's other path avoids."""
        uneven = len({rank["batch_size"] for rank in ranks}) > 1
        if self.device_type != "cpu" or not (uneven or self.variable_batch):
            return []
        return [
            each.name
            for each in self.collections
            if not each.sequence
            # A factory's plan may split the rows of any table.
            and (self.factory or any(t["sharding_type"] in ROW_SPLIT_TYPES for t in each.tables))
        ]

    def _rows(self, request: Json) -> dict[str, dict[int, list[float]]]:
        return {
            self.weight_key(table): dict(zip(part["rows"], part["weights"], strict=True))
            for table, part in (request.get("load") or {}).items()
        }

"""One rank: builds a case's DistributedModelParallel, steps it, and reports what it holds."""

from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv

from shardsim import harness
from shardsim.bridge import residents
from shardsim.calls import evaluate
from shardsim.protocol import Json
from shardsim.torchrec_target.factory import apply_factory
from shardsim.torchrec_target.recipe import Recipe, Step
from shardsim.traits import OPTIMIZERS

_STATES = list(dict.fromkeys(name for each in OPTIMIZERS.values() for name in each.state))
_RESIDENT_BUFFERS = {
    "id": residents.IDS,
    "row": residents.ROWS,
    "count": residents.COUNTS,
    "time": residents.TIMES,
}


class RankProgram:
    """Answers a Recipe with the rank's layouts, and each Step with its observations."""

    def __init__(self, device: Any) -> None:
        self._device = device
        # Each one makes a process group, which is never freed.
        self._env = ShardingEnv.from_process_group(torch.distributed.group.WORLD)
        self._case: ShardedCase | None = None

    def __call__(self, request: Recipe | Step) -> Json:
        if isinstance(request, Recipe):
            self._case = None  # Two cases' tables need not fit at once.
            self._case = ShardedCase(request, self._env, self._device)
            return {"layouts": self._case.layouts(), "own_plan": self._case.own_plan}
        assert self._case is not None, "a step came before any case"
        return self._case.step(request)


class ShardedCase:
    """A recipe's model, sharded, with its initial weights. Every rank must make it at once."""

    def __init__(self, recipe: Recipe, env: Any, device: Any) -> None:
        self._recipe = recipe
        self._device = device
        self._tables = [table["name"] for each in recipe.collections for table in each.tables]
        parts = self._evaluate(recipe.definitions())
        model, sharders, plan = parts["model"], parts["sharders"], parts["plan"]
        # Before the factory, as TorchRec's plan builders choose the kernel by it.
        harness.fuse_optimizers(model, parts["fused"])
        self.own_plan = False
        if recipe.factory:
            made = evaluate(recipe.factory)(model, device)
            apply_factory(made, model, sharders, plan, parts["fused"], device)
            self.own_plan = isinstance(made, tuple) and made[1] is not None
        self._shardings = {name: each for part in plan.plan.values() for name, each in part.items()}
        self.model = DistributedModelParallel(model, env, device, plan, sharders)
        self.optimizers = harness.make_optimizers(self.model, parts["dense"])
        self._read_state()
        for collection in recipe.collections:
            for table in collection.tables:
                self._require_asked_kernel(table)
        self._load(recipe.load)

    def step(self, step: Step) -> Json:
        rank = torch.distributed.get_rank()
        self._load(step.load)
        self.model.train(step.training)
        batches = self._evaluate(step.batches[rank])
        batches = {name: each.to(self._device) for name, each in batches.items()}
        with torch.set_grad_enabled(step.training):
            results = self.model(batches, step.synchronous)
        keys = [self._recipe.output_key(*lookup) for lookup in self._recipe.lookups]
        observed = {
            "outputs": [results["output", *key].tolist() for key in keys],
            "remapped": [_listed(results.get(("remapped", *key))) for key in keys],
        }
        if step.training:
            harness.train(results, step.gradients[rank], self.optimizers)
        self._read_state()
        return observed | {
            "state": [
                entry
                for table in self._tables
                for entry in self._table_state(table, step.watch.get(table, []))
            ],
            "position_weights": [
                _listed(self._state.get(self._recipe.collection(t).position_weights_key(feature)))
                for t, feature in self._recipe.lookups
            ],
        }

    def layouts(self) -> list[Json]:
        layouts = []
        for table in self._tables:
            key = self._recipe.weight_key(table)
            prefix = self._recipe.collection(table).collision_prefix(table)
            tensors = {
                "weight": self._state[key],
                "zch_slots": self._state.get(prefix + _RESIDENT_BUFFERS["id"]),
            } | {name: self._fused_state.get(key, {}).get(f"{table}.{name}") for name in _STATES}
            sharding_type = self._shardings[table].sharding_type
            layouts += [
                {"table": table, "tensor": name, "sharding_type": sharding_type} | _layout(tensor)
                for name, tensor in tensors.items()
                if tensor is not None
            ]
        return layouts

    def _evaluate(self, calls: object) -> Any:
        return evaluate(calls, torch=torch, device=self._device)

    def _read_state(self) -> None:
        """Reads what a checkpoint would hold, so that a stale view of a buffer is found too."""
        self._state = self.model.state_dict()
        self._fused_state = self.model.fused_optimizer.state_dict()["state"]

    def _load(self, rows_by_key: dict[str, dict[int, list[float]]]) -> None:
        for key, rows in rows_by_key.items():
            harness.write_rows(self._state[key], rows)

    def _require_asked_kernel(self, table: Json) -> None:
        """A pass must not be credited to the fused kernel if the dense one ran."""
        name = table["name"]
        key = self._recipe.weight_key(name)
        if not any(shard.numel() for _, shard in harness.local_shards(self._state[key])):
            return
        replicated = self._shardings[name].sharding_type == "data_parallel"
        asked = "dense" if replicated or table["compute_kernel"] == "dense" else "fused"
        built = "fused" if key in self.model.fused_optimizer.params else "dense"
        if built != asked:
            raise ValueError(
                f'table "{name}" has compute_kernel = "{asked}" in the scenario, but TorchRec '
                f"built the {built} kernel; change one to agree with the other"
            )
        if built == "dense" and key not in self.optimizers:
            raise ValueError(
                f'the plan makes table "{name}" dense, and its optimizer is fused only'
            )

    def _table_state(self, table: str, watch: list[int]) -> list[Json]:
        key = self._recipe.weight_key(table)
        weights = self._state[key]
        if key in self.optimizers:
            states = {"momentum1": harness.dense_state(weights, self.optimizers[key])}
        else:
            held = self._fused_state.get(key, {})
            states = {n: harness.fused_state(weights, held.get(f"{table}.{n}")) for n in _STATES}
        entries = []
        for offsets, shard in harness.local_shards(weights):
            top = offsets[0]
            rows = [row for row in watch if top <= row < top + len(shard)]
            local = [row - top for row in rows]
            entry = {"table": table, "offsets": offsets, "rows": rows}
            entry["weights"] = shard[local].tolist()
            for name, shards in states.items():
                for values in [values for at, values in shards if at == offsets]:
                    entry[name] = values[local].tolist()
            if self._recipe.collection(table).managed:
                entry["residents"] = self._residents(table)
            if len(shard):
                entries.append(entry)
        return entries

    def _residents(self, table: str) -> list[Json]:
        prefix = self._recipe.collection(table).collision_prefix(table)
        buffers = {
            name: harness.local_shards(self._state[prefix + buffer])[0][1]
            for name, buffer in _RESIDENT_BUFFERS.items()
            if prefix + buffer in self._state
        }
        taken = buffers["id"] != residents.NO_MCH_ID
        columns = [buffer[taken].tolist() for buffer in buffers.values()]
        return [dict(zip(buffers, each, strict=True)) for each in zip(*columns, strict=True)]


def _listed(tensor: Any) -> Any:
    return None if tensor is None else tensor.tolist()


def _layout(tensor: Any) -> Json:
    size = list(tensor.size())
    if isinstance(tensor, ShardedTensor):
        shards = [
            {
                "rank": each.placement.rank(),
                "offsets": each.shard_offsets,
                "sizes": each.shard_sizes,
            }
            for each in tensor.metadata().shards_metadata
        ]
    else:
        ranks = range(torch.distributed.get_world_size())
        shards = [{"rank": rank, "offsets": [0, 0], "sizes": size} for rank in ranks]
    held = [{"offsets": at, "sizes": list(each.shape)} for at, each in harness.local_shards(tensor)]
    return {"global_size": size, "shards": shards, "held": held}

"""A program that verifies cases as TorchRec's tests do: a sharded model against an unsharded one.

It leaves out what those tests do besides (the planner, dense layers, making inputs), and every rank
also holds its outputs against shardsim's. It is a process of its own, because ranks cannot be
forked from one that has computed with torch.
"""

import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.test_utils.multi_process import MultiProcessContext, MultiProcessTestBase

from shardsim import harness, torchrec_model
from shardsim.calls import evaluate
from shardsim.protocol import Json
from shardsim.ranks import RankFailure, Ranks

_PATIENCE_SECONDS = 300

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


@dataclass
class Batch:
    """What one collection gets in one step, and what shardsim made of it."""

    keys: list[str]
    ids: Any
    lengths: Any
    weights: Any
    output_keys: list[str]
    outputs: Any
    gradients: Any  # None in an evaluation.

    def features(self) -> Any:
        weights = None if self.weights is None else torch.from_numpy(self.weights)
        ids, lengths = torch.from_numpy(self.ids), torch.from_numpy(self.lengths)
        return KeyedJaggedTensor(self.keys, ids, weights, lengths)


@dataclass
class Step:
    by_rank: list[dict[str, Batch]]
    whole: dict[str, Batch]


class Case:
    """Arrays made from the worker's description and record, before any clock starts."""

    def __init__(self, description: Json, record: Json) -> None:
        self.world_size: int = description["world_size"]
        self.local_world_size: int = description["local_world_size"]
        self.learning_rate: float = description["learning_rate"]
        self.collections = torchrec_model.collections_of(description["tables"])
        self.first_weights = {}
        for table, recorded in zip(description["tables"], record["tables"], strict=True):
            weights = numpy.zeros((table["num_embeddings"], table["embedding_dim"]), "float32")
            for row, values in recorded["rows"].items():
                weights[int(row)] = values["initial"]
            collection = torchrec_model.collection_with(self.collections, table["name"])
            self.first_weights[collection.weight_key(table["name"])] = weights
        self.steps = [
            Step([self._batches([rank]) for rank in step["ranks"]], self._batches(step["ranks"]))
            for step in record["steps"]
        ]

    def _batches(self, ranks: list[Json]) -> dict[str, Batch]:
        return {each.name: _batch(each, ranks) for each in self.collections}


def _batch(collection: torchrec_model.Collection, ranks: list[Json]) -> Batch:
    names = [table["name"] for table in collection.tables]
    # Each lookup of the collection, as every rank recorded it.
    lookups = zip(*(rank["lookups"] for rank in ranks), strict=True)
    own = [parts for parts in lookups if parts[0]["table"] in names]
    features = {parts[0]["feature"]: parts for parts in own}

    def bags(key: str) -> list[list[Any]]:
        return [bag for parts in features.values() for part in parts for bag in part[key]]

    def vectors(key: str) -> Any:
        columns = [[row for part in parts for row in part[key]] for parts in own]
        return numpy.hstack(columns).astype("float32")

    return Batch(
        keys=list(features),
        ids=numpy.array([*chain(*bags("ids"))], "int64"),
        lengths=numpy.array([len(bag) for bag in bags("ids")], "int64"),
        weights=numpy.array([*chain(*bags("weights"))], "float32") if collection.weighted else None,
        output_keys=[collection.output_key(each[0]["table"], each[0]["feature"]) for each in own],
        outputs=vectors("output"),
        gradients=None if own[0][0]["grad"] is None else vectors("grad"),
    )


class Model(torch.nn.ModuleDict):  # type: ignore[misc]
    def __init__(self, case: Case, device: str) -> None:
        super().__init__()
        shape = ("name", "num_embeddings", "embedding_dim", "feature_names")
        for each in case.collections:
            tables = [EmbeddingBagConfig(**{k: table[k] for k in shape}) for table in each.tables]
            self[each.name] = EmbeddingBagCollection(tables, each.weighted, torch.device(device))

    def forward(self, batches: dict[str, Batch]) -> list[Any]:
        outputs = [(self[name](batch.features()), batch) for name, batch in batches.items()]
        # A sharded collection orders its outputs by the plan.
        return [torch.cat([out[key] for key in batch.output_keys], 1) for out, batch in outputs]


def _run_step(model: Any, optimizer: Any, batches: dict[str, Batch], share: float) -> list[Any]:
    gradients = [batch.gradients for batch in batches.values()]
    is_training = gradients[0] is not None
    model.train(is_training)
    with torch.set_grad_enabled(is_training):
        outputs = model(batches)
    if is_training:
        torch.autograd.backward(outputs, [torch.from_numpy(each) * share for each in gradients])
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return [output.detach() for output in outputs]


def verify(case: Case, env: Any) -> None:
    """One rank's part. Raises AssertionError if the two models or shardsim disagree."""
    cpu = torch.device("cpu")
    unsharded = Model(case, "cpu")
    unsharded.load_state_dict({k: torch.from_numpy(v) for k, v in case.first_weights.items()})
    unsharded_optimizer = torch.optim.SGD(unsharded.parameters(), case.learning_rate)

    plan = evaluate(torchrec_model.plan(case.collections, "cpu"))
    sharder = EmbeddingBagCollectionSharder({"learning_rate": case.learning_rate})
    sharded = DistributedModelParallel(Model(case, "meta"), env, cpu, plan, [sharder])
    fused = sharded.fused_optimizer.params
    dense = [each for key, each in sharded.named_parameters() if key not in fused and each.numel()]
    optimizer = torch.optim.SGD(dense, case.learning_rate) if dense else None
    for key, table in sharded.state_dict().items():
        for (top, left), shard in harness.local_shards(table):
            block = case.first_weights[key][top:, left:][: shard.shape[0], : shard.shape[1]]
            shard.data.copy_(torch.from_numpy(block))

    for step in case.steps:
        batches = step.by_rank[env.rank]
        outputs = _run_step(sharded, optimizer, batches, 1)
        wholes = _run_step(unsharded, unsharded_optimizer, step.whole, 1 / case.world_size)
        for output, whole, batch in zip(outputs, wholes, batches.values(), strict=True):
            torch.testing.assert_close(output, whole.chunk(case.world_size)[env.rank])
            torch.testing.assert_close(output, torch.from_numpy(batch.outputs))


def _spawned_rank(rank: int, world_size: int, case: Case) -> None:
    with MultiProcessContext(rank, world_size, "gloo", case.local_world_size) as context:
        verify(case, ShardingEnv.from_process_group(context.pg))


def _living_rank(_device: Any) -> Callable[[Case], None]:
    env = ShardingEnv.from_process_group(torch.distributed.group.WORLD)
    return lambda case: verify(case, env)


def _time_spawned(case: Case) -> float:
    test = MultiProcessTestBase()
    test.setUp()
    start = time.perf_counter()
    test._run_multi_process_test(callable=_spawned_rank, world_size=case.world_size, case=case)
    seconds = time.perf_counter() - start
    test.tearDown()
    return seconds


def _time_living(case: Case, ranks: Ranks) -> float:
    ranks.resume()
    start = time.perf_counter()
    ranks.ask(case, _PATIENCE_SECONDS)
    seconds = time.perf_counter() - start
    ranks.pause()
    return seconds


def main() -> None:
    """Answers each line {"case", "record", "spawn"} with {"seconds"} or {"failure"}."""
    # TorchRec and gloo print, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ranks = None
    for line in sys.stdin:
        request = json.loads(line)
        with open(request["record"], encoding="utf-8") as file:
            case = Case(request["case"], json.load(file))
        try:
            if request["spawn"]:
                answer: Json = {"seconds": _time_spawned(case)}
            else:
                ranks = ranks or Ranks(_living_rank, case.world_size, case.local_world_size)
                answer = {"seconds": _time_living(case, ranks)}
        except (AssertionError, RankFailure) as failure:
            answer = {"failure": str(failure)}
        print(json.dumps(answer), file=answers, flush=True)
    if ranks:
        ranks.close()


if __name__ == "__main__":
    main()

"""One rank of TorchRec's DistributedModelParallel, which answers what step_worker does."""

import os
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan

from comparison.lookup_peers import keep_freed_memory
from shardsim import harness, torchrec_model
from shardsim.calls import evaluate

OPTIMIZERS = {"sgd": torchrec.optim.SGD, "rowwise_adagrad": torchrec.optim.RowWiseAdagrad}


def first_weights(table: int, offsets: list[int], shape: list[int]) -> Any:
    """As `write_first_weights` in bench/workers/step_worker.cpp."""
    rows, columns = (at + torch.arange(size) for at, size in zip(offsets, shape, strict=True))
    by_phase = ((torch.arange(61)[:, None] + 5 * columns) % 61 - 30) / 256
    return by_phase[(table + rows) % 61]


def take_own_cores() -> None:
    """As our ranks do, for gloo's threads too."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= dist.get_world_size():
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores[dist.get_rank() :: dist.get_world_size()])


class TorchRecRank:
    def __init__(self, device: Any) -> None:
        keep_freed_memory()
        take_own_cores()
        self._device = device
        self._env = ShardingEnv.from_process_group(dist.group.WORLD)
        self._model: Any = None

    def __call__(self, request: dict[str, Any]) -> float:
        if "tables" not in request:
            return self._train(request)
        self._model = None  # Two models need not fit at once.
        self._build(request["tables"], request["shards"])
        self._keys = [table["name"] for table in request["tables"]]
        lengths = torch.tensor([table["bag_length"] for table in request["tables"]])
        self._lengths = lengths.repeat_interleave(request["batch_size"]).int()
        gradients = self._read(request["gradients"], np.float32)
        self._gradients = gradients.view(request["batch_size"], len(self._keys), -1)
        self._reordered: Any = None
        return 0

    @staticmethod
    def _read(file: str, dtype: Any) -> Any:
        return torch.from_numpy(np.fromfile(f"{file}{dist.get_rank()}", dtype))

    def _build(self, tables: list[dict[str, Any]], shards: list[Any]) -> None:
        configs = [
            torchrec.EmbeddingBagConfig(
                **{key: table[key] for key in ("name", "num_embeddings", "embedding_dim")},
                feature_names=[table["name"]],
                init_fn=lambda weights: weights,
            )
            for table in tables
        ]
        module = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        keys = [f"embedding_bags.{table['name']}.weight" for table in tables]
        optimizer = (OPTIMIZERS[tables[0]["optimizer"]], {"lr": tables[0]["learning_rate"]})
        harness.fuse_optimizers(module, dict.fromkeys(keys, optimizer))
        placed = {
            table["name"]: torchrec_model.parameter_sharding(
                table | {"shards": own, "compute_kernel": "fused"}, "cpu"
            )
            for table, own in zip(tables, shards, strict=True)
        }
        plan = ShardingPlan({"": EmbeddingModuleShardingPlan(evaluate(placed))})
        settings = {"bounds_check_mode": BoundsCheckMode.NONE, "stochastic_rounding": False}
        sharder = EmbeddingBagCollectionSharder(fused_params=settings)
        self._model = DistributedModelParallel(
            module, self._env, self._device, plan, [sharder], init_data_parallel=False
        )
        state = self._model.state_dict()
        for table, key in enumerate(keys):
            for offsets, shard in harness.local_shards(state[key]):
                shard.data.copy_(first_weights(table, offsets, shard.shape))

    def _gradients_like(self, outputs: Any) -> Any:
        """TorchRec's outputs come in the order of its plan, and it is not made to sort them."""
        if self._reordered is None:
            order = [self._keys.index(key) for key in list(outputs.keys())]
            self._reordered = self._gradients[:, order].flatten(1)
        return self._reordered

    def _train(self, request: dict[str, Any]) -> float:
        batches = [
            torchrec.KeyedJaggedTensor(self._keys, ids, lengths=self._lengths).sync()
            for ids in self._read(request["ids"], np.int64).view(-1, int(self._lengths.sum()))
        ]
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            outputs = self._model(batch).wait()
            outputs.values().backward(self._gradients_like(outputs))
        dist.barrier()
        seconds = time.perf_counter() - start
        if "outputs" in request:
            in_order = torch.cat([outputs[key] for key in self._keys], dim=1)
            in_order.detach().numpy().tofile(f"{request['outputs']}{dist.get_rank()}")
        return seconds

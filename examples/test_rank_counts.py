"""Property tests across rank counts, with the sizes of TorchRec's issue 1591.

pip install hypothesis pytest && pytest examples/test_rank_counts.py
"""

import os

import pytest
import torch
import torch.distributed as dist
import torchrec
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Shard
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

import shardsim

# The first case pays for importing torch, so a deadline would measure that.
cases = settings(max_examples=int(os.environ.get("CASES", "200")), deadline=None, derandomize=True)
sizes = given(world=st.integers(1, 4), rows=st.integers(2048, 8192), mch_size=st.integers(0, 1024))


def sharded_slot_count(rank, world, slots):
    """Shards a managed-collision table by rows, trains a step, and gives its state's size."""
    meta, policy = torch.device("meta"), mc_modules.LFU_EvictionPolicy()
    configs = [torchrec.EmbeddingConfig(slots, 4, "item", feature_names=["item"])]
    remapper = mc_modules.MCHManagedCollisionModule(slots, meta, policy, eviction_interval=1)
    tables = ManagedCollisionEmbeddingCollection(
        torchrec.EmbeddingCollection(configs, meta),
        mc_modules.ManagedCollisionCollection({"item": remapper}, configs),
    )
    sharder = ManagedCollisionEmbeddingCollectionSharder()
    places = {"item": sharding_plan.row_wise(compute_kernel="fused")}
    plan = sharding_plan.construct_module_sharding_plan(
        tables, places, sharder, world, world, "cpu"
    )
    model = DistributedModelParallel(tables, plan=ShardingPlan({"": plan}), sharders=[sharder])
    ids, lengths = torch.randint(2**62, (16,)) * 2, torch.ones(16, dtype=torch.int32)
    embeddings, _ = model(torchrec.KeyedJaggedTensor(["item"], ids, lengths=lengths))
    embeddings["item"].values().sum().backward()
    (residents,) = (v for key, v in model.state_dict().items() if key.endswith("sorted_raw_ids"))
    return residents.size(0)


@cases
@sizes
@example(world=2, rows=4091, mch_size=1021)
def test_torchrec_keeps_every_slot(world, rows, mch_size):
    # TorchRec no longer has the `mch_size` fallback rows, so the table holds only the slots.
    result = shardsim.launch(sharded_slot_count, world=world, args=[rows - mch_size])
    shardsim.assert_ok(result)
    assert result.runs[0].values == (rows - mch_size,) * world


def publish_slots_in_proportion(rank, world, rows, mch_size):
    """The issue's mistake: a rank takes a share of the slots, and thinks all shares equal."""
    own_rows = len(torch.arange(rows).chunk(world)[rank])
    own_slots = torch.zeros((rows - mch_size) * own_rows // rows)
    DTensor.from_local(own_slots, dist.init_device_mesh("cpu", (world,)), [Shard(0)])


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="--runxfail shows the shrunk case")
@cases
@sizes
def test_slots_in_proportion_agree(world, rows, mch_size):
    result = shardsim.launch(publish_slots_in_proportion, world=world, args=[rows, mch_size])
    shardsim.assert_ok(result)

"""A user's model, and real TorchRec ranks that shard, train, save and load it."""

import functools
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torchrec
from peer_support import shardsim as run_shardsim
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import shardsim
from shardsim import harness
from shardsim.ranks import Ranks

META = torch.device("meta")
FP16 = torchrec.DataType.FP16
WIDTH = 8
LEARNING_RATE = 0.25
EPS = 0.125


def bag(name, rows, **keys):
    keys = {"embedding_dim": WIDTH, "feature_names": [name]} | keys
    return torchrec.EmbeddingBagConfig(name=name, num_embeddings=rows, **keys)


def sequence(name, rows):
    return torchrec.EmbeddingConfig(rows, WIDTH, name, feature_names=[name])


def collection(*configs, device=META, **keys):
    pooled = isinstance(configs[0], torchrec.EmbeddingBagConfig)
    kind = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    return kind(list(configs), device=device, **keys)


def with_mch(config, policy, device=META, **keys):
    remapper = mc_modules.MCHManagedCollisionModule(
        config.num_embeddings, device, policy, 1, **keys
    )
    tables = collection(config, device=device)
    return harness.with_managed_collision(tables, {config.name: remapper}, True)


def with_mpzch(config, device=META):
    remapper = HashZchManagedCollisionModule(
        config.num_embeddings,
        device,
        total_num_buckets=12,
        max_probe=4,
        eviction_policy_name=HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
        eviction_config=HashZchEvictionConfig(features=[config.name], single_ttl=100),
    )
    tables = torchrec.EmbeddingCollection([config], device=device)
    return harness.with_managed_collision(tables, {config.name: remapper}, True)


def fuse(module, optimizer):
    weights = [each for name, each in module.named_parameters() if name.endswith(".weight")]
    apply_optimizer_in_backward(optimizer, weights, {"lr": LEARNING_RATE, "eps": EPS})
    return module


class Shop(torch.nn.Module):
    """Its tables are nested, beside dense layers that have buffers of several types."""

    def __init__(self, **collections):
        super().__init__()
        self.sparse = harness.Model(collections)
        self.head = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        self.head[1].num_batches_tracked += 2**40 + torch.randint(100, ())
        self.register_buffer("scale", torch.rand(3).bfloat16())
        self.register_buffer("mask", torch.rand(5) < 0.5)

    def forward(self, batches):
        return self.sparse(batches)


def shop(device=META, max_views=3):
    """Every kind of module. Its MCH tables route by ranges, by remainder and by default."""
    plain = collection(
        bag("wide", 11), bag("tall", 13), bag("fp16", 9, data_type=FP16), device=device
    )
    processed = FeatureProcessedEmbeddingBagCollection(
        collection(
            bag("clicks", 10, feature_names=["clicks", "views"]), is_weighted=True, device=device
        ),
        PositionWeightedModuleCollection({"clicks": 5, "views": max_views}),
    )
    adagrad = torch.optim.Adagrad
    lfu, lru = mc_modules.LFU_EvictionPolicy(), mc_modules.LRU_EvictionPolicy()
    distance = mc_modules.DistanceLFU_EvictionPolicy()
    return Shop(
        plain=fuse(plain, torchrec.optim.RowWiseAdagrad),
        processed=fuse(processed, adagrad),
        item=fuse(with_mch(bag("item", 101), distance, device, input_hash_size=1000), adagrad),
        user=fuse(with_mch(sequence("user", 50), lru, device, input_hash_size=0), adagrad),
        city=fuse(with_mch(bag("city", 61), lfu, device), adagrad),
    )


def importable_shop():
    """A scenario has one max_length for a table, and the longest fits the shop's checkpoints."""
    return shop(max_views=5)


class Trainer:
    """Answers (method, arguments...) on each rank."""

    def __init__(self, device):
        self.device = device
        self.env = ShardingEnv.from_process_group(torch.distributed.group.WORLD)

    def __call__(self, request):
        method, *arguments = request
        return getattr(self, method)(*arguments)

    def build(self, make_model, plan, seed=0):
        torch.manual_seed(seed)
        model = make_model()
        plan = shardsim.to_torchrec_plan(plan, model, "cpu")
        self.model = DistributedModelParallel(
            model, self.env, self.device, plan, init_data_parallel=False
        )
        torch.manual_seed(seed)  # Sharding drew numbers by rank, and the dense layers must agree.
        self.dense = torch.optim.Adam(self.model.module.head.parameters())
        self.model.module.head(torch.rand(4, 3)).square().sum().backward()
        self.dense.step()
        for name, weights in self.model.named_parameters():
            if "position_weights" in name:
                weights.data.copy_(torch.rand(len(weights)))
        self.note = f"seed {seed}"
        torch.manual_seed(100 * seed + self.env.rank)  # So that no two admitted rows are alike.

    def scenario(self, keys):
        return shardsim.from_torchrec(self.model, **keys)

    def step(self, bags, training):
        """Every rank gives `bags`, by collection and feature. Output gradients are 1."""
        self.model.train(training)
        with torch.set_grad_enabled(training):
            results = self.model({name: harness.jagged(each) for name, each in bags.items()})
        if training:
            sum(each.sum() for key, each in results.items() if key[0] == "output").backward()
        return {(kind, name): each.tolist() for (kind, _, name), each in results.items()}

    def disagree(self):
        self.model.module.scale += self.env.rank

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optim": self.model.fused_optimizer.state_dict(),
            "dense": self.dense.state_dict(),
            "note": self.note,
        }

    def save(self, folder, use_collectives=True):
        dcp.save(self.state(), checkpoint_id=folder, use_collectives=use_collectives)

    def save_as_safetensors(self, folder):
        writer = dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(self.state(), storage_writer=writer)

    def load(self, folder):
        state = self.state()
        # Otherwise a rank without a shard of some table takes the checkpoint for torch 2.3's.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        try:
            dcp.load(state, checkpoint_id=folder, planner=planner)
        except dcp.CheckpointException as error:  # It is no Exception.
            raise RuntimeError(str(error).strip().splitlines()[-1]) from None
        self.model.load_state_dict(state["model"])
        self.model.fused_optimizer.load_state_dict(state["optim"])
        self.dense.load_state_dict(state["dense"])
        self.note = state["note"]

    def load_tables(self, folder):
        model = {key: each for key, each in self.model.state_dict().items() if "sparse." in key}
        optimizer = self.model.fused_optimizer.state_dict()
        dcp.load({"model": model, "optim": optimizer}, checkpoint_id=folder)


def whole(folder):
    """A checkpoint's nested dictionary, read by torch's own code."""
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(folder, file.name)
        return torch.load(file.name, weights_only=False)


class BridgeTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        torch.set_num_threads(1)  # Ranks are forked from this process.
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))

    @classmethod
    def ranks(cls, world_size, local_world_size=None):
        """Returns a function that asks every rank, and returns the first's answer."""
        ranks = Ranks(Trainer, world_size, local_world_size or world_size)
        cls.addClassCleanup(ranks.close)
        return functools.partial(_ask, ranks)

    @classmethod
    def shardsim(cls, *arguments):
        status, result = run_shardsim(*arguments, cwd=cls.folder)
        assert status == 0, result
        return result


def _ask(ranks, *request):
    if ranks.closed:
        raise AssertionError("an earlier request failed")
    ranks.resume()
    answer = ranks.ask(request, timeout=300)[0]
    ranks.pause()
    return answer

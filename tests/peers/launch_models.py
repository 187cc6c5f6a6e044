"""The start of scripts that shard a model with TorchRec."""

MODELS = """
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan as plans, types
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter
meta, KEYS = torch.device("meta"), ["a", "b", "c"]
ROWS, COPY = plans.row_wise(compute_kernel="fused"), plans.data_parallel()
def on(holder):
    return plans.table_wise(holder % world, compute_kernel="fused")
SHUFFLED = dict(a=on(1), b=on(0), c=ROWS)

def configs(kind=torchrec.EmbeddingBagConfig, rows=23, **more):
    return [kind(name=key, num_embeddings=rows, embedding_dim=8, feature_names=[key], **more)
            for key in KEYS]

def bags(device=meta, weighted=False, **more):
    return torchrec.EmbeddingBagCollection(configs(**more), weighted, device)

def fuse(module, optimizer=torch.optim.SGD):
    apply_optimizer_in_backward(optimizer, module.parameters(), dict(lr=0.1))
    return module

def plan_of(module, places, sharder=None):
    return plans.construct_module_sharding_plan(module, places, sharder, world, world, "cpu")

def shard(model, sharders=None, **parts):
    return DistributedModelParallel(model, plan=types.ShardingPlan(parts), sharders=sharders)

def batch(top=23, samples=5, least=0, weighted=False):
    lengths = torch.randint(least, 5, (len(KEYS) * samples,))
    ids = torch.randint(0, top, (int(lengths.sum()),))
    weights = torch.rand(len(ids)) if weighted else None
    return torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths)

def by_name(net, out):
    return torch.cat([out[key] for key in KEYS], 1)

class Net(nn.Module):
    def __init__(self, sparse, head=None, read=by_name):
        super().__init__()
        self.sparse, self.head, self.read = sparse, head or nn.Linear(24, 1), read
    def forward(self, features):
        return self.head(self.read(self, self.sparse(features)))

def train(model, steps=3, make=batch):
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.SGD(dense, 0.05)
    for step in range(steps):
        optimizer.zero_grad()
        (model(make()) - 1).square().mean().backward()
        optimizer.step()
"""

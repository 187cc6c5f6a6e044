"""unsharded-parity under launch: a sharded model against its unsharded self.

LAUNCH_SEED and LAUNCH_PROGRAMS choose other and more programs.
"""

import os

import random_models
from launch_case import LaunchCase
from launch_models import MODELS

NET = """
def net(head=None, *read, places=SHUFFLED, **more):
    sparse = fuse(bags(**more))
    return shard(Net(sparse, head, *read), sparse=plan_of(sparse, places))
by_place = lambda net, out: out.values()
"""

# A module of the script's own around a collection, and a sharder that may get it wrong.
SCALED = """
class Scaled(nn.Module):
    def __init__(self, tables, dropout=0.0):
        super().__init__()
        self.tables, self.drop = tables, nn.Dropout(dropout)
        self.scale, self.gain = nn.Parameter(torch.rand(8) + 1), 1.0
    def forward(self, features):
        out = self.tables(features)
        return {key: self.drop(out[key] * self.scale * self.gain) for key in KEYS}

class ShardedScaled(types.ShardedModule):
    def __init__(self, module, plan, env):
        super().__init__()
        sharder = EmbeddingBagCollectionSharder()
        self.tables = sharder.shard(module.tables, plan, env, torch.device("cpu"))
        self.scale, self.gain = module.scale, module.gain
    def forward(self, features):
        out = self.tables(features)
        return {key: finish(self, out[key]) for key in reversed(KEYS)}
    def sharded_parameter_names(self, prefix=""):
        return [name for name, _ in self.named_parameters(prefix) if is_own(name)]
    create_context = input_dist = compute = output_dist = unsharded_module_type = None

class ScaledSharder(EmbeddingBagCollectionSharder):
    module_type = Scaled
    def shard(self, module, plan, env, *more):
        return ShardedScaled(module, plan, env)

finish = lambda module, vectors: vectors * module.scale * module.gain
is_own = lambda name: "tables" in name
def scaled(*read, dropout=0.0, places=SHUFFLED, **more):
    tables = fuse(bags(**more))
    net = Net(Scaled(tables, dropout), None, *read)
    return shard(net, [ScaledSharder()], sparse=plan_of(tables, places))
"""

# Row shards by hand, of which every rank looks up all ranks' ids.
BY_HAND = """
from torch.distributed.nn import functional as collectives
class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(23, 4))
    def forward(self, ids, factor):
        return self.weight[ids] * factor

class ShardedTable(types.ShardedModule):
    def __init__(self, module):
        super().__init__()
        self.weight = nn.Parameter(module.weight.data[rank::world].clone())
    def forward(self, ids, factor):
        ids = torch.cat(collectives.all_gather(ids))
        rows = self.weight[(ids // world).clamp(max=len(self.weight) - 1)]
        rows = rows * (ids % world == rank)[:, None]
        rows = rows * share + rows.detach() * (1 - share)
        return collectives.all_reduce(rows).chunk(world)[rank] * treat(factor)
    create_context = input_dist = compute = output_dist = unsharded_module_type = None

class TableSharder(EmbeddingBagCollectionSharder):
    module_type = Table
    def shard(self, module, *more):
        return ShardedTable(module)

class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.factor = Table(), nn.Linear(1, 4)
    def forward(self, ids):
        return self.table(ids, self.factor(ids.float()[:, None] / 23))  # here

share, treat = 1 / world, lambda factor: factor
def train_tower():
    torch.manual_seed(0)
    model = shard(Tower(), [TableSharder()], table=dict(weight="by hand"))
    torch.manual_seed(rank)
    train(model, make=lambda: torch.randint(23, (6,)))
"""


class ParityCase(LaunchCase):
    start = MODELS + NET

    def holds(self, body, verified, **options):
        run = self.passes(self.start + body, "--require", "unsharded-parity", **options)
        self.assertRegex("\n".join(run["verified"]), verified, run["not_covered"])
        return run

    def departs(self, words, body, **options):
        return self.fails("unsharded-parity", words, self.start + body, **options)

    def is_left_out(self, words, body, **options):
        run = self.passes(self.start + body, **options)
        self.assertIn(words, str(run["not_covered"]))


class WholeModels(ParityCase):
    NET = "Net, around its sharded modules: outputs"

    def test_a_head_that_reads_columns_by_place_fails_where_the_plan_moves_them(self):
        body = "train(net(nn.Sequential(nn.Linear(24, 3), nn.Linear(3, 1)), by_place, places={}))"
        self.departs(['module "head.0" (Linear)', "by name"], body.format("SHUFFLED"))
        self.holds(body.format("dict(a=on(0), b=on(0), c=on(1))"), self.NET)

    def test_it_fails_under_dropout_and_batch_norm_and_in_16_bits(self):
        head = "nn.Sequential(nn.BatchNorm1d(24), nn.Linear(24, 9), nn.Dropout(), nn.Linear(9, 1))"
        self.departs('"head.0"', f"train(net({head}, by_place))")
        self.departs(
            '"head"', "with torch.autocast('cpu'): train(net(None, by_place), 1)", backend="nccl"
        )

    def test_a_head_that_starts_at_zero_fails_once_it_has_learnt(self):
        body = "head = nn.Linear(24, 1)\nhead.weight.data.zero_()\ntrain(net(head, by_place))"
        self.departs("forward pass 2", body)

    def test_a_model_that_reads_a_sharded_tables_weight_fails(self):
        body = """
def tied(net, out):
    return torch.cat([out[k] for k in KEYS], 1) * net.sparse.embedding_bags["c"].weight.norm()
train(net(None, tied))
"""
        self.departs('module "head"', body)
        self.holds(body, self.NET, world=1)

    def test_dropout_batch_norm_and_sums_in_another_order_pass(self):
        body = """
import random
head = nn.Sequential(nn.BatchNorm1d(24), nn.Dropout(), nn.Linear(24, 1))
train(net(head), 9)
train(net(None, lambda net, out: torch.cat([out[k] for k in KEYS], 1) * random.random()))
pool = lambda net, out: net.drop(out.values()).view(-1, 3, 8).sum(1)
model = net(nn.Linear(8, 1), pool)
model.module.drop = nn.Dropout()
train(model)
with torch.autocast("cpu"):
    train(model, 5)
model.eval()
with torch.inference_mode():
    model(batch())
"""
        run = self.holds(body, self.NET, world=3, backend="nccl")
        self.assertNotIn("modules: outputs, as", str(run["not_covered"]))

    def test_random_programs_pass(self):
        first, count = (
            int(os.environ.get("LAUNCH_SEED", 1)),
            int(os.environ.get("LAUNCH_PROGRAMS", 12)),
        )
        for seed in range(first, first + count // 6):
            with self.subTest(seed=seed):
                script = random_models.script(seed, 6)
                run = self.passes(script, "--require", "unsharded-parity", world=2 + seed % 2)
                self.assertNotRegex(str(run["not_covered"]), "reference raised|not repeat")

    def test_dense_layers_that_nothing_averages_fail(self):
        body = """
torch.manual_seed(0)
sparse = fuse(bags())
plan = types.ShardingPlan(dict(sparse=plan_of(sparse, SHUFFLED)))
model = DistributedModelParallel(Net(sparse), plan=plan, init_data_parallel=False)
torch.manual_seed(rank)
{}
train(model)
"""
        self.fails("replica-agreement", "init_data_parallel", self.start + body.format(""))
        self.holds(body.format("model.init_data_parallel()"), self.NET)

    def test_big_tables_pass_and_still_show_a_wrong_order(self):
        self.holds("train(net(rows=300_000))", self.NET)
        self.departs('"head"', "train(net(None, by_place, rows=300_000))")

    def test_the_second_run_changes_nothing(self):
        body = """
calls = []
def read(net, out):
    calls.append(1)
    print("forward")
    if rank == 0 and len(calls) == 2:
        with open("log", "a") as file:
            file.write("x")
    return out["a"].repeat(1, 3)
train(net(None, read))
print(len(calls))
"""
        self.assertEqual(self.holds(body, self.NET)["output"], "forward\n" * 3 + "3\n")
        self.assertEqual((self.folder / "log").read_text(), "x")

    def test_what_cannot_be_run_again_is_named(self):
        clock = "lambda net, out: out.values() * (time.monotonic_ns() % 9973 / 9973)"
        self.is_left_out("does not repeat itself", f"train(net(None, {clock}))")
        head = "nn.Sequential(nn.SyncBatchNorm(24), nn.Linear(24, 1))"
        self.is_left_out("would take a collective", f"train(net({head}))", backend="nccl")

    def test_an_order_of_keys_that_leaves_the_model_is_named(self):
        bare = "sparse = bags()\nshard(sparse, **{'': plan_of(sparse, SHUFFLED)})(batch()).wait()"
        self.is_left_out("order of its keys", bare)
        self.is_left_out(
            "order of its keys", "net(nn.Identity(), lambda net, x: x)(batch()).wait()"
        )

    def test_a_use_outside_forward_is_named(self):
        self.is_left_out("outside Dist", "model = net()\nmodel.module.sparse(batch()).wait()")

    def test_a_sharder_that_rebuilds_the_tables_is_held_to_the_scripts(self):
        body = """
class Forgetful(EmbeddingBagCollectionSharder):
    def shard(self, module, *more):
        return super().shard(fuse(bags({})), *more)
mean = torchrec.PoolingType.MEAN
sparse = bags(pooling=mean)
train(shard(Net(sparse), [Forgetful()], sparse=plan_of(sparse, dict.fromkeys(KEYS, on(0)))))
"""
        checks = ["reference-forward", "unsharded-parity"]
        self.fails(checks, "unsharded module gives", self.start + body.format(""))
        self.holds(body.format("pooling=mean"), "fused updates, outputs")

    def test_a_model_with_a_pool_is_compared(self):
        body = """
from torchrec.distributed.tensor_pool import TensorPool, TensorPoolSharder
class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.head = TensorPool(8, 4, torch.float32), nn.Linear(4, 1)
    def forward(self, ids):
        self.pool.update(ids, torch.randn(len(ids), 4))
        return self.head(self.pool.lookup(ids).wait())
plan = types.ObjectPoolShardingPlan(types.ObjectPoolShardingType.ROW_WISE)
train(shard(Cache(), [TensorPoolSharder()], pool=plan), make=lambda: torch.randint(8, (3,)))
"""
        self.holds(body, "outputs, updates\nCache, around its sharded modules: outputs")

    def test_a_pipeline_is_watched(self):
        body = """
import dataclasses
from torchrec.datasets.utils import Batch
class Trainer(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head = sparse, nn.Linear(24, 1)
    def forward(self, batch):
        out = self.sparse(batch.sparse_features)
        loss = self.head({}).square().mean()
        return loss, loss.detach()
sparse = fuse(bags())
model = shard(Trainer(sparse), sparse=plan_of(sparse, SHUFFLED))
optimizer = torch.optim.SGD(model.module.head.parameters(), 0.1)
pipeline = torchrec.distributed.TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
batches = iter([Batch(torch.ones(5), batch(), torch.ones(5)) for _ in range(5)])
for step in range(4):
    pipeline.progress(batches)
"""
        run = self.passes(self.start + body.format("torch.cat([out[k] for k in KEYS], 1)"))
        self.assertRegex(str(run["verified"]), "fused updates, outputs.*Trainer.*: outputs")
        self.fails("unsharded-parity", '"head"', self.start + body.format("out.values()"))


class CustomModules(ParityCase):
    start = MODELS + SCALED
    VERIFIED = r'"sparse" \(Scaled\): gradients, outputs'

    def test_a_right_one_passes_under_each_plan(self):
        body = """
model = scaled()
model.module.sparse.gain = 2.0
train(model)
train(scaled(places=dict(a=COPY, b=plans.column_wise([0, world - 1]), c=on(1))))
train(scaled(places=dict.fromkeys(KEYS, ROWS), pooling=torchrec.PoolingType.MEAN))
train(scaled(device=torch.device("cpu")))
(model(batch()).sum() + model.module.sparse.scale.square().sum()).backward()
"""
        for world in (1, 3):
            run = self.holds(body, self.VERIFIED, world=world)
            self.assertNotIn("(Scaled): ", str(run["not_covered"]))

    def test_a_wrong_output_fails(self):
        body = "finish = lambda module, x: x * module.scale * (1 + 1e-4 * rank)\ntrain(scaled())"
        finding = self.departs(['"sparse" (Scaled), and in call 1 got', "output['a']"], body)
        self.assertEqual(finding["ranks"], [1])

    def test_a_wrong_gradient_fails_though_the_output_is_right(self):
        for words, vectors in [
            ("tables.embedding_bags.a.weight", "(1.001 * x - 0.001 * x.detach()) * module.scale"),
            ('gradient of "scale"', "x * module.scale.detach()"),
            ("gradient of", "(y := x * module.scale, y.register_hook(lambda g: 2 * g))[0]"),
            ("takes no gradient", "(x * module.scale).detach()"),
        ]:
            self.departs(words, f"finish = lambda module, x: {vectors}\ntrain(scaled(), 1)")

    def test_a_parameter_that_ddp_leaves_out_fails(self):
        body = self.start + "is_own = lambda name: True\ntorch.manual_seed(0)\nmodel = scaled()\n"
        self.fails("replica-agreement", '"scale"', body + "torch.manual_seed(rank)\ntrain(model)")

    def test_its_order_of_keys_is_that_of_its_unsharded_self(self):
        self.departs('"head"', "train(scaled(lambda net, out: torch.cat([*out.values()], 1)))")

    def test_what_cannot_be_compared_is_named(self):
        self.is_left_out("over 4,194,304 numbers", "train(scaled(rows=300_000))")
        drop = "finish = lambda module, x: nn.functional.dropout(x * module.scale)\n"
        self.is_left_out("other random numbers", drop + "train(scaled(dropout=0.5))")


class ShardsByHand(ParityCase):
    start = MODELS + BY_HAND

    def test_right_ones_pass(self):
        self.holds("train_tower()", r'"table" \(Table\): gradients, outputs', world="2,3")

    def test_a_gradient_that_is_not_averaged_fails_unless_the_sum_is_meant(self):
        self.departs(['gradient of "weight"', "sum over the ranks"], "share = 1\ntrain_tower()")
        self.holds("share = 1\ncomm_ops.set_gradient_division(False)\ntrain_tower()", "gradients")

    def test_an_inputs_gradient_is_compared(self):
        body = "treat = lambda factor: 2 * factor - factor.detach()\ntrain_tower()"
        self.departs("gradient of an input", body)

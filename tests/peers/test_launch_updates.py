"""reference-update under launch: TorchRec's fused tables against the configured optimizer."""

import random

from launch_case import LaunchCase

TRAINING = """
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import OptimType, WeightDecayMode
from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
SGD, Adagrad, meta = torch.optim.SGD, torch.optim.Adagrad, torch.device("meta")
ROWS, TABLE = plans.row_wise(compute_kernel="fused"), plans.table_wise(0, compute_kernel="fused")
COLUMNS = plans.column_wise([0, world - 1], compute_kernel="fused")

def build(places=dict(a=ROWS, b=TABLE), optimizer=SGD, pooling="SUM", weighted=False, rows=37,
          fused_params=None, frozen=False, features=2, **settings):
    common = [dict(name=name, num_embeddings=rows, embedding_dim=16,
                   feature_names=[name, name + "2"][:features]) for name in places]
    if pooling:
        kind = torchrec.PoolingType[pooling]
        configs = [torchrec.EmbeddingBagConfig(**each, pooling=kind) for each in common]
        tables = torchrec.EmbeddingBagCollection(configs, weighted, meta)
    else:
        tables = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**c) for c in common], meta)
    if optimizer:
        apply_optimizer_in_backward(optimizer, tables.parameters(), dict(lr=0.1) | settings)
    tables.requires_grad_(not frozen)
    kind = EmbeddingBagCollectionSharder if pooling else EmbeddingCollectionSharder
    sharder = kind(fused_params=fused_params)
    plan = plans.construct_module_sharding_plan(tables, places, sharder, world, world, "cpu")
    model = DistributedModelParallel(tables, plan=ShardingPlan({"": plan}), sharders=[sharder])
    model.keys, model.rows = [key for each in common for key in each["feature_names"]], rows
    model.weighted = weighted
    return model

def look_up(model):
    lengths = torch.randint(0, 9, (len(model.keys) * 5,))
    ids = torch.randint(0, model.rows, (int(lengths.sum()),))
    weights = torch.randn(len(ids)) if model.weighted else None
    batch = torchrec.KeyedJaggedTensor(model.keys, ids, weights, lengths)
    output = model(batch).wait()  # here
    return [each.values() for each in (output.values() if isinstance(output, dict) else [output])]

def loss_of(outputs):
    return sum((each * torch.randn(each.shape)).sum() for each in outputs)

def train(model):
    for step in range(3):
        loss_of(look_up(model)).backward()
"""


class Updates(LaunchCase):
    def trains(self, body, **options):
        return self.passes(TRAINING + body, "--require", "reference-update", **options)

    def errs(self, words, body, **options):
        self.fails("reference-update", words, TRAINING + body, **options)

    def is_left_out(self, words, body, **options):
        run = self.passes(TRAINING + body, **options)
        self.assertIn(words, " ".join(each["message"] for each in run["not_covered"]))
        statuses = {each["name"]: each["status"] for each in run["checks"]}
        self.assertNotEqual(statuses["reference-update"], "pass")

    def test_random_models_pass(self):
        draw = random.Random(1)
        for world in (1, 2, 3):
            calls = []
            for _ in range(8):
                pooling = draw.choice(["SUM", "SUM", "MEAN", None])
                places = draw.choices(["ROWS", "TABLE", "COLUMNS"], k=draw.randint(1, 3))
                if pooling == "MEAN" and "ROWS" in places:
                    places = ["ROWS"] * len(places)  # TorchRec would divide the others twice.
                if pooling is None and "COLUMNS" in places:
                    places = ["COLUMNS"] * len(places)  # A sequence's shards must be equally wide.
                tables = ", ".join(f"t{number}={each}" for number, each in enumerate(places))
                calls.append(
                    f"train(build(dict({tables}), "
                    f"{draw.choice(['SGD', 'Adagrad', 'RowWiseAdagrad'])}, {pooling!r}, "
                    f"{pooling == 'SUM' and draw.random() < 0.5}, {draw.choice([9, 37, 5000])}, "
                    f"dict(eps={draw.choice([1e-8, 0.1])}), lr={draw.choice([1e-3, 0.1, 3.0])}))"
                )
            self.trains("\n".join(calls), world=world)

    def test_other_ways_to_go_backward_pass(self):
        body = """
model = build(optimizer=Adagrad)
(loss_of(look_up(model)) + loss_of(look_up(model))).backward()
(output,) = look_up(model)
output.register_hook(lambda gradient: gradient * 3)
torch.autograd.grad(loss_of([output]), output)
loss_of([output.relu_()]).backward()
loss_of(look_up(build(pooling=None))[1:2]).backward()
comm_ops.set_gradient_division(False)
train(model)
"""
        self.trains(body)

    def test_a_wrong_gradient_fails_however_small_the_error(self):
        body = """
from torchrec.distributed import embedding_lookup as lookups
def forward(*args, real):
    output = real(*args)
    output.register_hook(lambda gradient: gradient * (1 + 1e-4 * rank))
    return output
for kind in (lookups.GroupedPooledEmbeddingsLookup, lookups.GroupedEmbeddingsLookup):
    kind.forward = lambda *args, real=kind.forward: forward(*args, real=real)
train(build(dict(a=ROWS), {}))
"""
        for settings in ["SGD", "Adagrad, None", "RowWiseAdagrad, 'MEAN'"]:
            self.errs(['table "a" after lookup 1: rank 1 takes the'], body.format(settings))

    def test_a_row_that_nobody_looked_up_must_stay(self):
        body = """
model = build(dict(a=TABLE), rows=100000)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import *
def forward(kernel, real=SplitTableBatchedEmbeddingBagsCodegen.forward, **arguments):
    output, rows = real(kernel, **arguments), kernel.split_embedding_weights()[0]
    def stray(*gradients):
        rows[-1] += 1
    output.grad_fn.register_hook(stray)
    return output
SplitTableBatchedEmbeddingBagsCodegen.forward = forward
train(model)
"""
        self.errs("changed row 99999", body)

    def test_a_setting_that_is_dropped_fails(self):
        for words, settings in [
            ("without its momentum of 0.9", "momentum=0.9"),
            ("without its weight_decay of 0.01", "optimizer=RowWiseAdagrad, weight_decay=0.01"),
            ("without its weight_decay", "optimizer=None, fused_params=dict(weight_decay=0.1)"),
            ("without its max_gradient", "optimizer=None, fused_params=dict(max_gradient=0.1)"),
            ('trained the frozen table "a"', "optimizer=None, frozen=True"),
        ]:
            self.errs(words, f"train(build(dict(a=ROWS), {settings}))", backend="nccl")
        self.trains("train(build(fused_params=dict(optimizer=OptimType.ADAM, weight_decay=0.1)))")

    def test_what_the_cpu_drops_is_a_fault_only_of_a_script_for_the_cpu(self):
        decay = "weight_decay=0.1, weight_decay_mode=WeightDecayMode.DECOUPLE"
        self.trains(f"train(build(optimizer=RowWiseAdagrad, {decay}))")
        body = f"train(build(dict(a=TABLE), RowWiseAdagrad, features=1, {decay}))"
        self.errs("rowwise-adagrad-drops-weight-decay", body, world=1)
        self.is_left_out("only a GPU's kernel", body, backend="nccl")

    def test_a_schedule_must_reach_the_kernel(self):
        body = """
model = build()
optimizer = model.fused_optimizer
for step in range(3):
    for group in optimizer.param_groups:
        group["lr"] = 0.1 / (step + 1)
    {}
    loss_of(look_up(model)).backward()
    optimizer.step()
"""
        self.trains(body.format("optimizer.zero_grad()"))
        self.errs(["lookup 2", "rate was 0.1 and its optimizer's 0.05"], body.format("pass"))
        direct = "[m.set_learning_rate(0.7) for l in model.module._lookups for m in l.modules()"
        self.trains(body.format(direct + " if hasattr(m, 'set_learning_rate')]"))

    def test_a_second_spawned_world_is_not_compared_with_the_first(self):
        script = f"""
import torch, torch.distributed as dist, torch.multiprocessing as mp
def main(rank, seed):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    torch.manual_seed(2 * seed + rank)
    exec({TRAINING!r} + "train(build())", globals() | dict(world=2))
if __name__ == "__main__":
    for seed in range(2):
        mp.start_processes(main, (seed,), 2, start_method="fork")
"""
        self.passes(script, "--spawns", "--require", "reference-update", backend=None)

    def test_an_evaluation_first_hides_nothing(self):
        body = (
            "model = build(momentum=0.9)\nwith torch.no_grad(): [look_up(model) for _ in range(9)]"
        )
        self.errs("without its momentum", body + "\ntrain(model)")

    def test_what_the_script_may_not_have_meant_is_a_warning(self):
        scaled = (
            "torch.amp.GradScaler('cpu', enabled={}).scale(loss_of(look_up(build()))).backward()"
        )
        dense = "dict(a=plans.table_wise(0, compute_kernel='dense'))"
        for kinds, body in [
            (["loss-scaled"], scaled.format(True)),
            ([], scaled.format(False)),
            (["default-rate"], "train(build(optimizer=None))"),
            ([], "train(build(lr=0.01))"),
            (["never-trained"], f"train(build({dense}, None))"),
            ([], f"model = build({dense}, None)\nSGD(model.parameters())\ntrain(model)"),
        ]:
            warnings = self.passes(TRAINING + body, world=1)["warnings"]
            self.assertEqual([each["kind"] for each in warnings], kinds, body)
        self.is_left_out("GradScaler", scaled.format(True))

    def test_what_is_not_modelled_is_named(self):
        body = "train(build(fused_params=dict(gradient_clipping=True)))"
        self.is_left_out("gradient_clipping", body)
        body = "loss = loss_of(look_up(build()))\nloss.backward(retain_graph=True)"
        self.is_left_out("kept its graph", body)
        self.is_left_out("no lookup that was compared got a gradient", "look_up(build())")

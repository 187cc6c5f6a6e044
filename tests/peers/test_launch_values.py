"""The checks on sizes, replicas and values under launch, and its Python API."""

import os
import subprocess
import sys
import unittest.mock

import torch
import torch.distributed as dist
from launch_case import ROOT, LaunchCase

import shardsim

MESH = """
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard
mesh, whole = dist.init_device_mesh("cpu", (world,)), torch.arange(10.0)
"""
DDP = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2), {}))
optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), torch.rand(4, 2)
"""
# Wrapping before the optimizer is made, wrapping after that, and a line before each step.
WRAPPED = """
from torch.distributed import fsdp
FSDP, cpu, batch = fsdp.FullyShardedDataParallel, torch.device("cpu"), torch.rand(4, 2)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
{}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{}
for step in range(2):
    optimizer.zero_grad()
    model(batch).sum().backward()
    {}
    optimizer.step()
"""
TABLES = """
import torchrec
from torchrec.distributed import DistributedModelParallel, sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
def check(is_pooled, places, weighted=False, pooling="SUM", top=37):
    common = [dict(name=name, num_embeddings=37, embedding_dim=16, feature_names=[name, "both"])
              for name in places]
    meta = torch.device("meta")
    if is_pooled:
        kind = torchrec.PoolingType[pooling]
        configs = [torchrec.EmbeddingBagConfig(**each, pooling=kind) for each in common]
        tables = torchrec.EmbeddingBagCollection(configs, weighted, meta)
    else:
        tables = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**c) for c in common], meta)
    plan = plans.construct_module_sharding_plan(tables, places, None, world, world, "cpu")
    model = DistributedModelParallel(tables, plan=ShardingPlan({"": plan}))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    keys = ["both", *places]
    for step in range(3):
        lengths = torch.randint(0, 40, (len(keys) * 5,))
        ids = torch.randint(0, top, (int(lengths.sum()),))
        weights = torch.randn(len(ids)) if weighted else None
        out = model(torchrec.KeyedJaggedTensor(keys, ids, weights, lengths)).wait()  # here
        sum(each.values().sum() for each in ([out] if is_pooled else out.values())).backward()
        optimizer.step()
    with torch.inference_mode():
        model(torchrec.KeyedJaggedTensor(keys, ids + 0, weights, lengths)).wait()
fused = plans.row_wise(compute_kernel="fused")
places = dict(a=fused, b=plans.table_wise(world - 1), c=plans.data_parallel())
"""


class Sizes(LaunchCase):
    def test_a_shard_must_be_the_one_that_its_placement_gives(self):
        body = MESH + "DTensor.from_local(whole.{}(4)[rank], mesh, [Shard(0)], {})  # here"
        size = "shape=(10,), stride=(1,)"
        self.passes(body.format("chunk", size), "--require", "exact-cover", world=4)
        words = ["rank 2 held [2]", "give that rank [3]"]
        self.fails("exact-cover", words, body.format("tensor_split", size), world=4)
        words = ["rank 3: the global size [4]", "ranks 0-2: the global size [12]"]
        self.fails("global-size-agreement", words, body.format("chunk", ""), world=4)

    def test_sharded_tensors_must_agree_in_a_checkpoint(self):
        body = """
from torch.distributed._shard import sharded_tensor as s
shards = [s.ShardMetadata([0], [2], "rank:0/cpu"), s.ShardMetadata([2], [2 + {0}], "rank:1/cpu")]
layout = s.ShardedTensorMetadata(shards, torch.Size([4 + {0}]), s.TensorProperties())
own = [s.Shard(torch.ones(shards[rank].shard_sizes), shards[rank])]
table = s.ShardedTensor._init_from_local_shards_and_global_metadata(own, layout)
own[0].tensor = own[0].tensor[{1}:]
dcp.save(dict(table=table), checkpoint_id="saved")
"""
        self.passes(MESH + body.format(0, 0), "--require", "global-size-agreement,exact-cover")
        for check, changes in [("global-size-agreement", ("rank", 0)), ("exact-cover", (0, 1))]:
            findings = self.launch(MESH + body.format(*changes))["runs"][0]["findings"]
            self.assertIn(check, [each["check"] for each in findings])


class Replicas(LaunchCase):
    def test_ddp_must_agree_after_a_step(self):
        body = DDP.format("") + "{}.sum().backward()\noptimizer.step()  # here"
        self.passes(body.format("model(batch)"), "--require", "replica-agreement")
        self.fails("replica-agreement", '"0.weight" in Dist', body.format("model.module(batch)"))

    def test_ddp_must_agree_at_the_end_but_for_what_follows_training(self):
        start = DDP.format("") + "model(batch).sum().backward()\n"
        self.fails("replica-agreement", "when training ends", start + "if rank: optimizer.step()")
        by_hand = "for p in model.parameters(): p.data -= p.grad * (1 + {})"
        self.fails("replica-agreement", "when training ends", start + by_hand.format("rank"))
        self.passes(start + by_hand.format(0), "--require", "replica-agreement")
        self.passes(start + "optimizer.step()\nif rank: model.module[0].weight.data.zero_()")

    def test_buffers_that_differ_are_a_warning(self):
        body = DDP.format("torch.nn.BatchNorm1d(2)") + "model(batch).sum().backward()\n"
        for end in ["optimizer.step()", "dcp.save(model.state_dict(), checkpoint_id='saved')"]:
            (warning,) = self.passes(MESH + body + end)["warnings"]
            self.assertIn("running_mean", warning["message"])

    def warns(self, kinds, body):
        self.assertEqual([each["kind"] for each in self.passes(body)["warnings"]], kinds, body)

    def test_a_parameter_that_differs_outside_the_wrappers_is_a_warning(self):
        average = "for p in model[1].parameters(): dist.all_reduce(p.grad)"
        for wrap in (
            "model[0] = torch.nn.parallel.DistributedDataParallel(model[0])",
            "model = FSDP(model, ignored_modules=[model[1]], device_id=cpu)",
            "fsdp.fully_shard(model[0])",
        ):
            self.warns(["parameters-differ"], WRAPPED.format(wrap, "", "pass"))
            self.warns([], WRAPPED.format(wrap, "", average))
        self.warns([], WRAPPED.format("", "", "pass"))

    def test_the_copies_that_fsdp_keeps_must_agree(self):
        groups = "map(dist.init_device_mesh('cpu', (2, 2)).get_group, (1, 0))"
        for strategy, group in ("NO_SHARD", "None"), ("HYBRID_SHARD", f"tuple({groups})"):
            wrap = f"model = FSDP(model, {group}, fsdp.ShardingStrategy.{strategy}, device_id=cpu)"
            body = WRAPPED.format(wrap, "", "pass")
            self.passes(body, "--require", "replica-agreement", world=4)
            unseeded = body.replace("seed(0)", "seed(rank)")
            self.fails("replica-agreement", "sync_module_states", unseeded, world=4)

    def test_an_optimizer_from_before_fsdp_is_a_warning(self):
        for wrap in "fsdp.fully_shard(model)", "model = FSDP(model, device_id=cpu)":
            self.warns(["never-trained"], WRAPPED.format("", wrap, "pass"))
            self.warns([], WRAPPED.format(wrap, "", "pass"))
        own = "model = FSDP(model, device_id=cpu, use_orig_params=True)"
        self.warns([], WRAPPED.format(own, "", "pass"))

    def test_shards_that_only_some_ranks_save_are_a_warning(self):
        body = MESH + "state = dict(a=DTensor.from_local(whole, mesh, [{}]))\n{}"
        save = "torch.save(state, f'{rank}.pt')"
        self.warns(["partial-checkpoint"], body.format("Shard(0)", f"rank or {save}"))
        self.warns([], body.format("Shard(0)", save))
        self.warns([], body.format("Replicate()", f"rank or {save}"))
        body = WRAPPED.format("model = FSDP(model, device_id=cpu)", "", "pass")
        body = body.replace("SGD", "Adam") + "state = {}\nrank or " + save.replace("{rank}", "0")
        self.warns(["partial-checkpoint"], body.format("optimizer.state_dict()"))
        self.warns([], body.format("model.state_dict(), FSDP.optim_state_dict(model, optimizer)"))

    def test_a_replicated_dtensor_must_agree(self):
        body = MESH + "DTensor.from_local(whole + {}, mesh, [Replicate()])  # here"
        self.passes(body.format(0), "--require", "replica-agreement")
        self.fails("replica-agreement", ["rank 2:", "sum 55"], body.format("rank // 2"), world=3)


LOOKUP = ["reference-forward", "unsharded-parity"]


class Lookups(LaunchCase):
    def test_right_lookups_pass_under_each_sharding_type(self):
        body = """
check(True, places | dict(d=plans.column_wise([0, world - 1])))
check(True, places, weighted=True)
check(True, dict(a=fused), pooling="MEAN")
check(True, dict(b=places["b"], c=places["c"]), pooling="MEAN")
check(False, places)
"""
        checks = "reference-forward,unsharded-parity,reference-update"
        run = self.passes(TABLES + body, "--require", checks, world="1,3", backend="nccl")
        self.assertIn("unfused updates", str(run["verified"]))

    def test_a_wrong_row_fails_however_small_the_error(self):
        body = """
from torchrec.distributed import embedding_lookup as lookups
for kind in (lookups.GroupedPooledEmbeddingsLookup, lookups.GroupedEmbeddingsLookup):
    kind.forward = lambda *args, real=kind.forward: (x := real(*args)) + x.detach() * 1e-4 * rank
check({}, places)
"""
        for is_pooled in (True, False):
            self.fails(
                LOOKUP,
                "unsharded module gives",
                TABLES + body.format(is_pooled),
                backend="nccl",
            )

    def test_weights_that_only_the_sharded_module_applies_fail(self):
        body = TABLES.replace("if weighted else None", "") + "check(True, dict(a=fused))"
        self.fails(LOOKUP, "is_weighted=False", body, backend="nccl")

    def test_an_id_beyond_its_table_fails(self):
        body = TABLES + "check(True, dict(a=fused), top=39)"
        self.fails(LOOKUP, "which has 37 rows", body, backend="nccl")


def mean_of_shares(rank, world, count):
    total = torch.arange(float(count)).square()[rank::world].mean()
    dist.all_reduce(total)
    return total.item() / world


class Parity(LaunchCase):
    def verdicts(self, body):
        return [run["verdict"] for run in self.launch(body, "--parity", world="1..3")["runs"]]

    def test_printed_numbers_may_differ_by_a_unit_of_the_last_digit(self):
        for values, verdict in [
            ("0.5003, 0.5004", "pass"),
            ("0.5003, 0.5005", "fail"),
            ("0.5, 0.5002", "fail"),
            ("100, 101", "fail"),
            ("0.6703000068664551, 0.6703001260757446", "pass"),
            ("1.0, float('nan')", "fail"),
            ("'1', '1 2'", "fail"),
        ]:
            verdicts = self.verdicts(f"print('loss', [{values}][world == 2])")
            self.assertEqual(verdicts, ["pass", verdict, "pass"], values)
        self.assertEqual(self.verdicts("print('done')"), ["unchecked"] * 3)

    def test_nan_or_overflow_on_every_world_is_no_agreement(self):
        for value in "float('nan')", "float('inf')", "-float('inf')":
            for body in "print('step', 1, 'loss', {})", "record('step', 1); record('loss', {})":
                verdicts = self.verdicts("from shardsim import record\n" + body.format(value))
                self.assertEqual(verdicts, ["unchecked"] * 3, body.format(value))
        body = "import shardsim\nshardsim.record('masked', torch.tensor([1, -torch.inf]))"
        run = self.passes(body, "--parity", world="1,2")
        self.assertIn("infinite in each world", str(run["not_covered"]))

    def test_recorded_values_replace_printed_ones(self):
        body = "import shardsim\nprint(world)\nshardsim.record('w', {})"
        for value, verdicts in [
            ("torch.ones(3) + 1e-6 * world", ["pass"] * 3),
            ("dict(a=[1e6, 1 + 1e-4 * (world == 3)])", ["pass", "pass", "fail"]),
            ("2**62 + (rank == 1)", ["pass", "fail", "fail"]),
        ]:
            self.assertEqual(self.verdicts(body.format(value)), verdicts, value)

    def test_a_function_runs_in_a_warm_interpreter_and_gives_its_values(self):
        self.enterContext(unittest.mock.patch.dict(os.environ, SHARDSIM_PYTHON=""))
        self.enterContext(unittest.mock.patch("tempfile.tempdir", str(self.folder)))
        result = shardsim.launch(mean_of_shares, world=[1, 2], args=[4], parity=True)
        shardsim.assert_ok(result)
        self.assertEqual([run.values for run in result.runs], [(3.5,), (3.5, 3.5)])
        result = shardsim.launch(mean_of_shares, world=[1, 2, 3], args=[4], parity=True)
        self.assertEqual([run.ok for run in result.runs], [True, True, False])
        self.assertIn("is 3.1666666666666665 here, and 3.5 on 1 rank", result.findings[0].message)
        result = shardsim.launch(lambda rank: rank and dist.barrier(), world=2)
        self.assertEqual(result.findings[0].check, "no-deadlock")
        self.assertEqual(result.findings[0].where[0]["file"], __file__)
        self.write("print(sys.argv[1:])")
        result = shardsim.launch(self.folder / "train.py", world=1, args=["--steps", 3])
        self.assertEqual(result.runs[0].output, "['--steps', '3']\n")

    def test_the_property_tests_of_the_example_pass_and_shrink(self):
        words = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", "--runxfail"]
        done = subprocess.run(
            [*words, ROOT / "examples/test_rank_counts.py"],
            cwd=self.folder,
            env=os.environ | {"CASES": "10", "SHARDSIM_PYTHON": "", "TMPDIR": str(self.folder)},
            capture_output=True,
            text=True,
            check=False,
        )
        for part in ["1 failed, 1 passed", "global-size-agreement", "world=2,"]:
            self.assertIn(part, done.stdout)

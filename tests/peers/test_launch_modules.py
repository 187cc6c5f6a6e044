"""TorchRec's other modules under launch, and the faults that it is known to have."""

import re
import tomllib

from launch_case import ROOT, LaunchCase
from launch_models import MODELS

from shardsim.torch import faults

MANAGED = """
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
def managed(optimizer=torch.optim.SGD, interval=1, **more):
    tables, policy = fuse(bags(rows=8), optimizer), mc.LRU_EvictionPolicy()
    remappers = {key: mc.MCHManagedCollisionModule(8, meta, policy, interval, 1000, **more)
                 for key in KEYS}
    collisions = mc.ManagedCollisionCollection(remappers, tables.embedding_bag_configs())
    sparse = ManagedCollisionEmbeddingBagCollection(tables, collisions, True)
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    net = Net(sparse, None, lambda net, out: by_name(net, out[0]) + 0 * out[1].values().sum())
    return shard(net, [sharder], sparse=plan_of(sparse, dict.fromkeys(KEYS, ROWS), sharder))
wide = lambda: batch(1000, least=1)
"""

POSITIONS = """
from torchrec.modules import feature_processor_ as fp
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
def processed(places, processors=None):
    processors = processors or fp.PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4))
    sparse = FeatureProcessedEmbeddingBagCollection(fuse(bags(weighted=True)), processors)
    sharder = torchrec.distributed.fp_embeddingbag.FeatureProcessedEmbeddingBagCollectionSharder()
    sharder.sharding_types = lambda device: [each.value for each in types.ShardingType]
    return shard(Net(sparse), [sharder], sparse=plan_of(sparse, places, sharder))
"""

POOLS = """
from torchrec.distributed import keyed_jagged_tensor_pool as kjt_pools, tensor_pool as pools
def sharded(sharder, pool):
    plan = types.ObjectPoolShardingPlan(types.ObjectPoolShardingType.ROW_WISE)
    env = types.ShardingEnv.from_process_group(dist.group.WORLD)
    return sharder.shard(pool, plan, env, torch.device("cpu"))
vectors = sharded(pools.TensorPoolSharder(), pools.TensorPool(12, 4, torch.float32))
lists = sharded(kjt_pools.KeyedJaggedTensorPoolSharder(),
                kjt_pools.KeyedJaggedTensorPool(12, dict(c=4, a=4, b=4), is_weighted=True))
def use():
    vectors.update(torch.randint(12, (9,)), torch.randn(9, 4))
    lists.update(torch.randint(12, (5,)).sort().values, batch(weighted=True))
    for pool in (vectors, lists):
        pool.lookup(torch.randint(12, (7,))).wait()
"""


class Modules(LaunchCase):
    def verifies(self, pattern, body, **options):
        run = self.passes(MODELS + body, **options)
        self.assertRegex("\n".join(run["verified"]), pattern, run["not_covered"])
        self.assertNotIn("reference raised", str(run["not_covered"]))

    def errs(self, check, words, body, **options):
        (run,) = self.launch(MODELS + body, **options)["runs"]
        messages = {each["check"]: each["message"] for each in run["findings"]}
        self.assertIn(words, messages.get(check, ""), run["findings"])

    def test_managed_collision_passes(self):
        body = "train(managed(), 4, wide)\n"
        body += "train(managed(interval=3, input_hash_func=lambda ids, n: ids * 7 % n), 7, wide)"
        self.verifies("evictions, fused updates, outputs", MANAGED + body, world="1,3")

    def test_a_row_that_is_not_reset_fails_whenever_it_is_evicted(self):
        body = MANAGED + "train(managed(torch.optim.Adagrad, 11), 22, wide)"
        self.errs("eviction-reset", "its optimizer's state", body)
        body = MANAGED + "model = managed()\nmodel.module.sparse._evict = lambda rows: None\n"
        self.errs("eviction-reset", "its weights", body + "train(model, 3, wide)")

    def test_an_id_that_misses_its_row_fails(self):
        body = """
model = managed()
train(model, 1, wide)
remapper = model.module.sparse._managed_collision_collection._managed_collision_modules["a"]
remapper._mch_sorted_raw_ids[0] = {}
model.eval()
model(torchrec.KeyedJaggedTensor(KEYS, torch.tensor([499] * 3), None, torch.ones(3).int()))
"""
        self.errs("reference-forward", "to another shard", MANAGED + body.format("499 * rank"))
        self.errs(
            "reference-forward", "unsharded module gives", MANAGED + body.format("499"), world=1
        )

    def test_position_weights_pass_with_their_gradients(self):
        body = """
train(processed(dict(a=on(1), b=on(0), c=on(1))))
train(processed(dict.fromkeys(KEYS, ROWS)))
each = {key: fp.PositionWeightedModule(4) for key in KEYS}
train(processed(dict(a=COPY, b=on(0), c=on(1)), each))
"""
        self.verifies("fused updates, gradients, outputs", POSITIONS + body, world="1,3")

    def test_position_weights_pass_under_clipping_and_synchronous_collectives(self):
        body = """
comm_ops.set_use_sync_collectives(True)
train(processed(dict.fromkeys(KEYS, ROWS)), 1)
settings = dict(lr=0.1, gradient_clipping=True, max_gradient=1e-4)
fuse = lambda x: apply_optimizer_in_backward(torchrec.optim.SGD, x.parameters(), settings) or x
train(processed(dict.fromkeys(KEYS, on(0))), 1)
"""
        self.verifies("fused updates, gradients, outputs", POSITIONS + body)

    def test_stale_position_weights_fail(self):
        body = """
model = processed(dict.fromkeys(KEYS, on(0)))
model.module.sparse._feature_processors.position_weights_dict["b"] = torch.full((4,), 1.001)
train(model, 1)
"""
        self.errs("reference-forward", 'table "b"', POSITIONS + body)

    def test_pools_pass(self):
        pattern = "KeyedJaggedTensorPool: outputs, updates\nTensorPool: outputs, updates"
        self.verifies(pattern, POOLS + "use()\nuse()", world="1,3")

    def test_a_pool_that_stores_or_gives_another_value_fails(self):
        body = (
            "real = vectors._lookup.{0}\nvectors._lookup.{0} = lambda ids, *x: real({1}, *x)\nuse()"
        )
        self.errs("reference-update", "stored", POOLS + body.format("update", "ids.flip(0)"))
        self.errs("reference-forward", "which holds", POOLS + body.format("lookup", "ids * 0"))

    def test_fp16_and_unfused_tables_are_judged(self):
        body = """
def trained(places, **more):
    sparse = fuse(bags(**more))
    train(shard(Net(sparse), sparse=plan_of(sparse, places)))
half = lambda: trained(SHUFFLED, data_type=torchrec.DataType.FP16)
dense = lambda: trained(dict(a=COPY, b=COPY, c=plans.table_wise(1, compute_kernel="dense")))
"""
        self.verifies("fused updates", body + "half()")
        self.verifies("unfused updates", body + "dense()")
        body += """
from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup as Lookup
real = Lookup.forward
Lookup.forward = lambda *args: (lambda x: 2 * x - x.detach())(real(*args))
"""
        self.errs("reference-update", "takes the weight", body + "half()")
        self.errs("reference-update", "a gradient of", body + "dense()")

    def test_collectives_of_16_bits_are_allowed_their_rounding_and_no_more(self):
        body = """
from torchrec.distributed import fbgemm_qcomm_codec as q
def trained(forward, backward, scale=None):
    config = q.QCommsConfig(q.CommType[forward], q.CommType[backward], scale, scale)
    codecs = q.get_qcomm_codecs_registry(config)
    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs)
    sparse = fuse(bags(), torch.optim.Adagrad)
    train(shard(Net(sparse), [sharder], sparse=plan_of(sparse, SHUFFLED)), 2)
"""
        right = "trained('FP16', 'BF16')\ntrained('BF16', 'FP16')\ntrained('FP16', 'FP16', 128.0)"
        self.verifies("fused updates, outputs", body + right, world=3, backend="nccl")
        body += """
from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup as Lookup
real = Lookup.forward
Lookup.forward = lambda *args: (lambda x: {})(real(*args))
trained("FP16", "FP16")
"""
        self.errs("reference-forward", "unsharded module gives", body.format("1.01 * x"))
        self.errs("reference-update", "takes the", body.format("1.01 * x - 0.01 * x.detach()"))

    def test_an_optimizer_in_backward_that_a_replicated_table_loses_fails(self):
        body = """
sparse = fuse(bags())
model = shard(sparse, **{"": plan_of(sparse, dict.fromkeys(KEYS, COPY))})
model(batch()).values().sum().backward()
"""
        self.errs("reference-update", "never trained the data-parallel table", body)

    def test_a_dense_parameter_that_never_changes_is_a_warning(self):
        body = """
model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
optimizer = torch.optim.SGD({})
for step in range(2):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
        for words, arguments in [
            ('"bias", which got gradients. No optimizer', "[model.module.weight]"),
            ("its rate is 0", "model.parameters(), 0"),
        ]:
            (warning,) = self.passes(MODELS + body.format(arguments))["warnings"]
            self.assertIn(words, warning["message"])
        self.assertEqual(self.passes(MODELS + body.format("model.parameters()"))["warnings"], [])

    def test_the_report_lists_what_was_verified_and_what_was_not(self):
        self.write(
            MODELS
            + "sparse = fuse(bags())\nmodel = Net(sparse)\nmodel.spare = bags()\n"
            + "plan = plan_of(sparse, SHUFFLED)\ntrain(shard(model, sparse=plan, spare=plan))"
        )
        report = " ".join(self.command("--world", 2, "train.py").stdout.split())
        self.assertRegex(
            report,
            r'Verified - "sparse" \(EmbeddingBagCollection of "a", "b", "c"\): fused updates, '
            r'outputs.* Not covered .* of "spare" \(.*\): outputs, as it was never called',
        )


class KnownFaults(LaunchCase):
    """Each fixture's script, without its assertion, is a script like any other."""

    def is_named(self, folder, name):
        script = re.sub(r"raise AssertionError\(.*\)", "pass", (folder / "repro.py").read_text())
        (run,) = self.launch(script, "--spawns", backend=None)["runs"]
        self.assertEqual(run["verdict"], "fail")
        self.assertIn(f"known fault {name}. Workaround: ", run["findings"][0]["message"])

    def test_each_name_is_a_fixtures(self):
        self.assertLessEqual({*faults.WRONG_ANSWERS, *faults.ERRORS}, {each.name for each in BUGS})


BUGS = {
    path.parent: tomllib.loads(path.read_text())
    for path in ROOT.glob("fixtures/torchrec/*/bug.toml")
}
for folder, bug in BUGS.items():
    name = bug.get("rule", folder.name)
    if bug["kind"] in ("wrong-answer", "crash") or name in faults.WRONG_ANSWERS | faults.ERRORS:
        test = lambda self, folder=folder, name=name: self.is_named(folder, name)  # noqa: E731
        setattr(KnownFaults, f"test_{folder.name.replace('-', '_')}", test)

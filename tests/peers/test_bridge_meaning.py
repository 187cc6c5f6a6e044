"""`from_torchrec` refuses what TorchRec ignores or refuses, and what a scenario cannot hold."""

import contextlib
import functools
import tomllib
from unittest import mock

import torch
import torchrec
from bridge_support import META, BridgeTest, Shop, bag, collection, sequence, with_mch, with_mpzch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed import DistributedModelParallel, comm_ops, embedding, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.embedding_modules import mark_data_parallel_skip_grad_sync
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

from shardsim import BridgeError, from_torchrec, harness, to_torchrec_plan
from shardsim.ranks import Ranks

CPU = torch.device("cpu")
SGD, ADAGRAD = torch.optim.SGD, torch.optim.Adagrad
RATE = {"learning_rate": 0.25}
REPLICATED = {"sharding": "data_parallel"}


class Subclass(torchrec.EmbeddingBagCollection):
    pass


def job(optimizer=None, keywords=None, fused=None, sharding="table_wise", frozen=False, kind=None):
    """A model of one table of ones, its plan, and its sharders."""
    config = bag("a", 8, init_fn=torch.nn.init.ones_)
    how = {
        "table_wise": sharding_plan.table_wise(0, compute_kernel="fused"),
        "data_parallel": sharding_plan.data_parallel(),
    }[sharding]
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 2
    part = sharding_plan.construct_module_sharding_plan(
        collection(config), {"a": how}, local_size=world, world_size=world, device_type="cpu"
    )
    tables = (kind or torchrec.EmbeddingBagCollection)([config], device=META)
    if optimizer:
        apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 0.25} | (keywords or {}))
    model = torch.nn.ModuleDict({"e": tables.requires_grad_(not frozen)})
    return model, ShardingPlan({"e": part}), [EmbeddingBagCollectionSharder(fused_params=fused)]


def imported(*arguments, **keys):
    model, plan, sharders = job(*arguments, **keys)
    return from_torchrec(model, plan, sharders=sharders)


@contextlib.contextmanager
def without_gradient_division():
    comm_ops.set_gradient_division(False)
    try:
        yield
    finally:
        comm_ops.set_gradient_division(True)


class RealTorchRec:
    def __init__(self, _device):
        pass

    def __call__(self, request):
        method, keys = request
        try:
            return getattr(self, method)(**keys)
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            return f"{type(error).__name__}: {error}"

    def shard(self, planned=True, **keys):
        model, plan, sharders = job(**keys)
        plan = plan if planned else None
        return DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)

    def train(self, divides=True, **keys):
        """A weight after two steps, in which its gradient is 1 on both ranks."""
        model = self.shard(**keys)
        with contextlib.nullcontext() if divides else without_gradient_division():
            for _ in range(2):
                model.module["e"](harness.jagged({"a": [[1]]})).values().sum().backward()
        shards = harness.local_shards(model.state_dict()["e.embedding_bags.a.weight"])
        return shards[0][1][1, 0].item() if shards else None

    def sharded_class(self, **keys):
        return type(self.shard(planned=False, **keys).module["e"]).__name__

    def import_sharded(self, own=False, **keys):
        model = self.shard(**keys)
        dense = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda p: ADAGRAD(p, 0.5))
        optimizer = CombinedOptimizer([model.fused_optimizer, dense]) if own else None
        return from_torchrec(model, optimizer=optimizer).scenario["tables"][0]["optimizer"]


class AgainstTorchRec(BridgeTest):
    """Each test first shows what the real library does."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.one, cls.two = Ranks(RealTorchRec, 1, 1), Ranks(RealTorchRec, 2, 2)
        cls.addClassCleanup(cls.one.close)
        cls.addClassCleanup(cls.two.close)

    def real(self, method, **keys):
        return self.two.ask((method, keys), timeout=300)[0]

    def test_a_data_parallel_table_is_not_trained_by_a_fused_optimizer(self):
        for keys in ({"fused": RATE}, {"optimizer": SGD}):
            with self.subTest(keys):
                self.assertEqual(self.real("train", **keys), 0.5)
                self.assertEqual(self.real("train", **keys, **REPLICATED), 1)
                with self.assertRaisesRegex(BridgeError, "does not train it with fused_params"):
                    imported(**keys, **REPLICATED)
                sharded = self.real("import_sharded", **keys, **REPLICATED)
                self.assertIn("does not train it with fused_params", sharded)
                own = self.real("import_sharded", own=True, **keys, **REPLICATED)
                self.assertEqual(own, {"type": "adagrad", "learning_rate": 0.5, "eps": 1e-10})

    def test_a_subclass_is_not_sharded(self):
        self.assertEqual(self.real("sharded_class", kind=Subclass), "Subclass")
        model, plan, sharders = job(kind=Subclass)
        for keys in ({}, {"plan": plan}, {"sharders": sharders}):
            with self.assertRaisesRegex(BridgeError, "does not shard its Subclass"):
                from_torchrec(model, **keys)
        sharded = self.real("import_sharded", kind=Subclass, planned=False)
        self.assertIn("does not shard its Subclass", sharded)

    def test_settings_that_torchrec_ignores(self):
        rowwise = torchrec.optim.RowWiseAdagrad
        for optimizer, key in [
            (SGD, "momentum"),
            (SGD, "weight_decay"),
            (ADAGRAD, "weight_decay"),
            (rowwise, "weight_decay"),
            (torchrec.optim.SGD, "max_norm"),
            (torchrec.optim.SGD, "max_gradient"),
        ]:
            keys = {"optimizer": optimizer, "keywords": {key: 0.125}}
            with self.subTest(keys):
                plain = self.real("train", optimizer=optimizer)
                self.assertLess(plain, 1)
                self.assertEqual(self.real("train", **keys), plain)
                with self.assertRaisesRegex(BridgeError, f"ignores {key}"):
                    imported(**keys)
                self.assertIn(f"ignores {key}", self.real("import_sharded", **keys))

    def test_optimizers_that_torchrec_refuses(self):
        for word, keys in [
            ("AdamW", {"optimizer": torch.optim.AdamW}),
            ("AdamW", {"optimizer": torch.optim.AdamW, **REPLICATED}),
            ("initial_acc", {"optimizer": ADAGRAD, "keywords": {"initial_accumulator_value": 1}}),
            ("nesterov", {"optimizer": SGD, "keywords": {"nesterov": False}}),
            ("betas", {"optimizer": torch.optim.Adam, "keywords": {"betas": (0.5, 0.5)}}),
            ("lr", {"fused": {"lr": 0.25}}),
            ("Adagrad", {"fused": {"optimizer": ADAGRAD}}),
            ("row_wise_adagrad", {"fused": {"optimizer": EmbOptimType.ROWWISE_ADAGRAD}}),
        ]:
            with self.subTest(keys):
                with self.assertRaisesRegex(BridgeError, word):
                    imported(**keys)
                # On one rank, since a rank without a shard would wait for the one that raises.
                self.assertRegex(self.one.ask(("train", keys), 300)[0], f"Error: .*{word}")

    def test_gradient_division_must_be_on(self):
        self.assertEqual(self.real("train", fused=RATE, divides=False), 0)
        with without_gradient_division(), self.assertRaisesRegex(BridgeError, "gradient_division"):
            imported(fused=RATE)

    def test_a_frozen_table_trains(self):
        self.assertEqual(self.real("train", fused=RATE, frozen=True), 0.5)
        with self.assertRaisesRegex(BridgeError, "requires_grad=False"):
            imported(fused=RATE, frozen=True)


def codecs(precision, **keys):
    config = QCommsConfig(precision, CommType.BF16, **keys)
    return EmbeddingBagCollectionSharder(qcomm_codecs_registry=get_qcomm_codecs_registry(config))


def processed(processor, *configs):
    tables = collection(*(configs or [bag("a", 9)]), is_weighted=True)
    return FeatureProcessedEmbeddingBagCollection(tables, {"a": processor})


class WithoutRanks(BridgeTest):
    def refuses(self, message, *modules, **keys):
        model = Shop(**{f"m{index}": each for index, each in enumerate(modules)})
        with self.subTest(message), self.assertRaisesRegex(BridgeError, message):
            from_torchrec(model, **keys)

    def test_a_users_own_code_is_refused(self):
        class Policy(mc_modules.LFU_EvictionPolicy):
            pass

        class Positions(PositionWeightedModule):
            pass

        class Doubling(torchrec.EmbeddingBagCollection):
            def forward(self, features):
                return 2 * super().forward(features)

        class ForDoubling(EmbeddingBagCollectionSharder):
            module_type = Doubling

        class Wrapping(EmbeddingBagCollectionSharder):
            def shard(self, *arguments):
                return super().shard(*arguments)

        def average_threshold_filter(counts):
            return counts > 5, 5

        lfu, table = mc_modules.LFU_EvictionPolicy, bag("a", 9)
        self.refuses("eviction policy Policy", with_mch(table, Policy()))
        self.refuses("threshold_filtering_func", with_mch(table, lfu(average_threshold_filter)))
        self.refuses("input_hash_func", with_mch(table, lfu(), input_hash_func=max))
        self.refuses("what Positions does", processed(Positions(4)))
        self.refuses("Doubling.forward", Doubling([table]), sharders=[ForDoubling()])
        self.refuses("Wrapping.shard", collection(table), sharders=[Wrapping()])
        hooked = collection(table)
        hooked.register_forward_hook(print)
        self.refuses("forward hooks", hooked)

    def test_what_a_scenario_cannot_represent_is_refused(self):
        table, lfu = bag("a", 9), mc_modules.LFU_EvictionPolicy()
        plain = collection(table)
        self.refuses("bf16", collection(bag("a", 9, data_type=torchrec.DataType.BF16)))
        self.refuses("total_num_buckets", collection(bag("a", 9, total_num_buckets=3)))
        self.refuses("MCH's buckets", with_mch(table, lfu, buckets=3))
        self.refuses("read-only by its name", with_mch(bag("a_readonly", 9), lfu))
        both = (table, bag("b", 9, feature_names=["a"]))
        self.refuses("shares position weights", processed(PositionWeightedModule(4), *both))
        fused = FusedEmbeddingBagCollection([bag("b", 9)], SGD, {"lr": 0.5})
        self.refuses("FusedEmbeddingBagCollection", plain, fused)
        self.refuses("does not shard its EmbeddingBagCollection", plain, sharders=[])
        tied = collection(table, bag("b", 9))
        tied.embedding_bags["b"].weight = tied.embedding_bags["a"].weight
        self.refuses("shares its weights", tied)
        unsynced = collection(table)
        mark_data_parallel_skip_grad_sync(unsynced)
        self.refuses("skip_grad_sync", unsynced)
        for key, value in [
            ("output_dtype", SparseType.FP16),
            ("cache_precision", SparseType.FP16),
            ("weight_decay_mode", WeightDecayMode.COUNTER),
            ("optimizer_state_dtypes", {"momentum1": SparseType.BF16}),
        ]:
            self.refuses(key, plain, sharders=[EmbeddingBagCollectionSharder({key: value})])
        for _ in range(2):
            apply_optimizer_in_backward(SGD, plain.parameters(), {"lr": 0.5})
        self.refuses("2 optimizers", plain)

    def test_a_plan_must_match_the_model(self):
        model, plan, _ = job()
        for message, other in {
            'table "a" at "f"': ShardingPlan(plan.plan | {"f": plan.plan["e"]}),
            "leave it unsharded": ShardingPlan({}),
        }.items():
            with self.assertRaisesRegex(BridgeError, message):
                from_torchrec(model, other)
        plan.plan["e"]["a"].compute_kernel = "key_value"
        with self.assertRaisesRegex(BridgeError, "the key_value kernel"):
            from_torchrec(model, plan)

    def test_an_ordinary_optimizer_counts_only_for_dense_tables(self):
        model, plan, _ = job(**REPLICATED)
        own = from_torchrec(model, plan, optimizer=SGD(model.parameters(), 0.125))
        keys = own.scenario["tables"][0]["optimizer"]
        self.assertEqual(keys, {"type": "sgd", "learning_rate": 0.125})
        for message, optimizer, used_plan in [
            ("SGD with momentum", SGD(model.parameters(), momentum=0.5), plan),
            ("Adam on a dense table", torch.optim.Adam(model.parameters()), plan),
            ("no `optimizer` that was given holds it", SGD([torch.zeros(1)]), plan),
            ("FBGEMM's default SGD", ADAGRAD(model.parameters()), job()[1]),
        ]:
            with self.subTest(message), self.assertRaisesRegex(BridgeError, message):
                from_torchrec(model, used_plan, optimizer=optimizer)

    def test_codecs_are_read(self):
        plain = collection(bag("a", 9))
        result = from_torchrec(plain, sharders=[codecs(CommType.FP16, backward_loss_scale=8)])
        self.assertEqual(
            result.scenario["qcomms"],
            {"forward_precision": "fp16", "backward_precision": "bf16", "backward_loss_scale": 8},
        )
        result.write(self.folder / "codecs.toml")
        self.shardsim("plan", "codecs.toml")
        self.refuses("forward codec .fp8", plain, sharders=[codecs(CommType.FP8)])
        mixed = [*sharding_plan.get_default_sharders(), codecs(CommType.FP16)]
        self.refuses("one precision for all", plain, collection(sequence("b", 9)), sharders=mixed)

    def test_the_switch_for_index_dedup_is_read(self):
        with mock.patch.object(embedding, "EC_INDEX_DEDUP", True):
            (table,) = from_torchrec(collection(sequence("a", 9))).scenario["tables"]
        self.assertTrue(table["use_index_dedup"])

    def test_sharding_types_are_only_what_the_sharders_restrict(self):
        class Rows(EmbeddingBagCollectionSharder):
            def sharding_types(self, compute_device_type):
                return ["row_wise"]

        def types(module, **keys):
            return from_torchrec(module, **keys).scenario["tables"][0].get("sharding_types")

        mean = collection(bag("a", 9, pooling=torchrec.PoolingType.MEAN))
        self.assertIsNone(types(mean))
        self.assertIsNone(types(mean, sharders=sharding_plan.get_default_sharders()))
        self.assertEqual(types(mean, sharders=[Rows()]), ["row_wise"])

    def test_our_plan_of_an_unplanned_model_keeps_the_fused_params(self):
        sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.5})

        def exported(config, *overrides, **keys):
            model = Shop(a=collection(config))
            from_torchrec(model, world_size=2, batch_size=512, **keys).write(self.folder / "u.toml")
            plan = to_torchrec_plan(self.shardsim("plan", "u.toml", *overrides), model, "cpu")
            return plan.plan["sparse.a"]["a"]

        free = ["--set", "tables.a.preferred_sharding_types=[]"]
        self.assertEqual(exported(bag("a", 9), *free).sharding_type, "data_parallel")
        for keys in ({}, {"sharders": [sharder]}):
            self.assertEqual(exported(bag("a", 9), **keys).compute_kernel, "fused")
        mean = bag("a", 9999, pooling=torchrec.PoolingType.MEAN)
        self.assertEqual(
            from_torchrec(collection(mean)).scenario["tables"][0]["preferred_sharding_types"],
            ["table_wise", "column_wise", "table_column_wise"],
        )
        odd = bag("a", 9999, embedding_dim=6)
        self.assertEqual(exported(odd).sharding_type, "data_parallel")
        with self.assertRaisesRegex(BridgeError, "width 4 divides"):
            exported(odd, sharders=[sharder])

    def test_notes_are_merged_and_stored_in_the_scenario(self):
        zeros = functools.partial(bag, rows=9, init_fn=torch.nn.init.zeros_)
        result = from_torchrec(collection(*map(zeros, "abcde"), bag("f", 9)))
        stored = tomllib.loads(result.toml())
        self.assertEqual(list(stored["dropped"]), ['init_fn of "a", "b", "c" and 2 more'])
        self.assertEqual(stored["assumed"], result.assumed)
        self.assertIn("optimizer", result.assumed)
        result.write(self.folder / "notes.toml")
        self.shardsim("plan", "notes.toml")

    def test_an_export_blames_buckets_and_not_row_sizes(self):
        model = Shop(a=with_mpzch(sequence("a", 48)))
        from_torchrec(model).write(self.folder / "buckets.toml")
        with self.assertRaisesRegex(BridgeError, "cannot share 12 buckets") as caught:
            to_torchrec_plan(self.shardsim("plan", "buckets.toml", "--world", 5), model)
        self.assertNotIn("row_sizes", str(caught.exception))

    def test_an_export_does_not_cut_a_table_off_from_its_optimizer(self):
        model, _, _ = job(SGD)
        from_torchrec(model).write(self.folder / "cut.toml")
        plan = self.shardsim("plan", "cut.toml", "--set", "tables.a.sharding_type=data_parallel")
        with self.assertRaisesRegex(BridgeError, "never runs the optimizer in backward"):
            to_torchrec_plan(plan, model)

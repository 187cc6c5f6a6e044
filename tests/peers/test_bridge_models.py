"""Real TorchRec models and plans, into scenarios and back."""

import functools

import numpy as np
import torch
import torchrec
from bridge_support import (
    EPS,
    LEARNING_RATE,
    META,
    BridgeTest,
    Shop,
    bag,
    collection,
    fuse,
    importable_shop,
    sequence,
    with_mch,
    with_mpzch,
)
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from shardsim import BridgeError, from_torchrec, to_torchrec_plan

TYPES = """data_parallel table_wise row_wise column_wise table_row_wise table_column_wise
    grid_shard""".split()
MEAN = torchrec.PoolingType.MEAN


def every_type():
    plain = collection(*(bag(name, 11 + index) for index, name in enumerate(TYPES)))
    for name in TYPES[1:]:
        fuse(torch.nn.ModuleDict({name: plain.embedding_bags[name]}), torch.optim.Adagrad)
    return Shop(**dict(importable_shop().sparse.items()) | {"plain": plain})


def setting(table, **keys):
    return [word for key, to in keys.items() for word in ("--set", f"tables.{table}.{key}={to}")]


def by_name(imported):
    return {table["name"]: table for table in imported.scenario["tables"]}


class ModelsAndPlans(BridgeTest):
    def plan(self, imported, *arguments):
        imported.write(self.folder / "model.toml")
        return self.shardsim("plan", "model.toml", *arguments)

    def test_an_exported_plan_trains_and_imports_as_itself(self):
        arguments = [word for t in TYPES for word in setting(t, sharding_types=[t])]
        arguments += [word for t in TYPES[3:] for word in setting(t, min_partition=4)]
        arguments += setting("clicks", sharding_types=["column_wise"])
        unplanned = from_torchrec(every_type(), world_size=4, local_world_size=2)
        plan = self.plan(unplanned, *arguments)
        self.assertEqual([table["sharding_type"] for table in plan["tables"][:7]], TYPES)

        four = self.ranks(4, 2)
        four("build", every_type, plan)
        batch = {"plain": {name: [[0], [10], [5]] for name in TYPES}}
        before, after = four("step", batch, True), four("step", batch, False)
        for name in TYPES[1:]:
            change = np.array(after["output", name]) - before["output", name]
            np.testing.assert_allclose(change, -LEARNING_RATE / (1 + EPS), atol=1e-6, err_msg=name)

        model = every_type()
        unsharded = from_torchrec(model, to_torchrec_plan(plan, model, "cuda"))
        sharded = four("scenario", {})
        self.assertEqual(unsharded.scenario["local_world_size"], 2)
        self.assertEqual(by_name(unsharded) | {"user": 0}, by_name(sharded) | {"user": 0})
        self.assertIn("world_size", unsharded.assumed)
        self.assertNotIn("world_size", sharded.assumed)
        self.assertEqual(list(sharded.dropped), ["dense layers"])
        for imported in (unsharded, sharded):
            self.assertEqual(self.plan(imported)["tables"], plan["tables"])
        self.shardsim("run", "model.toml")
        self.plan(four("scenario", {"keep_ranks": False}), "--world", 3)

    def test_the_planners_own_choice_is_one_that_torchrec_takes(self):
        def model():
            means = collection(bag("mean", 10**6, pooling=MEAN), bag("wide", 99, embedding_dim=256))
            return Shop(**dict(importable_shop().sparse.items()), means=means)

        for world, host in [(1, 1), (3, 3), (6, 2), (8, 4)]:
            keys = {"world_size": world, "local_world_size": host}
            plan = self.plan(from_torchrec(model(), **keys))
            placed = to_torchrec_plan(plan, model()).plan["sparse.item"]["item"].sharding_spec
            places = [str(shard.placement) for shard in placed.shards]
            self.assertEqual(places, [f"rank:{r}/cuda:{r % host}" for r in range(world)])

    def test_a_plan_of_torchrecs_planner_keeps_its_shards(self):
        model = Shop(a=collection(bag("big", 100_000, embedding_dim=256), bag("small", 7)))
        planner = EmbeddingShardingPlanner(
            Topology(4, "cuda"),
            constraints={"big": ParameterConstraints(["column_wise"], min_partition=64)},
        )
        plan = planner.plan(model, [EmbeddingBagCollectionSharder()])
        ours = self.plan(from_torchrec(model, plan, world_size=4))["tables"][0]["shards"]
        theirs = plan.plan["sparse.a"]["big"].sharding_spec.shards
        self.assertEqual(
            [(each["rank"], each["offsets"], each["sizes"]) for each in ours],
            [(each.placement.rank(), each.shard_offsets, each.shard_sizes) for each in theirs],
        )
        with self.assertRaisesRegex(BridgeError, "the world has 2 ranks"):
            from_torchrec(model, plan, world_size=2)
        with self.assertRaisesRegex(BridgeError, "made for this model"):
            from_torchrec(Shop(a=collection(bag("big", 9), bag("small", 7))), plan)

    def test_settings_are_read(self):
        admits = functools.partial(mc_modules.dynamic_threshold_filter, threshold_skew_multiplier=2)
        policy = mc_modules.LRU_EvictionPolicy(0.5, admits)
        model = Shop(
            a=collection(bag("mean", 9, pooling=MEAN, weight_init_max=0.5), is_weighted=True),
            b=collection(sequence("words", 9)),
            c=with_mch(bag("mch", 9), policy, input_hash_size=77),
            d=with_mpzch(sequence("mpzch", 48)),
            e=FeatureProcessedEmbeddingBagCollection(
                collection(bag("fp", 9), is_weighted=True), {"fp": PositionWeightedModule(6)}
            ),
        )
        fused = {
            "optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM,
            "learning_rate": 0.5,
            "beta1": 0.75,
        }
        sharders = [*get_default_sharders(), EmbeddingBagCollectionSharder(fused_params=fused)]
        imported = from_torchrec(
            model, sharders=[*sharders, EmbeddingCollectionSharder(use_index_dedup=True)]
        )
        expected = {
            "mean": {
                "pooling": "mean",
                "weighted": True,
                "weight_init_max": 0.5,
                "optimizer": {"type": "partial_rowwise_adam", "learning_rate": 0.5, "beta1": 0.75},
            },
            "words": {"pooling": "none", "use_index_dedup": True},
            "mch": {
                "managed_collision": {"kind": "mch", "input_hash_size": 77, "eviction_interval": 1}
                | {"history": "first_batch", "eviction_policy": "lru", "decay_exponent": 0.5}
                | {"filter": "dynamic", "filter_threshold": 2}
            },
            "mpzch": {
                "managed_collision": {"kind": "mpzch", "input_hash_size": 0, "max_probe": 4}
                | {"total_num_buckets": 12, "disable_fallback": False}
                | {"eviction_policy": "single_ttl", "single_ttl": 100}
            },
            "fp": {"feature_processor": {"max_length": 6}},
        }
        for name, keys in expected.items():
            self.assertEqual({key: by_name(imported)[name][key] for key in keys}, keys)
        self.assertEqual(list(imported.dropped), ["dense layers"])
        self.plan(imported)
        self.shardsim("run", "model.toml")

    def test_what_is_left_out_is_listed(self):
        odd = bag("odd", 9, init_fn=torch.nn.init.zeros_)
        model = Shop(a=collection(odd, bag("b", 9)), c=torch.nn.Embedding(3, 3))
        sharder = EmbeddingBagCollectionSharder(fused_params={"prefetch_pipeline": True})
        self.assertCountEqual(
            from_torchrec(model, sharders=[sharder]).dropped,
            ['init_fn of "odd"', "prefetch_pipeline", 'Embedding of "sparse.c"', "dense layers"],
        )
        assumed = from_torchrec(model).assumed
        self.assertLessEqual({"world_size", "batch_size", "optimizer", "plan"}, set(assumed))
        with self.assertRaisesRegex(BridgeError, "has no EmbeddingBagCollection"):
            from_torchrec(torch.nn.Linear(1, 1, device=META))

    def test_names_stay_text_and_tables_of_one_name_stay_apart(self):
        name = 'it\'s "é" \\ \n[[tables]] # \x7f'
        model = Shop(a=collection(bag(name, 9)), b=collection(bag(name, 12)))
        plan = self.plan(from_torchrec(model))
        names = [table["name"] for table in plan["tables"]]
        self.assertEqual(names, [f"sparse.a.{name}", f"sparse.b.{name}"])
        exported = to_torchrec_plan(plan, model).plan
        self.assertEqual(
            {k: list(v) for k, v in exported.items()}, {"sparse.a": [name], "sparse.b": [name]}
        )

    def test_each_table_names_its_collection(self):
        model = Shop(
            a=collection(bag("sum", 9)),
            b=collection(bag("mean", 9, pooling=MEAN)),
            c=collection(bag("weighted", 9), is_weighted=True),
            d=collection(sequence("words", 9)),
        )
        names = [table["collection"] for table in from_torchrec(model).scenario["tables"]]
        self.assertEqual(names, ["sparse.a", "sparse.b", "sparse.c", "sparse.d"])

    def test_a_device_stands_for_its_type(self):
        model = Shop(a=collection(bag("a", 9)))
        plan = self.plan(from_torchrec(model))
        by_name, by_device = (
            str(to_torchrec_plan(plan, model, each)) for each in ("cuda", torch.device("cuda:1"))
        )
        self.assertEqual(by_device, by_name)

    def test_column_blocks_of_unequal_widths_are_refused_where_torchrec_would_crash(self):
        def export(model, *arguments):
            imported = from_torchrec(model, world_size=2)
            for table in imported.scenario["tables"]:
                table["sharding_type"] = "column_wise"
            return to_torchrec_plan(self.plan(imported, *arguments), model, "cpu")

        config = torchrec.EmbeddingBagConfig(9, 12, "wide", feature_names=["wide"])
        pooled = Shop(a=collection(config))
        export(pooled, *setting("wide", column_sizes=[8, 4], ranks=[0, 1]))
        with self.assertRaisesRegex(BridgeError, "one rank has column blocks of two widths"):
            export(pooled, *setting("wide", column_sizes=[8, 4], ranks=[0, 0]))

        halved = setting("x", column_sizes=[4, 4]) + setting("y", column_sizes=[8])
        export(Shop(a=collection(sequence("x", 9)), b=collection(sequence("y", 9))), *halved)
        with self.assertRaisesRegex(BridgeError, r"column blocks of widths \[4, 8\]"):
            export(Shop(a=collection(sequence("x", 9), sequence("y", 9))), *halved)

    def test_what_torchrec_cannot_take_is_refused(self):
        model = Shop(
            a=collection(bag("sum", 9), bag("mean", 9, pooling=MEAN)),
            b=collection(sequence("words", 9)),
            c=with_mch(bag("mch", 40), mc_modules.LFU_EvictionPolicy()),
            d=with_mpzch(sequence("mpzch", 48)),
        )
        imported = from_torchrec(model, world_size=2)
        for table in imported.scenario["tables"]:
            table["sharding_type"] = "row_wise" if "managed_collision" in table else "table_wise"
            table.pop("sharding_types", None)
        to_torchrec_plan(self.plan(imported), model, "cpu")
        rows = {"sharding_type": "row_wise"}
        for message, arguments in {
            "every rank of the world in turn": setting("sum", **rows, ranks=[1, 0]),
            "not equal blocks": setting("sum", **rows, row_sizes=[2, 7]),
            "width 4 divides": setting("sum", sharding_type="column_wise", column_sizes=[2, 6]),
            "a shard has no rows": [*setting("sum", **rows), "--world", 4],
            "cannot be table_row_wise": setting("words", sharding_type="table_row_wise"),
            "pools a sequence": setting("words", compute_kernel="dense"),
            "only sharded by rows": setting("mch", sharding_type="table_wise"),
            "needs the fused kernel": setting("mch", compute_kernel="dense"),
            "no fallback rows": setting("mch.managed_collision", mch_size=4),
            "5 ranks cannot share 12": ["--world", 5],
            "sum for the mean": setting("mean", sharding_type="grid_shard"),
            'divisor to table "sum"': setting("mean", **rows),
            r"\[9, 8\] in the model": setting("sum", num_embeddings=10),
            '"other" is only in the plan': setting("sum", name="other"),
        }.items():
            with self.subTest(message), self.assertRaisesRegex(BridgeError, message):
                to_torchrec_plan(self.plan(imported, *arguments), model, "cpu")
        plain = Shop(a=collection(bag("a", 9)))
        replicated = ["--world", 4, "--set", "replication.sharding_group_size=2"]
        with self.assertRaisesRegex(BridgeError, "2D replicas"):
            to_torchrec_plan(self.plan(from_torchrec(plain), *replicated), plain)
        with self.assertRaisesRegex(BridgeError, "cannot read the plan"):
            to_torchrec_plan(self.folder / "model.toml", plain)

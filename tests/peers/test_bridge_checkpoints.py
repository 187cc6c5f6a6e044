"""Checkpoints of real TorchRec ranks, through `shardsim reshard` and back."""

import contextlib
import copy
import functools
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from bridge_support import (
    EPS,
    LEARNING_RATE,
    META,
    WIDTH,
    BridgeTest,
    Shop,
    bag,
    collection,
    fuse,
    sequence,
    shop,
    whole,
    with_mch,
    with_mpzch,
)
from peer_support import PROGRAM, ROOT
from peer_support import shardsim as run_shardsim
from safetensors.torch import load_file
from torchrec.models.dlrm import DLRM_DCN
from torchrec.modules.mc_modules import LFU_EvictionPolicy

import shardsim
from shardsim import BridgeError, checkpoint_from_torchrec, checkpoint_to_torchrec, harness
from shardsim.__main__ import main
from shardsim.bridge.dcp_format import DcpReader
from shardsim.bridge.serving_file import write_serving_file
from shardsim.ranks import RankFailure

EMPTY = 2**63 - 1
# On four ranks all fit. On three, `city` has 24 ids for the 20 slots of its second shard.
IDS = {
    "item": [*range(3, 1000, 23), -5, 2**62 + 1],
    "user": list(range(100, 130)),
    "city": [2**62 + offset for offset in range(-12, 12)] + [7, 2**63 - 2],
}
PLAN = [
    *("--set", "tables.wide.sharding_types=['column_wise']"),
    *("--set", "tables.wide.min_partition=4"),
    *("--set", "tables.tall.sharding_types=['row_wise']"),
    *("--set", "tables.fp16.sharding_types=['table_wise']"),
    *("--set", "tables.clicks.sharding_types=['table_wise']"),
]


def one_each(ids_by_table):
    return {table: {table: [[each] for each in ids]} for table, ids in ids_by_table.items()}


def weight_key(table):
    holder = "embeddings" if table == "user" else "embedding_bags"
    return f"sparse.{table}._embedding_module.{holder}.{table}.weight"


def residents_of(state, table):
    """Each id's weights, optimizer state and statistics."""
    prefix = f"sparse.{table}._managed_collision_collection._managed_collision_modules.{table}."
    model = state["model"]
    momentum = state["optim"]["state"][weight_key(table)][f"{table}.momentum1"]
    statistics = [prefix + "_mch_counts", prefix + "_mch_last_access_iter"]
    return {
        raw: (
            model[weight_key(table)][row].tolist(),
            momentum[row].tolist(),
            [int(model[key][at]) for key in statistics if key in model],
        )
        for at, (raw, row) in enumerate(
            zip(
                model[prefix + "_mch_sorted_raw_ids"].tolist(),
                model[prefix + "_mch_remapped_ids_mapping"].tolist(),
                strict=True,
            )
        )
        if raw != EMPTY
    }


def leaves(value, path=()):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, each in items for k, v in leaves(each, (*path, key)).items()}
    if isinstance(value, torch.Tensor):
        value = (value.dtype, value.shape, value.tolist())
    return {path: value}


class FourRanksToThree(BridgeTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.scenario = cls.folder / "model.toml"
        shardsim.from_torchrec(shop(max_views=5)).write(cls.scenario)
        four = cls.ranks(4)
        four("build", shop, cls.plan(4), 1)
        plain = {"plain": {name: [[1, 8], [2], [8]] for name in ("wide", "tall", "fp16")}}
        plain["processed"] = {"clicks": [[1, 2, 3], [4]], "views": [[9], []]}
        four("step", one_each(IDS) | plain, True)
        # Later steps set the ids apart by count, age and optimizer state.
        for stride in (2, 3):
            four("step", one_each({name: ids[::stride] for name, ids in IDS.items()}) | plain, True)
        four("save", cls.folder / "saved4")
        cls.before = whole(cls.folder / "saved4")
        cls.imported = checkpoint_from_torchrec(
            cls.folder / "saved4", cls.scenario, cls.folder / "ours"
        )
        cls.resharded = cls.reshard("ours3", 3)
        cls.exported = checkpoint_to_torchrec(cls.folder / "ours3", cls.folder / "saved3")
        cls.moved = cls.reshard("moved3", 3, source="saved4")

    @classmethod
    def plan(cls, world):
        return cls.shardsim("plan", cls.scenario, "--world", world, *PLAN)

    @classmethod
    def reshard(cls, out, world, *more, source="ours"):
        arguments = ["--to", cls.scenario, "--world", world, "--out", out, *PLAN, *more]
        return cls.shardsim("reshard", source, *arguments)

    def test_torchrec_alone_refuses_the_new_world(self):
        three = self.ranks(3)
        three("build", shop, self.plan(3))
        with self.assertRaisesRegex(RankFailure, "cannot be built out of seg"):
            three("load", self.folder / "saved4")

    def test_one_command_gives_what_the_three_give(self):
        moved, converted = self.whole("moved3"), self.whole("saved3")
        for table in IDS:
            self.assertEqual(residents_of(moved, table), residents_of(converted, table))
            # Free rows may differ, since TorchRec draws them afresh. Misses read a shard's last.
            new, old = (state["model"].pop(weight_key(table)) for state in (moved, converted))
            height = -(-len(new) // 3)
            misses = [height - 1, 2 * height - 1, -1]
            self.assertEqual(new[misses].tolist(), old[misses].tolist())
        self.assertEqual(leaves(moved), leaves(converted))
        files = sorted(path.name for path in (self.folder / "moved3").iterdir())
        self.assertEqual(files, [".metadata", *self.moved["files"]])
        summary = [self.moved[key] for key in ("output", "saved_world_size", "world_size")]
        self.assertEqual(summary, ["torch", 4, 3])
        self.assertEqual(self.moved["carried"], self.imported["carried"])
        dropped = {t["name"]: t["dropped_residents"] for t in self.moved["tables"]}
        self.assertEqual({name: count for name, count in dropped.items() if count}, {"city": 4})
        (warning,) = (each for each in self.moved["warnings"] if each.endswith(": 4"))
        self.assertIn("lose their embedding", warning)
        self.assertNotIn("afresh", "".join(self.moved["warnings"]))

    def test_the_unsharded_model_loads_the_serving_file(self):
        result = self.shardsim("reshard", "saved4", "--to", self.scenario, "--serving", "served")
        self.assertEqual(result["left_out"], ["dense", "note", "optim"])
        state = load_file(self.folder / "served")
        self.assertEqual(result["tensors"], len(state))
        model = shop(torch.device("cpu")).eval()
        model.load_state_dict(state, strict=True)
        for key, loaded in model.state_dict().items():
            if not any(f"sparse.{table}." in key for table in IDS):
                self.assertEqual(leaves(loaded), leaves(self.before["model"][key]), key)
        for table, ids in IDS.items():
            trained = residents_of(self.before, table)
            output, _ = model.sparse[table](harness.jagged({table: [[n] for n in [*ids, 99]]}))
            *found, missed = (output[table].values() if table == "user" else output[table]).tolist()
            self.assertEqual(found, [trained[raw][0] for raw in ids])
            weights = self.before["model"][weight_key(table)]
            self.assertEqual(missed, weights[-(-len(weights) // 4) - 1].tolist())

    def test_residents_are_found_and_train_on(self):
        three = self.ranks(3)
        three("build", shop, self.plan(3), 2)
        three("load", self.folder / "moved3")
        three("save", self.folder / "loaded3")
        loaded = whole(self.folder / "loaded3")
        before = {table: residents_of(self.before, table) for table in IDS}
        kept = {table: residents_of(loaded, table) for table in IDS}
        for table, ids in IDS.items():
            self.assertCountEqual(before[table], ids)
            self.assertEqual(len({tuple(each[0]) for each in before[table].values()}), len(ids))
            self.assertEqual(kept[table], {raw: before[table][raw] for raw in kept[table]})
        self.assertEqual([len(IDS[table]) - len(kept[table]) for table in IDS], [0, 0, 4])
        dropped = before["city"].keys() - kept["city"].keys()
        self.assertEqual({before["city"][raw][2][0] for raw in dropped}, {4})  # The least seen.

        def is_kept(path):
            return not any(f"sparse.{table}." in str(path) for table in IDS)

        was, now = leaves(self.before), leaves(loaded)
        self.assertEqual(was.keys(), now.keys())
        for path in filter(is_kept, was):
            self.assertEqual(was[path], now[path], path)

        batch = one_each({table: list(each) for table, each in kept.items()})
        for training in (False, True):
            found = three("step", batch, training)
            for table, each in kept.items():
                self.assertEqual(found["output", table], [saved[0] for saved in each.values()])
        three("save", self.folder / "trained3")
        trained = whole(self.folder / "trained3")
        for table, each in kept.items():
            after = residents_of(trained, table)
            # Every rank sent a gradient of 1. TorchRec averages them.
            for raw, (weights, momentum, _) in each.items():
                squares = np.array(momentum) + 1
                expected = weights - LEARNING_RATE / (np.sqrt(squares) + EPS)
                np.testing.assert_allclose(after[raw][1], squares, rtol=1e-6)
                np.testing.assert_allclose(after[raw][0], expected, atol=1e-6)

        # A new id takes a free slot, and disturbs nobody.
        three("step", one_each({"item": [4, 500, 999]}), True)
        three("save", self.folder / "grown3")
        grown = residents_of(whole(self.folder / "grown3"), "item")
        self.assertEqual(grown.keys() - kept["item"].keys(), {4, 500, 999})
        self.assertLessEqual(residents_of(trained, "item").items(), grown.items())

    def test_losses_are_counted(self):
        def counts(result, key):
            return {t["name"]: t[key] for t in result["tables"] if t["name"] in IDS}

        self.assertEqual(counts(self.imported, "residents"), {t: len(IDS[t]) for t in IDS})
        lost = {"item": 0, "user": 0, "city": 4}
        self.assertEqual(counts(self.resharded, "dropped_residents"), lost)
        self.assertEqual(counts(self.exported, "lost_residents"), lost)
        self.assertEqual(self.imported["warnings"], [])
        self.assertRegex("".join(self.exported["warnings"]), '^table "city": .*: 4$')

    def test_misses_read_the_rows_that_they_read_before(self):
        old, new = (s["model"][weight_key("item")] for s in (self.before, self.whole("saved3")))
        # Ids 0, 334 and 668 were on ranks 0, 1 and 2, whose shards had 26 rows.
        self.assertEqual(new[[33, 67, 100]].tolist(), old[[25, 51, 77]].tolist())

    def whole(self, name):
        return whole(self.folder / name)

    def test_there_and_back_changes_only_the_reserved_entries_statistics(self):
        checkpoint_to_torchrec(self.folder / "ours", self.folder / "back")
        was, now = leaves(self.before), leaves(self.whole("back"))
        self.assertEqual(was.keys(), now.keys())
        for path in was:
            if str(path[-1]).endswith(("_mch_counts", "_mch_last_access_iter")):
                differing = np.count_nonzero(np.array(was[path][2]) != np.array(now[path][2]))
                self.assertEqual(differing, 4, path)
            else:
                self.assertEqual(was[path], now[path], path)

    def test_shardsim_trains_on_from_it(self):
        self.shardsim("run", self.scenario, "--world", 4, *PLAN, "--load", "ours")

    def test_shards_that_torchrec_merged_are_packed(self):
        checkpoint(self.folder / "merged", self.merge(self.before))
        scenario = self.folder / "item.toml"
        shardsim.from_torchrec(Shop(item=shop().sparse["item"]), world_size=1).write(scenario)
        checkpoint_from_torchrec(self.folder / "merged", scenario, self.folder / "merged-ours")
        self.shardsim("run", scenario, "--load", "merged-ours")
        checkpoint_to_torchrec(self.folder / "merged-ours", self.folder / "merged-back")
        back = self.whole("merged-back")
        self.assertEqual(residents_of(back, "item"), residents_of(self.before, "item"))

    @staticmethod
    def merge(state):
        """What one rank holds after loading four shards: residents between the free rows."""
        model = {key: each for key, each in state["model"].items() if "sparse.item." in key}
        key = weight_key("item")
        return {"model": model, "optim": {"state": {key: state["optim"]["state"][key]}}}

    def test_tables_of_one_name_and_keys_nested_in_any_way_are_told_apart(self):
        def tables():
            return fuse(collection(bag("t", 5)), torchrec.optim.RowWiseAdagrad)

        scenario = self.folder / "alike.toml"
        shardsim.from_torchrec(Shop(a=tables(), b=tables())).write(scenario)
        keys = [f"sparse.{module}.embedding_bags.t.weight" for module in "ab"]
        state = {key: torch.rand(5, WIDTH) for key in keys}
        state["moments"] = {key: {"t.momentum1": torch.rand(5)} for key in keys}
        checkpoint(self.folder / "alike", state)
        result = checkpoint_from_torchrec(self.folder / "alike", scenario, self.folder / "alike2")
        self.assertEqual((result["carried"], result["warnings"]), (0, []))
        self.shardsim("reshard", "alike2", "--to", scenario, "--out", "alike2")
        checkpoint_to_torchrec(self.folder / "alike2", self.folder / "alike3")
        self.assertEqual(leaves(self.whole("alike3")), leaves(state))

    def refuses(self, message, source="saved4", edit=("", "")):
        scenario = self.folder / "edited.toml"
        self.assertIn(edit[0], self.scenario.read_text())
        scenario.write_text(self.scenario.read_text().replace(*edit))
        before = set(self.folder.iterdir())
        with self.assertRaisesRegex(BridgeError, message):
            checkpoint_from_torchrec(self.folder / source, scenario, self.folder / "refused")
        self.assertEqual(set(self.folder.iterdir()), before)

    def test_another_models_scenario_is_refused(self):
        for message, edit in {
            "does not send it": ("input_hash_size = 1000", "input_hash_size = 2000"),
            "routes ids by hash": ("input_hash_size = 1000\n", ""),
            r"needs float32 \[100, 8\]": ("num_embeddings = 101", "num_embeddings = 100"),
            "not part of the scenario's sgd": ('"rowwise_adagrad"', '"sgd"'),
            "only part of the state of adam": ('"adagrad"', '"adam"'),
            "unlike mch with policy lru": ('"distance_lfu"', '"lru"'),
            "no key that ends in .embedding_bags.high": ('name = "tall"', 'name = "high"'),
            "is mch, but none": ("[tables.managed_collision]", "[tables.unread]"),
            "cannot read the scenario": ("[[tables]]", "[[tables"),
        }.items():
            with self.subTest(message):
                self.refuses(message, edit=edit)

    def test_damage_is_refused(self):
        def flip(path):
            weights = self.before["model"][weight_key("item")][30].numpy().tobytes()
            self.assertIn(weights, path.read_bytes())
            path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))

        for message, (name, harm) in {
            "was altered": ("__1_0.distcp", flip),
            "truncated": ("__2_0.distcp", lambda path: os.truncate(path, 5000)),
            "missing": ("__3_0.distcp", os.unlink),
            "not a checkpoint's index": (".metadata", lambda path: os.truncate(path, 900)),
            "which no index has": (".metadata", lambda path: path.write_bytes(pickle.dumps(len))),
            "it has no .metadata": (".metadata", os.unlink),
        }.items():
            with self.subTest(message):
                shutil.copytree(self.folder / "saved4", self.folder / "harmed", dirs_exist_ok=True)
                harm(self.folder / "harmed" / name)
                self.refuses(message, "harmed")

    def test_ids_routed_by_hash_are_not_exported(self):
        self.reshard("hashed", 3, "--set", "tables.item.managed_collision.input_hash_size=0")
        with self.assertRaisesRegex(BridgeError, "routed by hash"):
            checkpoint_to_torchrec(self.folder / "hashed", self.folder / "refused")

    def command(self, *arguments):
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(io.StringIO()) as output,
            mock.patch("sys.argv", ["shardsim", *arguments, "--json"]),
        ):
            return main(), json.loads(output.getvalue())

    def test_the_commands_answer_in_json_and_write_over_nothing(self):
        status, result = self.command("to-torchrec", "ours3", "--out", "new")
        self.assertEqual((status, result), (0, {"format": 1, "ok": True} | self.exported))
        for cause, arguments in {
            "will not write over": ["to-torchrec", "ours", "--out", "saved4"],
            "is no shardsim checkpoint": ["to-torchrec", "saved4", "--out", "x"],
            "knows its keys": ["to-torchrec", "ours", "--out", "x", "--module", "item=a.b"],
            "step count": ["from-torchrec", "saved4", "--scenario=x", "--out=x", "--step=-1"],
        }.items():
            status, result = self.command(*arguments)
            self.assertEqual((status, result["ok"]), (2, False))
            self.assertIn(cause, result["error"]["cause"])


def checkpoint(folder, state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def gridded():
    return Shop(plain=fuse(collection(bag("grid", 7)), torchrec.optim.RowWiseAdagrad))


def managed(device=META):
    table = with_mch(bag("item", 40), LFU_EvictionPolicy(), device, input_hash_size=60)
    return Shop(item=fuse(table, torch.optim.Adagrad))


def multi_probe():
    return Shop(item=fuse(with_mpzch(sequence("item", 240)), torch.optim.Adagrad))


class OtherCheckpoints(BridgeTest):
    def test_row_wise_state_follows_its_rows_from_a_grid_to_one_block(self):
        shardsim.from_torchrec(gridded(), world_size=4, local_world_size=2).write(
            self.folder / "grid.toml"
        )
        grid = ["--set", "tables.grid.sharding_types=['grid_shard']"]
        grid += ["--set", "tables.grid.min_partition=4"]
        four = self.ranks(4, 2)
        four("build", gridded, self.shardsim("plan", "grid.toml", *grid))
        four("step", {"plain": {"grid": [[0], [5], [5], [6], [6], [6]]}}, True)
        four("save", self.folder / "grid")
        checkpoint_from_torchrec(self.folder / "grid", self.folder / "grid.toml", self.folder / "g")
        self.shardsim("reshard", "g", "--to", "grid.toml", "--world", 1, "--out", "g")
        checkpoint_to_torchrec(self.folder / "g", self.folder / "block")
        state = whole(self.folder / "block")["optim"]["state"]
        momentum = state["sparse.plain.embedding_bags.grid.weight"]["grid.momentum1"]
        self.assertEqual(momentum.tolist(), [1, 0, 0, 0, 0, 4, 9])

    def saved_twice(self, name, *request):
        """Saves one job in the default way and by `request`. Returns a conversion of the second."""
        scenario, usual, other = (self.folder / f"{name}{end}" for end in (".toml", "-usual", ""))
        shardsim.from_torchrec(managed(), world_size=3).write(scenario)
        three = self.ranks(3)
        three("build", managed, self.shardsim("plan", scenario))
        three("step", one_each({"item": range(0, 60, 7)}), True)
        three("save", usual)
        three(request[0], other, *request[1:])
        for source in (usual, other):
            checkpoint_from_torchrec(source, scenario, f"{source}-ours")
            checkpoint_to_torchrec(f"{source}-ours", f"{source}-back")
        self.assertEqual(leaves(whole(f"{other}-back")), leaves(whole(f"{usual}-back")))
        return functools.partial(checkpoint_from_torchrec, other, scenario, self.folder / "refused")

    def test_a_checkpoint_saved_without_collectives_is_read(self):
        convert = self.saved_twice("local", "save", False)
        (self.folder / "local/__2.metadata").unlink()
        with self.assertRaisesRegex(BridgeError, '__2.metadata": it is missing'):
            convert()

    def test_ranks_that_saved_different_values_are_refused(self):
        shardsim.from_torchrec(managed()).write(self.folder / "own.toml")
        two = self.ranks(2)
        two("build", managed, self.shardsim("plan", "own.toml"))
        two("disagree")
        two("save", self.folder / "own", False)
        with self.assertRaisesRegex(BridgeError, 'different values of "model.scale"'):
            checkpoint_from_torchrec(
                self.folder / "own", self.folder / "own.toml", self.folder / "o"
            )

    def test_a_checkpoint_in_the_safetensors_format_is_read(self):
        convert = self.saved_twice("safe", "save_as_safetensors")
        shard = self.folder / "safe/__1_0.distcp"
        os.truncate(shard, shard.stat().st_size - 1)
        with self.assertRaisesRegex(BridgeError, "it is truncated"):
            convert()

    def test_an_unsafe_torch_opens_no_checkpoint(self):
        with (
            mock.patch.object(torch, "__version__", "2.9.1+cpu"),
            self.assertRaisesRegex(shardsim.UnavailableError, r"torch 2\.9\.1.* 2\.10 or later"),
        ):
            checkpoint_from_torchrec(self.folder, "model.toml", self.folder / "refused")

    def recorded(self, model, name, *more):
        """Trains in shardsim. Returns the last step's ids and their final weights."""
        shardsim.from_torchrec(model, world_size=2, batch_size=4).write(self.folder / name)
        self.shardsim("run", name, "--save", f"{name}-ours", "--record", f"{name}.json", *more)
        record = json.loads((self.folder / f"{name}.json").read_text())
        lookup = record["steps"][-1]["ranks"][0]["lookups"][0]
        ids = [int(each) for each in np.hstack([np.array(b, object) for b in lookup["ids"]])]
        rows = np.hstack([np.array(each, object) for each in lookup["remapped"]]).tolist()
        final = [record["tables"][0]["rows"][str(row)]["final"] for row in rows]
        self.assertGreater(len(set(rows)), 4)
        return [(raw + 2**63) % 2**64 - 2**63 for raw in ids], np.float32(final).tolist()

    def test_torchrec_loads_what_shardsim_trained(self):
        ids, expected = self.recorded(managed(), "mch.toml")
        out = self.folder / "mch"
        checkpoint_to_torchrec(self.folder / "mch.toml-ours", out, {"": "sparse.item"})
        two = self.ranks(2)
        two("build", managed, self.shardsim("plan", "mch.toml"))
        two("load_tables", out)
        self.assertEqual(two("step", one_each({"item": ids}), False)["output", "item"], expected)

        self.shardsim(
            "reshard", "mch.toml-ours", "--to", "mch.toml", "--serving", "mch.safetensors"
        )
        model = torch.nn.ModuleDict({"sparse": managed(torch.device("cpu")).sparse}).eval()
        model.load_state_dict(load_file(self.folder / "mch.safetensors"), strict=True)
        output, _ = model.sparse["item"](harness.jagged(one_each({"item": ids})["item"]))
        self.assertEqual(output["item"].tolist(), expected)

    def test_a_sparse_table_is_refused_until_it_is_written_whole(self):
        shardsim.from_torchrec(Shop(a=collection(bag("a", 999)))).write(self.folder / "a.toml")
        self.shardsim("run", "a.toml", "--set", "tables.a.storage=sparse", "--save", "a")
        with self.assertRaisesRegex(BridgeError, "without its untouched rows"):
            checkpoint_to_torchrec(self.folder / "a", self.folder / "a2")
        for world in (1, 2):
            self.shardsim("reshard", "a", "--to", "a.toml", "--world", world, "--out", "a")
        checkpoint_to_torchrec(self.folder / "a", self.folder / "a2")
        (weights,) = whole(self.folder / "a2")["model"].values()
        self.assertTrue(weights.any(dim=1).all())

    def test_torchrec_finds_mpzch_residents(self):
        """Unsharded and only reading, which is all that FBGEMM can do without a GPU."""
        cpu = torch.device("cpu")
        model = with_mpzch(sequence("item", 240), cpu).eval()
        ids, expected = self.recorded(model, "mp.toml", "--set", "tables.item.id_range=40")
        checkpoint_to_torchrec(self.folder / "mp.toml-ours", self.folder / "mp", {"": ""})
        dcp.load({"model": model.state_dict()}, checkpoint_id=self.folder / "mp", no_dist=True)
        served = copy.deepcopy(model)
        served._managed_collision_collection._managed_collision_modules.item.reset_inference_mode()
        output, _ = served(harness.jagged({"item": [ids]}))
        self.assertEqual(output["item"].values().tolist(), expected)

        checkpoint(self.folder / "mp1", model.state_dict())
        checkpoint_from_torchrec(self.folder / "mp1", self.folder / "mp.toml", self.folder / "mp2")
        self.shardsim("run", "mp.toml", "--world", 3, "--load", "mp2")
        self.shardsim("reshard", "mp2", "--to", "mp.toml", "--world", 3, "--out", "mp2")
        checkpoint_to_torchrec(self.folder / "mp2", self.folder / "mp3")
        self.assertEqual(leaves(whole(self.folder / "mp3")), leaves(model.state_dict()))

    def test_sharded_mpzch_saves_what_it_loaded(self):
        ids, expected = self.recorded(multi_probe(), "zch.toml", "--set", "tables.item.id_range=40")
        first, second, third, fourth = (self.folder / f"zch{index}" for index in range(4))
        checkpoint_to_torchrec(self.folder / "zch.toml-ours", first, {"": "sparse.item"})
        three = self.ranks(3)
        three("build", multi_probe, self.shardsim("plan", "zch.toml", "--world", 3))
        three("load_tables", first)
        three("save", second)
        (table,) = checkpoint_from_torchrec(second, self.folder / "zch.toml", third)["tables"]
        self.assertGreater(table["residents"], 4)
        checkpoint_to_torchrec(third, fourth)
        self.assertLessEqual(leaves(whole(first)).items(), leaves(whole(fourth)).items())

        self.shardsim("reshard", second, "--to", "zch.toml", "--serving", "zch.safetensors")
        model = Shop(item=with_mpzch(sequence("item", 240), torch.device("cpu"))).eval()
        model.load_state_dict(load_file(self.folder / "zch.safetensors"), strict=True)
        served = model.sparse["item"]
        served._managed_collision_collection._managed_collision_modules.item.reset_inference_mode()
        output, _ = served(harness.jagged({"item": [ids]}))
        self.assertEqual(output["item"].values().tolist(), expected)

    def test_torchrecs_dlrm_has_the_keys_and_shapes_of_ours(self):
        names = ["cat_0", "cat_1"]
        rows = [[n % 2, *[n % 3] * 13, *[f"{n % 7:08x}"] * 26] for n in range(200)]
        lines = ["\t".join(map(str, row)) + "\n" for row in rows]
        (self.folder / "clicks.tsv").write_text("".join(lines))
        tables = torchrec.EmbeddingBagCollection([bag(name, 8) for name in names])
        model = DLRM_DCN(tables, 13, [4, WIDTH], [6, 5, 1], 2, 3)
        text = shardsim.from_torchrec(model).toml()
        text += '[data]\npath = "clicks.tsv"\n[model]\ntype = "dlrm_v2"\ndcn_num_layers = 2\n'
        text += "dcn_low_rank_dim = 3\ndense_arch_layer_sizes = [4, 8]\n"
        (self.folder / "dlrm.toml").write_text(text + "over_arch_layer_sizes = [6, 5, 1]\n")
        self.shardsim("train", "dlrm.toml", "--save", "dlrm-ours")
        checkpoint_to_torchrec(self.folder / "dlrm-ours", self.folder / "dlrm")
        model.load_state_dict(whole(self.folder / "dlrm")["model"], strict=True)

    def plain_state(self):
        """The state dict of an unsharded model, whose scenario is plain.toml."""
        model = Shop(a=collection(bag("a", 9), bag("b", 7), device=torch.device("cpu")))
        shardsim.from_torchrec(model).write(self.folder / "plain.toml")
        return dict(model.state_dict())

    def test_the_model_is_served_however_it_was_nested(self):
        state = self.plain_state()
        optimizer = {"state": {"head.0.weight": {"sum": torch.rand(3)}}}
        for name, saved, left_out in [
            ("flat", state | {"optim": optimizer, "epoch": 3}, ["epoch", "optim"]),
            ("deep", {"app": {"net": state, "o": optimizer}, "n": torch.ones(1)}, ["app.o", "n"]),
        ]:
            checkpoint(self.folder / name, saved)
            result = self.shardsim("reshard", name, "--to", "plain.toml", "--serving", "plain.st")
            self.assertEqual(result["left_out"], left_out)
            self.assertEqual(leaves(load_file(self.folder / "plain.st")), leaves(state))

    def test_what_one_file_cannot_hold_is_refused(self):
        state = self.plain_state()
        moved = {key: each for key, each in state.items() if ".b.weight" in key}
        for index, (message, saved) in enumerate(
            [
                ('in "x" and "y"', {"x": {k: state[k] for k in state.keys() - moved}, "y": moved}),
                ('hold "m.head._extra_state.n"', {"m": state | {"head._extra_state": {"n": 1}}}),
                ('hold "m.z"', {"m": state | {"z": torch.ones(1, dtype=torch.complex128)}}),
            ]
        ):
            source = self.folder / f"unservable{index}"
            checkpoint(source, saved)
            with self.subTest(message), self.assertRaisesRegex(BridgeError, message):
                weights = [k for k in DcpReader(source).entries if "embedding_bags" in k]
                write_serving_file(source, weights, self.folder / "unservable")

    def test_a_refused_or_dry_reshard_leaves_nothing(self):
        checkpoint(self.folder / "plain", self.plain_state())
        before = set(self.folder.rglob("*"))
        words = ["reshard", "plain", "--to", "plain.toml", "--world", 3]
        here = {"cwd": self.folder, "TMPDIR": str(self.folder)}
        status, result = run_shardsim(*words, "--dry-run", **here)
        self.assertEqual((status, result["dry_run"], result["files"]), (0, True, []))
        wider = ["--set", "tables.a.num_embeddings=10", "--out", "new/out"]
        status, result = run_shardsim(*words, *wider, **here)
        self.assertEqual(status, 2)
        self.assertIn("needs float32 [10, 8]", result["error"]["message"])
        self.assertEqual(set(self.folder.rglob("*")), before)


class Manual(BridgeTest):
    def test_the_walk_through_works_as_written(self):
        page = (ROOT / "docs/torchrec-bridge.md").read_text()
        commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
        here = self.folder / "walk"
        here.mkdir()
        (here / "shardsim").symlink_to(PROGRAM)
        (here / "python").symlink_to(ROOT / "python")
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-e", "-c", commands],
            cwd=here,
            env=os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        losses = [float(each) for each in re.findall(r"^loss \w+: (.*)$", done.stdout, re.M)]
        untrained, saved, loaded, trained = losses
        self.assertEqual(loaded, saved)
        self.assertTrue(trained < saved < untrained, losses)
        self.assertTrue((here / "model.safetensors").is_file())

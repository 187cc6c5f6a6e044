"""The parts of the TorchRec target that need no torch. `ci/peers` tests the rest."""

import ast
import json
import math
import subprocess
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

from shardsim.calls import Name, evaluate, source
from shardsim.protocol import Declined
from shardsim.torchrec_model import collections_of
from shardsim.torchrec_target import support
from shardsim.torchrec_target.factory import find_factory, use_plan, use_sharders
from shardsim.torchrec_target.recipe import Recipe
from shardsim.torchrec_target.script import write_script
from shardsim.torchrec_target.target import Target

HOSTILE = 'a"\'\\\nimport os  # """ {x} \u2028\r'


def table(name, sharding_type="table_wise", optimizer="sgd", **keys):
    settings = dict.fromkeys(["weight_decay", "max_gradient", "max_norm", "eps"], 0)
    return {
        "name": name,
        "num_embeddings": 3,
        "embedding_dim": 4,
        "feature_names": [name],
        "pooling": "sum",
        "weighted": False,
        "data_type": "fp32",
        "use_index_dedup": False,
        "optimizer": settings | {"type": optimizer, "learning_rate": 0.5},
        "sharding_type": sharding_type,
        "compute_kernel": "fused",
        "shards": [{"rank": 0, "offsets": [0, 0], "sizes": [3, 4]}],
    } | keys


def case(*tables, needs=()):
    return {
        "world_size": 1,
        "local_world_size": 1,
        "needs": needs,
        "qcomms": {"forward_precision": "fp32", "backward_precision": "fp32"},
        "tables": tables,
        "lookups": [{"table": t["name"], "feature": f} for t in tables for f in t["feature_names"]],
        "load": {t["name"]: {"rows": [1, 2], "weights": [[1.25] * 4, [2.75] * 4]} for t in tables},
    }


def script(name, check="reference-forward", tensor="output"):
    features = [{"name": name, "ids": [[1]]}]
    ranks = [{"batch_size": 1, "features": features, "gradients": [[[1.0] * 4]]}]
    finding = {"check": check, "message": f"table {name}", "table": name, "feature": name}
    if tensor:
        finding["element"] = {"tensor": tensor, "rank": 0, "row": 0, "low": 1.25, "high": 1.5}
    recipe = Recipe(case(table(name)), "cpu", None)
    return write_script(recipe, [{"training": True, "ranks": ranks}], finding, "1.0")


class Calls(unittest.TestCase):
    def test_source_means_what_evaluation_does(self):
        items = [HOSTILE, (1,), -math.inf, {(1, "a"): [[0.1] * 40] * 3}, Name(None, "x.real")]
        call = Name("builtins", "dict")(items=items, n=Name("builtins", "len")(items))
        self.assertEqual(eval(source(call), {"x": 7}), evaluate(call, x=7))
        self.assertEqual(evaluate(call, x=7)["n"], 5)
        self.assertLessEqual(max(map(len, source(call).split("\n"))), 100)


class Scripts(unittest.TestCase):
    def test_names_stay_text(self):
        def shape(text):
            return [type(node) for node in ast.walk(ast.parse(text))]

        for tensor in ("output", "weight", "momentum1", "position_weights", "remapped"):
            self.assertEqual(
                shape(script(HOSTILE, tensor=tensor)), shape(script("a", tensor=tensor))
            )

    def test_one_has_only_the_rows_and_helpers_that_it_uses(self):
        text = script("a")
        self.assertIn("{1: [1.25, 1.25, 1.25, 1.25]}", text)
        self.assertIn("def local_shards(", text)
        self.assertIn("if not 1.25 <= actual <= 1.5:", text)
        for unused in ("shardsim", "def train(", "ManagedCollision"):
            self.assertNotIn(unused, text)

    def test_none_is_written_that_could_not_fail(self):
        self.assertIn("train(results", script("a", "no-deadlock", None))
        with self.assertRaises(Declined):
            script("a", "exact-cover", None)


class Model(unittest.TestCase):
    def test_outputs_are_named_within_their_own_collection(self):
        shared = {"feature_names": ["f"]}
        tables = [table("a", **shared), table("b", **shared), table("c", **shared, weighted=True)]
        recipe = Recipe(case(*tables), "cpu", None)
        self.assertEqual(
            [recipe.output_key(*lookup) for lookup in recipe.lookups],
            [("pooled", "f@a"), ("pooled", "f@b"), ("pooled_weighted", "f")],
        )

    def test_there_is_a_module_for_each_collection_and_kind(self):
        tables = [
            table("a", collection="x.y"),
            table("b", collection="x_y"),
            table("c", collection="x.y"),
            table("d", collection="x.y", weighted=True),
            table("e", collection=None),
        ]
        modules = {c.name: [t["name"] for t in c.tables] for c in collections_of(tables)}
        self.assertEqual(list(modules.values()), [["a", "c"], ["b"], ["d"], ["e"]])
        self.assertTrue(all(name.isidentifier() for name in modules))

    def test_a_late_mean_brings_the_epsilon_to_its_collection_alone(self):
        tables = [table("a", pooling="mean"), table("b"), table("c", weighted=True)]
        for kind, expected in (("row_wise", ["a", "b"]), ("table_wise", [])):
            types = dict.fromkeys("abc", kind)
            self.assertEqual(
                list(support.table_differences(collections_of(tables), types)), expected
            )

    def test_what_needs_cuda_is_declined_on_the_cpu_alone(self):
        managed = case(table("a", "row_wise", "rowwise_adagrad", managed_collision={"kind": "mch"}))
        merged = case(table("a"), table("b", pooling="mean"), needs=["variable_batch"])
        for each in (managed, merged):
            collections = collections_of(each["tables"])
            self.assertIn("needs CUDA", next(support.obstacles(each, collections, "cpu")))
            self.assertEqual(list(support.obstacles(each, collections, "cuda")), [])


class Factories(unittest.TestCase):
    def test_a_sharder_that_is_never_called_is_an_error(self):
        used, spare, shadowed = (SimpleNamespace(module_type=kind) for kind in (int, str, int))
        sharders = [SimpleNamespace(module_type=int, is_stock=True)]
        for own in ([used, spare], [shadowed, used]):
            with self.assertRaisesRegex(TypeError, "never called"):
                use_sharders(own, {"pooled": 7}, sharders, {})
        use_sharders([used], {"pooled": 7}, sharders, {})
        self.assertEqual(sharders, [used])

    def test_a_plan_entry_that_is_not_used_is_an_error(self):
        for message, own in {
            "no table of the scenario": {"m": {"a": 1, "typo": 1}},
            "two tables called 'a'": {"m": {"a": 1}, "n": {"a": 2}},
        }.items():
            with self.assertRaisesRegex(ValueError, message):
                use_plan(SimpleNamespace(plan=own), SimpleNamespace(plan={"p": {"a": 0}}), None)


class WithoutTorch(unittest.TestCase):
    def test_the_target_names_an_old_torchrec(self):
        old = {"torch": SimpleNamespace(), "torchrec": SimpleNamespace(__version__="0.8.0")}
        with (
            mock.patch.dict(sys.modules, old),
            mock.patch.dict("os.environ"),
            self.assertRaises(Declined) as caught,
        ):
            Target("shardsim").answer({"type": "hello"})
        self.assertRegex(caught.exception.answer["reason"], r"torchrec 0\.8\.0.* 1\.5 or later")

    def test_importing_the_package_does_not_import_it(self):
        program = "import sys; sys.modules['torch'] = None; import shardsim.torchrec_target.target"
        subprocess.run([sys.executable, "-B", "-c", program], check=True)

    def test_the_target_says_how_to_get_it(self):
        done = subprocess.run(
            [sys.executable, "-B", "-S", "-m", "shardsim.torchrec_target", "shardsim"],
            input='{"type": "hello", "protocol": 1}\n',
            capture_output=True,
            text=True,
            check=True,
        )
        answer = json.loads(done.stdout)
        self.assertEqual(answer["type"], "unavailable")
        self.assertIn("SHARDSIM_PYTHON", answer["reason"])

    def test_a_bad_factory_is_refused_with_its_cause(self):
        for text, cause in (
            ("json", "module:function"),
            ("a;b:c", "module:function"),
            ("no_such_module:make", "PYTHONPATH"),
            ("json:absent", "has no attribute"),
            ("json:loads", "too many positional"),
        ):
            with self.assertRaises(Declined) as caught:
                find_factory(text)
            self.assertIn(cause, caught.exception.answer["message"])
        self.assertEqual(find_factory("operator:add"), Name("operator", "add"))

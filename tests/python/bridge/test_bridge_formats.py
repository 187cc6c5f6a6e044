"""The parts of the TorchRec bridge that need no torch. `ci/peers` tests the rest."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from shardsim import BridgeError, ImportedScenario, UnavailableError, from_torchrec
from shardsim.bridge import carried, residents
from shardsim.bridge import native_format as native
from shardsim.bridge.atomic import new_directory
from shardsim.bridge.scenario_file import read_tables
from shardsim.traits import OPTIMIZERS, SHARDING_TYPES

HOSTILE = "a\"'\\\n[[tables]] # \u2028\r\x7f\x01 é 😀"
EMPTY = residents.NO_MCH_ID


class InFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def shardsim(self, *arguments, status=0):
        command = [Path(os.environ["SHARDSIM"]).absolute(), *map(str, arguments), "--json"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stdout)
        return json.loads(done.stdout)

    def save(self, *tables):
        sizes = {"num_embeddings": 40, "embedding_dim": 4}
        scenario = {"world_size": 3, "tables": [sizes | t for t in tables]}
        ImportedScenario(scenario).write(self.folder / "model.toml")
        self.shardsim("run", "model.toml", "--save", "saved")
        return native.NativeCheckpoint(self.folder / "saved")


class Scenarios(InFolder):
    def test_importing_the_package_imports_neither_torch_nor_numpy(self):
        code = "import shardsim, sys; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
        self.assertEqual(subprocess.run([sys.executable, "-c", code], check=False).returncode, 0)

    def test_names_stay_text(self):
        scenario = {"seed": 3, "tables": [{"name": HOSTILE, "optimizer": {"eps": 1e-8}}]}
        self.assertEqual(tomllib.loads(ImportedScenario(scenario).toml()), scenario)

    def test_what_an_import_assumed_is_part_of_the_scenario(self):
        imported = ImportedScenario({"tables": [{"name": "a", "num_embeddings": 9}]})
        imported.scenario["tables"][0]["embedding_dim"] = 4
        imported.assumed[HOSTILE] = imported.dropped["a.b"] = HOSTILE
        imported.write(self.folder / "model.toml")
        stored = tomllib.loads(imported.toml())
        self.assertEqual(stored["assumed"], {HOSTILE: HOSTILE})
        self.assertEqual(stored["dropped"], {"a.b": HOSTILE})
        self.shardsim("plan", "model.toml")

    def test_a_missing_library_is_named_with_the_command_that_installs_it(self):
        self.save({"name": "a"})
        imported = ImportedScenario({"tables": []})
        before = set(self.folder.rglob("*"))
        for package, use in {
            "tomli-w": lambda: imported.write(self.folder / "new.toml"),
            "xxhash": lambda: native.NativeCheckpoint(self.folder / "saved"),
        }.items():
            with (
                mock.patch.dict(sys.modules, {package.replace("-", "_"): None}),
                self.assertRaisesRegex(UnavailableError, f"-m pip install {package}"),
            ):
                use()
        self.assertEqual(set(self.folder.rglob("*")), before)

    def test_the_traits_have_all_that_the_program_knows(self):
        self.save({"name": "a"})
        for key, traits in {"optimizer.type": OPTIMIZERS, "sharding_type": SHARDING_TYPES}.items():
            result = self.shardsim("plan", "model.toml", "--set", f"tables.a.{key}=?", status=2)
            choices = result["error"]["remedy"].removeprefix("Choose from: ").removesuffix(".")
            self.assertCountEqual(traits, choices.split(", "), "see python/shardsim/traits.py")

    def test_an_old_torchrec_is_named(self):
        model = SimpleNamespace(named_children=list, parameters=lambda recurse: [])
        for version, cause in [("1.4.0+cu128", r"1\.4\.0.* 1\.5 or"), ("1.10.0", "has no Emb")]:
            with (
                mock.patch.dict(sys.modules, torchrec=SimpleNamespace(__version__=version)),
                self.assertRaisesRegex(BridgeError, cause),
            ):
                from_torchrec(model)

    def test_tables_are_described_as_the_program_describes_them(self):
        spellings = ["EmbOptimType.EXACT_ROWWISE_ADAGRAD", "LARS_SGD", *OPTIMIZERS]
        saved = self.save(
            *({"name": f"t{n}", "optimizer": {"type": each}} for n, each in enumerate(spellings)),
            {"name": HOSTILE, "pooling": "NONE", "data_type": "DataType.FP16"},
            {"name": "mch", "managed_collision": {"mch_size": 6}},
            {"name": "mpzch", "managed_collision": {"kind": "mpzch"}},
            {"name": "fp", "feature_names": ["f", "t0"], "feature_processor": {"max_length": 5}},
        )
        tables = read_tables(self.folder / "model.toml")
        for table, entry in zip(tables, saved.manifest["tables"], strict=True):
            self.assertEqual(table.identity(), entry["identity"])
            for field, per_row in OPTIMIZERS[table.optimizer].state.items():
                key = native.field_key(table.name, table.identity(), field)
                self.assertEqual(saved.read(entry["files"][0], key).ndim, 1 if per_row else 2)
        for output in tables[-1].outputs.values():
            self.assertTrue(saved.has(saved.first_file, native.POSITION_WEIGHTS + output))


class Files(InFolder):
    def test_what_python_writes_survives_reshard(self):
        saved = self.save({"name": HOSTILE, "sharding_type": "row_wise"})
        data = bytes(range(256)) * 1025 + b"odd"  # More than one block of checksums.
        with new_directory(self.folder / "copy") as draft:
            files = {}
            for name in saved.manifest["files"]:
                arrays = {key: saved.read(name, key) for key in saved.keys(name)}
                arrays |= {"extra": carried.pack(data), "scalar": np.float32(7)}
                tensors = {
                    key: native.ready("I64" if each.dtype == np.int64 else "F32", each)
                    for key, each in arrays.items()
                }
                files[name] = native.write_tensors(draft / name, tensors)
            changes = {"files": files, "tensors": ["extra", "scalar"]}
            native.write_manifest(draft, saved.manifest | changes)
        self.shardsim("reshard", "copy", "--to", "model.toml", "--world", 1, "--out", "one")
        one = native.NativeCheckpoint(self.folder / "one")
        self.assertEqual(carried.unpack(one.read(one.first_file, "extra")), data)
        self.assertEqual(one.read(one.first_file, "scalar").tolist(), 7)
        key = f"embedding_bags.{HOSTILE}.weight"
        shards = [saved.read(name, key) for name in saved.manifest["tables"][0]["files"]]
        np.testing.assert_array_equal(one.read(one.first_file, key), np.concatenate(shards))

    def test_damage_is_refused(self):
        shard = self.save({"name": "a", "sharding_type": "row_wise"}).first_file
        for message, name, harm in [
            ("was altered", shard, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
            ("was saved with", shard, lambda data: data[:-1]),
            ("is missing", shard, None),
            ("its checksum", "manifest.json", lambda data: data.replace(b"sgd", b"adam")),
            ("not JSON", "manifest.json", lambda data: data[:50]),
            ("not the manifest", "manifest.json", lambda data: b"[]"),
            ("has no manifest.json", "manifest.json", None),
        ]:
            path = self.folder / "saved" / name
            intact = path.read_bytes()
            path.write_bytes(harm(intact)) if harm else path.unlink()
            with self.subTest(message), self.assertRaisesRegex(BridgeError, message):
                native.NativeCheckpoint(self.folder / "saved")
            path.write_bytes(intact)

    def test_a_failed_conversion_leaves_nothing(self):
        with self.assertRaises(ZeroDivisionError), new_directory(self.folder / "out") as draft:
            (draft / "half").write_text("written")
            raise ZeroDivisionError
        self.assertEqual(list(self.folder.iterdir()), [])


class Residents(InFolder):
    def test_routing_agrees_with_the_programs(self):
        collision = {"input_hash_size": 50}
        table = {"name": "a", "sharding_type": "row_wise", "id_range": 90}
        saved = self.save(table | {"managed_collision": collision})
        for shard, name in enumerate(saved.manifest["tables"][0]["files"]):
            ids = saved.read(name, f"{native.COLLISION_MODULES}a.{residents.IDS}")
            self.assertEqual(set(residents.shard_of(ids, 50, 3)), {shard})
        self.assertEqual(residents.shard_of([-1, 16, 17, 50, 52], 50, 3).tolist(), [0, 0, 1, 2, 1])

    @staticmethod
    def buffers(ids, rows, counts=(3, 4, 0, 0, 0)):
        names = [residents.IDS, residents.ROWS, residents.COUNTS]
        return dict(zip(names, map(np.array, [ids + [EMPTY] * 3, rows, counts]), strict=True))

    def test_scattered_residents_move_to_the_highest_rows(self):
        listed, order = residents.list_mch(self.buffers([-8, 5], [12, 10, 11, 13, 14]), 10, 9)
        self.assertEqual(order.tolist(), [1, 3, 0, 2, 4])
        filled = residents.fill_mch(listed, 10, 5)
        self.assertEqual(filled[residents.IDS].tolist(), [-8, 5, EMPTY, EMPTY, EMPTY])
        self.assertEqual(filled[residents.ROWS].tolist(), [13, 12, 10, 11, 14])
        self.assertEqual(filled[residents.COUNTS].tolist(), [3, 4, 0, 0, 0])

    def test_impossible_states_are_refused(self):
        for buffers in [
            self.buffers([5, 5], [2, 3, 0, 1, 4]),
            self.buffers([4, 5], [2, 2, 0, 1, 4]),
            self.buffers([4, 5], [2, 4, 0, 1, 3]),
            self.buffers([4, 5], [2, 3, 0, 1, 4], [0, 1, 0, 0, 0]),
        ]:
            with self.subTest(buffers), self.assertRaises(ValueError):
                residents.list_mch(buffers, 0, 9)

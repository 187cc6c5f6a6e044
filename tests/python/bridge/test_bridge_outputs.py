"""What the Python side writes never takes the place of an input or of another writer's work."""

import fcntl
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

from command_case import CommandCase

from shardsim import BridgeError, ImportedScenario
from shardsim.bridge.atomic import locked, new_directory

TABLE = {"name": "a", "num_embeddings": 9, "embedding_dim": 4}
IMPORTED = ImportedScenario({"tables": [TABLE]})


class Scenarios(CommandCase):
    def test_no_file_of_a_checkpoint_is_replaced(self):
        IMPORTED.write(self.folder / "model.toml")
        self.shardsim("run", "model.toml", "--save", "ours")
        (self.folder / "link").symlink_to("ours")
        (self.folder / "theirs").mkdir()
        self.write("theirs/__0.metadata", "index")
        files = {path: path.read_bytes() for path in self.folder.glob("*/*")}
        for path in [*files, self.folder / "link/manifest.json", self.folder / "theirs/.metadata"]:
            with self.subTest(path), self.assertRaisesRegex(BridgeError, "of the checkpoint"):
                IMPORTED.write(path)
        self.assertEqual({path: path.read_bytes() for path in self.folder.glob("*/*")}, files)
        IMPORTED.write(self.folder / "ours/model.toml")
        self.shardsim("run", "ours/model.toml", "--load", "ours")

    def test_the_models_own_source_is_not_replaced(self):
        text = "import shardsim\nshardsim.ImportedScenario({'tables': []}).write(__file__)\n"
        script = self.folder / self.write("model.py", text)
        done = subprocess.run([sys.executable, "-B", script], capture_output=True, text=True)
        self.assertIn("part of the running program", done.stderr)
        self.assertEqual(script.read_text(), text)

    def test_simultaneous_writers_leave_one_whole_file(self):
        scenarios = [{"seed": seed, "tables": [TABLE] * seed} for seed in range(1, 40)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda s: ImportedScenario(s).write(self.folder / "m.toml"), scenarios))
        (written,) = self.folder.iterdir()
        self.assertIn(tomllib.loads(written.read_text()), scenarios)


class Directories(CommandCase):
    def test_the_second_of_two_conversions_is_refused(self):
        out = self.folder / "out"
        with self.assertRaisesRegex(BridgeError, "write over"), new_directory(out) as slow:
            (slow / "slow").touch()
            with new_directory(out) as quick:
                (quick / "quick").touch()
        self.assertEqual([path.name for path in self.folder.rglob("*")], ["out", "quick"])

    def test_a_folder_that_a_save_has_locked_is_left_to_it(self):
        out = self.folder / "out"
        out.mkdir()
        with (
            locked(out, fcntl.LOCK_EX),
            self.assertRaisesRegex(BridgeError, "write over"),
            new_directory(out) as draft,
        ):
            (draft / "file").touch()
        self.assertEqual(list(self.folder.rglob("*")), [out])

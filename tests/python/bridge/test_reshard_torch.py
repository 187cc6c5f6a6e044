"""`reshard` of torch's checkpoints, where it must stop cleanly. tests/peers has the conversions."""

import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys

from command_case import PROGRAM
from small_model import MODEL, SmallModelCase

RESHARD = "reshard theirs --to model.toml"
OUTPUTS = ["--world 3 --out new/moved", "--dry-run", "--serving model.safetensors"]


class TorchFolderTest(SmallModelCase):
    def setUp(self):
        super().setUp()
        for name in ("theirs", "packages", "scratch"):
            (self.folder / name).mkdir()
        self.write("theirs/.metadata", "index")
        self.write("theirs/__0_0.distcp", "tensors")
        self.write("packages/numpy.py", "")
        self.write("packages/torch.py", "raise ModuleNotFoundError(\"No module named 'torch'\")")
        self.environment = {
            "SHARDSIM_PYTHON": sys.executable,
            "PYTHONPATH": str(self.folder / "packages"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(self.folder / "scratch"),
        }

    def everything(self):
        return set(self.folder.rglob("*")), self.files()

    def assert_stops(self, line, status, message, **environment):
        with self.subTest(line):
            before = self.everything()
            done = self.attempt(f"{line} --json", environment=self.environment | environment)
            self.assertEqual(done.returncode, status, done.stderr)
            self.assertRegex(" ".join(done.stderr.split()), message)
            kind = json.loads(done.stdout)["error"]["kind"]
            self.assertEqual(kind, {2: "input", 3: "environment"}[status])
            self.assertEqual(self.everything(), before)

    def start(self, line):
        process = subprocess.Popen(
            [PROGRAM, *shlex.split(line)],
            cwd=self.folder,
            env=os.environ | self.environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def start_converting(self, line):
        """The job is in its first step, which never ends, when this returns."""
        process = self.start(line)
        (self.folder / "started").read_text()
        return process

    def make_torch_hang(self):
        os.mkfifo(self.folder / "started")
        self.write(
            "packages/torch.py", "import time\nopen('started', 'w').close()\ntime.sleep(900)"
        )

    def test_a_python_that_will_not_do_is_named_with_the_remedy(self):
        for output in OUTPUTS:
            line = f"{RESHARD} {output}"
            self.assert_stops(line, 3, "No module named 'torch' Set SHARDSIM_PYTHON")
            self.assert_stops(line, 3, "absent.*Set SHARDSIM_PYTHON", SHARDSIM_PYTHON="./absent")
            self.assert_stops(line, 3, "Set SHARDSIM_PYTHON", SHARDSIM_PYTHON="echo")

    def test_a_manifest_of_the_users_or_a_missing_index_does_not_make_it_ours(self):
        self.write("theirs/manifest.json", "{}")
        (self.folder / "theirs/.metadata").unlink()
        self.assert_stops(f"{RESHARD} --dry-run", 3, "No module named 'torch'")

    def test_nothing_is_written_over(self):
        self.line("run model.toml --save ours")
        for out in ("theirs", "theirs/../theirs/", "ours", "."):
            self.assert_stops(f"{RESHARD} --out {out}", 2, "will not write over")
        self.assert_stops(f"{RESHARD} --out model.toml", 2, "model.toml")
        self.assert_stops(f"{RESHARD} --serving theirs/.metadata", 2, "an input of this run")
        self.assert_stops(f"{RESHARD} --serving theirs/new", 2, "folder of a checkpoint")
        self.assert_stops(f"{RESHARD} --serving model.toml", 2, "an input of this run")

    def test_a_serving_file_has_one_rank_and_no_folder(self):
        for flag in ("--world 2", "--out moved", "--dry-run"):
            self.assert_stops(f"{RESHARD} --serving model.safetensors {flag}", 2, "--serving")

    def test_a_plan_that_torchrec_could_not_load_is_refused(self):
        self.write("model.toml", MODEL + "managed_collision = true\n")
        line = f"{RESHARD} --world 3 --out moved"
        self.assert_stops(line, 3, "No module named 'torch'")
        whole = "--set tables.movie.sharding_type=table_wise"
        self.assert_stops(f"{line} {whole}", 2, '"movie" unless its rows are split over all 3')

    def test_it_waits_for_a_save_into_its_source_and_for_any_user_of_its_destination(self):
        (self.folder / "moved").mkdir()
        for name, mode in ("theirs", fcntl.LOCK_EX), ("moved", fcntl.LOCK_SH):
            descriptor = os.open(self.folder / name, os.O_RDONLY)
            fcntl.flock(descriptor, mode)
            process = self.start(f"{RESHARD} --out moved")
            self.assertIn("waiting for another job", process.stderr.readline())
            os.close(descriptor)
            self.assertIn("No module named 'torch'", process.stderr.read())

    def test_a_signal_leaves_nothing(self):
        self.make_torch_hang()
        before = self.everything()
        for output in OUTPUTS:
            process = self.start_converting(f"{RESHARD} {output}")
            self.assertNotEqual(self.everything(), before)
            process.terminate()
            self.assertEqual(process.wait(120), -signal.SIGTERM)
            self.assertEqual(self.everything(), before)

    def test_what_a_killed_job_left_is_removed_by_the_next(self):
        self.make_torch_hang()
        process = self.start_converting(f"{RESHARD} --out moved")
        process.kill()
        process.wait()
        self.assertTrue(any((self.folder / "moved").iterdir()))
        done = self.attempt(f"{RESHARD} --out moved", environment={"SHARDSIM_PYTHON": "./absent"})
        self.assertEqual(done.returncode, 3, done.stderr)
        self.assertEqual(list((self.folder / "moved").iterdir()), [])

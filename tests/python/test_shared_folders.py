"""Jobs that use one folder at the same time."""

import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess

from command_case import PROGRAM
from small_model import SmallModelCase, ratings

# Flat tables in several shards, so that a save is most of a job's time.
MODEL = """world_size = 3
steps = 1
batch_size = 4
model = { over_arch_layer_sizes = [1] }
""" + "".join(
    f'[[tables]]\nname = "{name}"\nnum_embeddings = 300\nembedding_dim = 4\n'
    'sharding_type = "row_wise"\nstorage = "flat"\n'
    for name in ["user", "movie"]
)
RUN = "run model.toml"
TRAIN = "train model.toml --data ratings.csv"
RESHARD = "reshard saved --to model.toml"
ANALYZE = "analyze ratings.csv --metric seqlen --out out"


class SharedFolderTest(SmallModelCase):
    def setUp(self):
        super().setUp()
        self.write("model.toml", MODEL)
        self.write("ratings.csv", ratings(24))
        self.line(f"{RUN} --save saved")

    def start(self, line):
        process = self.enterContext(
            subprocess.Popen(
                [PROGRAM, *shlex.split(line)],
                cwd=self.folder,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        self.addCleanup(process.kill)
        return process

    def assert_succeeds(self, process):
        errors = process.communicate(timeout=300)[1]
        self.assertEqual(process.returncode, 0, f"{process.args}: {errors}")

    @contextlib.contextmanager
    def locked(self, name, mode=fcntl.LOCK_EX):
        descriptor = os.open(self.folder / name, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, mode)
            yield
        finally:
            os.close(descriptor)

    def start_waiting(self, line):
        process = self.start(line)
        self.assertTrue(any("waiting for another job" in said for said in process.stderr))
        return process

    def assert_waits(self, line, name, mode=fcntl.LOCK_EX):
        with self.subTest(line):
            before = self.files()
            with self.locked(name, mode):
                process = self.start_waiting(line)
                self.assertEqual(self.files(), before)
            self.assert_succeeds(process)

    def is_writing_a_shard(self, process):
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{process.pid}/fd"):
                link = f"/proc/{process.pid}/fd/{number}"
                # A link's own permissions say how the file was opened.
                if "shardsim-save" in os.readlink(link) and os.lstat(link).st_mode & 0o200:
                    return os.readlink(link).endswith(".safetensors")
        return False

    def test_a_hundred_rounds_of_simultaneous_saves_leave_a_checkpoint_that_loads(self):
        writers = [
            f"{TRAIN} --epochs 3 --save saved",
            f"{RUN} --load saved --save saved --world 2",
            f"{RUN} --load saved --save ./saved/",
            f"{RESHARD} --world 2 --out saved",
        ]
        # From here on the checkpoint has dense layers, which every writer must keep.
        self.line(writers[0])
        for number in range(100):
            survivor = self.start(writers[number % len(writers)])
            if number % 3 == 0:
                victim = self.start(f"{TRAIN} --epochs 1000000 --save saved")
                while not self.is_writing_a_shard(victim):
                    self.assertIsNone(victim.poll(), "it ended by itself")
                victim.kill()
                self.assertEqual(victim.wait(), -signal.SIGKILL)
            else:
                self.assert_succeeds(self.start(f"{TRAIN} --epochs 3 --seed 2 --save saved"))
            self.assert_succeeds(survivor)
            self.line(f"{RESHARD} --dry-run")
        self.line(f"{RUN} --load saved --save saved")
        listed = json.loads((self.folder / "saved/manifest.json").read_text())["files"]
        self.assertCountEqual(os.listdir(self.folder / "saved"), ["manifest.json", *listed])

    def test_a_save_waits_for_a_reader(self):
        for line in [f"{RUN} --save saved", f"{TRAIN} --save saved", f"{RESHARD} --out saved"]:
            self.assert_waits(line, "saved", fcntl.LOCK_SH)

    def test_a_reader_waits_for_a_save_and_not_for_another_reader(self):
        for line in [f"{RUN} --load saved", f"{TRAIN} --load saved", f"{RESHARD} --dry-run"]:
            self.assert_waits(line, "saved")
            with self.locked("saved", fcntl.LOCK_SH):
                self.assertNotIn("waiting", self.line(line).stderr)

    def test_a_job_of_processes_waits_as_one(self):
        self.needs_mpi()
        for command in [RUN, TRAIN]:
            self.assert_waits(f"{command} --backend mpi --load saved --save saved", "saved")

    def test_a_job_holds_no_lock_while_it_waits_for_another(self):
        self.line(f"{RESHARD} --out other")
        with self.locked("saved"), self.locked("other"):
            jobs = [
                self.start_waiting(f"{RESHARD} --out other"),
                self.start_waiting(f"{RUN} --load other --save saved"),
            ]
        for job in jobs:
            self.assert_succeeds(job)

    def test_every_kind_of_analysis_waits_to_write(self):
        self.line(ANALYZE)
        for flags in [
            "--world 2",
            "--world 2 --through-files",
            "--num-workers 1 --worker-id 0",
            "--num-workers 1 --merge",
        ]:
            self.assert_waits(f"{ANALYZE} {flags}", "out")

    def test_workers_and_their_repeats_share_a_folder(self):
        self.line(ANALYZE)
        expected = self.files()
        lines = [f"{ANALYZE} --num-workers 3 --worker-id {i % 3}" for i in range(6)]
        for process in [self.start(line) for line in [*lines, ANALYZE, ANALYZE]]:
            self.assert_succeeds(process)
        self.line(f"{ANALYZE} --merge")
        self.assertEqual({k: v for k, v in self.files().items() if "parts/" not in k}, expected)

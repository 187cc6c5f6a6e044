"""Writes that fail: by the limit on a file's size, which acts as a full disk, and on /dev/full."""

import resource
import struct
import sys
from pathlib import Path

from small_model import SmallModelCase

TARGET = f"--target '{sys.executable} -B {Path('fixtures/targets/example.py').resolve()}'"
ANALYZE = "analyze ratings.csv --metric seqlen,id_frequency --out analysis"
TRAIN = "train model.toml --data ratings.csv"
TUNE = "tune-zch ratings.csv --feature movie --slots 16 --file-order"
FUZZ = "fuzz --cases 1 --jobs 1"
SINGLE_FILES = [
    *(f"run model.toml --{flag}" for flag in ["record", "trace", "junit", "html"]),
    "plan model.toml --html",
    f"{FUZZ} --junit",
    f"{FUZZ} --html",
    "repro mch-global-size-from-local --junit",
    f"{TUNE} --out",
    f"{TUNE} --html",
]


class FullDiskTest(SmallModelCase):
    def assert_says_full(self, done):
        self.assertEqual(done.returncode, 3, done.stderr)
        self.assertIn("Make room", done.stderr)

    def assert_changes_nothing(self, line, most_bytes):
        before = self.files()
        self.assert_says_full(self.attempt(line, {resource.RLIMIT_FSIZE: most_bytes}))
        self.assertEqual(self.files(), before)

    def test_an_earlier_file_stays(self):
        self.write("output", "earlier")
        for line in SINGLE_FILES:
            with self.subTest(line):
                self.assert_changes_nothing(f"{line} output", 100)

    def test_an_earlier_checkpoint_stays_whichever_file_fails(self):
        for line in [
            "run model.toml --save saved",
            f"{TRAIN} --save saved",
            "reshard saved --to model.toml --out saved",
        ]:
            self.line(line)
            for size in {0, *(path.stat().st_size - 1 for path in self.folder.glob("saved/*.*s"))}:
                with self.subTest(line, size=size):
                    self.assert_changes_nothing(line, size)

    def test_an_earlier_checkpoint_stays_if_only_the_manifest_fails(self):
        line = "run model.toml --save saved --set tables.*.sharding_type=row_wise --world 16"
        self.line(line)
        largest_shard = max(path.stat().st_size for path in self.folder.glob("saved/*.safetensors"))
        self.assert_changes_nothing(line, largest_shard)

    def test_earlier_analyses_stay(self):
        worker = "--num-workers 1 --worker-id 0"
        for flags in [
            "",
            "--world 3",
            "--world 2 --through-files",
            worker,
            "--merge --num-workers 1",
        ]:
            with self.subTest(flags):
                self.line(f"{ANALYZE} {flags}")
                self.assert_changes_nothing(f"{ANALYZE} {flags}", 100)

    def test_a_temporary_file_that_cannot_grow_is_named(self):
        line = "tune-zch ratings.csv --sort-by userId"
        done = self.attempt(line, {resource.RLIMIT_FSIZE: 100})
        self.assert_says_full(done)
        self.assertIn("TMPDIR", done.stderr)

    def test_no_half_of_a_failing_case_is_left(self):
        self.assert_changes_nothing(
            "fuzz --inject mch-global-size-from-local --fail-fast --no-shrink --jobs 1", 100
        )

    def test_a_tensorboard_log_ends_with_a_whole_record(self):
        self.assert_changes_nothing(f"{TRAIN} --logdir logs", 10)
        self.assert_says_full(self.attempt(f"{TRAIN} --logdir logs", {resource.RLIMIT_FSIZE: 300}))
        (log,) = (path.read_bytes() for path in self.folder.glob("logs/*"))
        end = 0
        while end < len(log):
            end += 16 + struct.unpack_from("<Q", log, end)[0]
        self.assertEqual(end, len(log))

    def test_a_targets_log_ends_with_a_whole_line(self):
        line = f"run model.toml {TARGET} --target-log log"
        self.assert_says_full(self.attempt(line, {resource.RLIMIT_FSIZE: 2000}))
        self.assertTrue((self.folder / "log").read_text().endswith("}\n"))

    def test_a_full_device_is_an_error_for_a_flag(self):
        self.assert_says_full(self.attempt("run model.toml --record /dev/full"))

    def test_results_that_cannot_be_printed_are_an_error(self):
        self.line("run model.toml --save saved")
        others = ["run model.toml", "plan model.toml --json", "repro --list", "--help", "--version"]
        reshard = "reshard saved --to model.toml --dry-run"
        for line in [*others, reshard, ANALYZE, TRAIN, TUNE, FUZZ]:
            with self.subTest(line), open("/dev/full", "w") as full:
                self.assert_says_full(self.attempt(line, stdout=full))

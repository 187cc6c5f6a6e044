"""No output takes the place of an input, of a checkpoint's file, or of another model."""

import os
import re
import shutil
import sys
from pathlib import Path

from small_model import MODEL, SmallModelCase

TARGET = f"--target '{sys.executable} -B target.py'"
TRAIN = "train model.toml"
FUZZ = "fuzz --cases 1 --jobs 1 --around model.toml"
ANALYZE = "analyze ratings.csv --metric seqlen"
SCENARIO_READERS = [
    *(f"run model.toml --{flag}" for flag in ["record", "trace", "junit", "html"]),
    f"run model.toml {TARGET} --script",
    f"run model.toml {TARGET} --target-log",
    f"{FUZZ} {TARGET} --target-log",
    f"{FUZZ} --junit",
    f"{FUZZ} --html",
    "plan model.toml --html",
    "reshard source --to model.toml --serving",
]
FILE_WRITERS = [
    *SCENARIO_READERS,
    "repro mch-global-size-from-local --junit",
    "tune-zch ratings.csv --out",
    "tune-zch ratings.csv --html",
]
FOLDER_WRITERS = [f"{TRAIN} --logdir", f"{FUZZ} --out", f"{ANALYZE} --out"]
SAVERS = ["run model.toml --save", f"{TRAIN} --save", "reshard source --to model.toml --out"]


class SafeOutputsTest(SmallModelCase):
    def setUp(self):
        super().setUp()
        self.write("model.toml", 'data = { path = "ratings.csv" }\n' + MODEL)
        shutil.copy(Path("fixtures/targets/example.py"), self.folder / "target.py")
        self.line("run model.toml --save saved")

    def assert_refused(self, line, cause):
        with self.subTest(line):
            before = self.files()
            self.assertIn(cause, self.line(line, status=2).stderr)
            self.assertEqual(self.files(), before)

    def test_every_flag_that_names_a_path_is_known_here(self):
        written = {(w[0], w[-1]) for w in map(str.split, FILE_WRITERS + FOLDER_WRITERS + SAVERS)}
        for command in ["run", "train", "fuzz", "repro", "plan", "reshard", "analyze", "tune-zch"]:
            flags = re.findall(r"(--[\w-]+) (?:FILE|DIR)\b", self.line(f"{command} --help").stdout)
            for flag in set(flags) - {"--data", "--load"}:
                self.assertIn((command, flag), written)

    def test_no_output_changes_the_scenario_or_its_data(self):
        (self.folder / "link").symlink_to("model.toml")
        os.link(self.folder / "model.toml", self.folder / "hard")
        for line in SCENARIO_READERS:
            for name in ["model.toml", "link", "saved/../ratings.csv", "hard"]:
                self.assert_refused(f"{line} {name}", "an input of this run")

    def test_no_output_changes_a_targets_program_or_factory(self):
        self.write("own.py", "def make(model, device): ...\n")
        for flag in ["--target-log", "--junit"]:
            for words in [
                f"{TARGET} {flag} target.py",
                f"--target 'exec {sys.executable} -B -m target' {flag} target.py",
                f"{TARGET} --factory own:make {flag} own.py",
            ]:
                self.assert_refused(f"run model.toml {words}", "an input of this run")

    def test_no_output_changes_a_file_of_a_checkpoint(self):
        shard = next(self.folder.glob("saved/*.safetensors"))
        (self.folder / "link").symlink_to(shard)
        (self.folder / "alias").symlink_to("saved")
        for line in FILE_WRITERS:
            for name in ["saved/manifest.json", "link", f"alias/{shard.name}"]:
                self.assert_refused(f"{line} {name}", "folder of a checkpoint")
        self.assert_refused("run model.toml --load saved --record saved/manifest.json", "input")
        os.link(shard, self.folder / "hard")
        self.assert_refused(f"run model.toml {TARGET} --target-log hard", "hard links")

    def test_no_output_folder_is_a_checkpoint(self):
        for line in FOLDER_WRITERS:
            self.assert_refused(f"{line} saved/", "folder of a checkpoint")
        shutil.copytree(self.folder / "saved", self.folder / "out/seqlen")
        self.assert_refused(f"{ANALYZE} --out out", "folder of a checkpoint")
        self.line(f"{TRAIN} --save saved --logdir saved/logs")

    def test_a_checkpoint_that_is_yet_to_be_saved_counts(self):
        (self.folder / "new").mkdir()
        self.assert_refused("run model.toml --save new --record new/manifest.json", "checkpoint")
        self.assert_refused(f"{TRAIN} --save newer/ --logdir newer", "checkpoint")

    def test_a_checkpoint_of_pytorchs_counts(self):
        (self.folder / "dcp").mkdir()
        self.write("dcp/__0_0.distcp", "tensors")
        self.assert_refused("plan model.toml --html dcp/__0_0.distcp", "folder of a checkpoint")

    def test_an_analysis_does_not_replace_its_own_data(self):
        (self.folder / "out/seqlen").mkdir(parents=True)
        data = "out/seqlen/seqlen_sample_to_metric.bin"
        shutil.copy(self.folder / "ratings.csv", self.folder / data)
        self.assert_refused(f"analyze {data} --metric seqlen --out out", "an input of this run")

    def test_no_save_replaces_a_checkpoint_of_other_tables(self):
        model = (self.folder / "model.toml").read_text()
        for changed, cause in [
            (model.replace("= 90", "= 91"), '"movie" is [90, 4] in it, but [91, 4] here'),
            (model.replace("= 4", "= 8"), '"user" is [50, 4] in it, but [50, 8] here'),
            (model.replace('"movie"', '"film"\nfeature_names = ["movie"]'), '"film" is not in it'),
            (model.rpartition("[[tables]]")[0], '"movie" is only in it'),
        ]:
            self.write("model.toml", changed)
            shutil.rmtree(self.folder / "source", ignore_errors=True)
            self.line("run model.toml --save source")
            for line in SAVERS:
                self.assert_refused(f"{line} saved", cause)

    def test_no_save_of_tables_alone_replaces_trained_dense_layers(self):
        self.line("train model.toml --data ratings.csv --save trained")
        manifest = (self.folder / "trained/manifest.json").read_bytes()
        self.line("run model.toml --save tables")
        for line in ["run model.toml --save", "reshard tables --to model.toml --out"]:
            self.assertIn("this save has none", self.line(f"{line} trained", status=2).stderr)
        self.assertEqual((self.folder / "trained/manifest.json").read_bytes(), manifest)

    def test_no_run_with_an_injected_bug_replaces_a_checkpoint(self):
        line = "run model.toml --set optimizer.type=adam --save good"
        self.line(line)
        self.assert_refused(f"{line} --inject ckpt-optimizer-step-count-not-saved", "injected bug")

    def test_no_save_goes_into_a_checkpoint_of_pytorchs(self):
        (self.folder / "torch").mkdir()
        self.write("torch/__0_0.distcp", "weights")
        self.assertIn("PyTorch", self.line("run model.toml --save torch", status=2).stderr)
        self.assertEqual(os.listdir(self.folder / "torch"), ["__0_0.distcp"])

    def test_an_output_to_a_redirected_stream_keeps_what_the_stream_holds(self):
        for name in ["/dev/stdout", "log"]:
            with (self.folder / self.write("log", "earlier\n")).open("a") as log:
                self.attempt(f"run model.toml --junit {name}", stdout=log)
            text = (self.folder / "log").read_text()
            self.assertRegex(text, "(?s)^earlier\n.*</testsuites>.*PASS")

    def test_a_job_of_processes_is_refused_too(self):
        self.needs_mpi()
        for line in SAVERS[:2]:
            wider = "--set tables.*.embedding_dim=8"
            self.assert_refused(f"{line} saved --backend mpi {wider}", "another model")

    def test_the_same_tables_may_be_saved_under_another_plan_and_optimizer(self):
        before = self.files()
        self.line("run model.toml --world 3 --set optimizer.type=adam --save saved")
        self.assertNotEqual(self.files(), before)

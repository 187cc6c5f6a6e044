"""shardsim.run, shardsim.fuzz and shardsim.assert_ok."""

import contextlib
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
from command_case import PROGRAM, CommandCase

import shardsim

ROOT = Path(__file__).resolve().parents[2]
MAIN_JOB = ROOT / "fixtures/scenarios/mch-uneven.toml"
BUG = "mean-divided-per-shard"
TABLE = {"name": "item", "num_embeddings": 101, "embedding_dim": 4}
MEAN = {"batch_size": 4, "tables": [TABLE | {"pooling": "mean", "sharding_type": "row_wise"}]}


class PackageCase(CommandCase):
    def setUp(self):
        super().setUp()
        self.temporary = self.folder / "temporary"
        self.temporary.mkdir()
        self.enterContext(contextlib.chdir(self.folder))
        self.enterContext(mock.patch.object(tempfile, "tempdir", str(self.temporary)))
        self.enterContext(mock.patch.dict(os.environ, SHARDSIM=PROGRAM))

    def replay(self, command):
        path = f"{Path(PROGRAM).parent}:{os.environ['PATH']}"
        return subprocess.run(
            command, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )

    def stand_in(self, script):
        program = self.folder / self.write("stand-in", f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        os.environ["SHARDSIM"] = str(program)


class Run(PackageCase):
    def test_it_gives_the_result_of_the_command(self):
        result = shardsim.run(MAIN_JOB, world=range(1, 4), seed=0, steps=2)
        expected = self.result("run", MAIN_JOB, "--world", "1..3", "--seed", 0, "--steps", 2)
        self.assertTrue(result)
        self.assertEqual([run.world_size for run in result.runs], [1, 2, 3])
        for run, same in zip(result.runs, expected["runs"], strict=True):
            self.assertEqual(run.digest, same["digest"])
        forward = result.runs[1].checks["reference-forward"]
        self.assertEqual(forward.status, "pass")
        self.assertGreater(forward.compared, 0)
        self.assertEqual(result.json["runs"][0]["seed"], 0)
        self.assertEqual(str(result), "shardsim: all held on world sizes 1, 2, 3")
        shardsim.assert_ok(result)

    def test_world_sizes_come_in_any_form(self):
        forms = [(3, [3]), ("2..3", [2, 3]), ((2, 5), [2, 5]), (range(1, 5, 2), [1, 3])]
        for world, sizes in [*forms, (np.int64(2), [2]), (np.arange(1, 3), [1, 2])]:
            runs = shardsim.run(MEAN, world=world).runs
            self.assertEqual([run.world_size for run in runs], sizes)
        for world in [[], range(3, 1), 0]:
            self.assertRaisesRegex(shardsim.InputError, "--world", shardsim.run, MEAN, world=world)

    def test_a_dict_is_the_same_as_its_file_and_leaves_nothing(self):
        scenario = tomllib.loads(MAIN_JOB.read_text())
        digest = shardsim.run(MAIN_JOB).runs[0].digest
        for form in [scenario, shardsim.ImportedScenario(scenario)]:
            self.assertEqual(shardsim.run(form).runs[0].digest, digest)
        self.assertEqual(list(self.temporary.iterdir()), [])

    def test_a_dict_finds_its_data_from_the_working_directory_and_is_not_changed(self):
        self.write("ids.csv", "item\n" + "".join(f"{i}\n" for i in range(6)))
        table = TABLE | {"num_embeddings": np.int64(101)}
        scenario = {"data": {"path": Path("ids.csv")}, "tables": (table,)}
        self.assertEqual(shardsim.run(scenario).json["runs"][0]["activity"][0]["ids"], 6)
        self.assertEqual(scenario["data"]["path"], Path("ids.csv"))

    def test_the_package_knows_its_fixtures_and_its_version(self):
        self.assertEqual(shardsim.fixtures() / "scenarios/mch-uneven.toml", MAIN_JOB)
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        self.assertEqual(shardsim.version(), project["version"])

    def test_text_stays_text(self):
        name = "7 \"; $(x) 'é\\"
        shutil.copy(MAIN_JOB, "--help")
        overrides = {"tables[0].name": name, "tables[0].feature_names": ("12",)}
        result = shardsim.run("--help", overrides=overrides, junit="--json", steps=1)
        self.assertEqual(result.json["runs"][0]["tables"][0]["name"], name)
        self.assertIn("<testsuite", Path("--json").read_text())

    def test_an_override_may_be_any_value_but_none(self):
        name = 'a"\\\n\x7f\x01 = \u2028 😀'
        table = TABLE | {"name": name, "weighted": True, "optimizer": {"eps": 1e-8}}
        result = shardsim.run(MEAN, overrides={"tables": [table]})
        self.assertEqual(result.json["runs"][0]["tables"][0]["name"], name)
        same = shardsim.run(MEAN | {"tables": [table]})
        self.assertEqual(result.runs[0].digest, same.runs[0].digest)
        for value in (None, [None]):
            with self.assertRaisesRegex(TypeError, "cannot hold"):
                shardsim.run(MEAN, overrides={"tables[0].name": value})

    def test_a_failure_prints_its_finding_and_a_command_that_replays_it(self):
        result = shardsim.run(MEAN, world=range(1, 5), inject=BUG)
        self.assertFalse(result)
        self.assertEqual([run.ok for run in result.runs], [True, False, False, False])
        finding = result.findings[0]
        self.assertEqual((finding.check, finding.table), ("reference-forward", "item"))
        with self.assertRaises(AssertionError) as raised:
            shardsim.assert_ok(result)
        text = str(raised.exception)
        self.assertIn("failed on world sizes 2, 3, 4", text)
        self.assertIn(f"reference-forward: {finding.message}", text)
        self.assertEqual(text.count("reference-forward:"), 1)
        self.assertIn(f"replay: {finding.replay}", text)
        again = self.replay(finding.replay)
        self.assertEqual(again.returncode, 1, again.stderr)
        self.assertIn("reference-forward", again.stdout)

    def test_an_unmet_requirement_is_printed_too(self):
        result = shardsim.run(MEAN, require=["id-routing", "eviction-reset"])
        self.assertEqual(result.findings, ())
        self.assertEqual(result.runs[0].checks["eviction-reset"].status, "skipped")
        self.assertRaisesRegex(AssertionError, "eviction-reset", shardsim.assert_ok, result)


class Fuzz(PackageCase):
    def test_a_clean_campaign_is_true(self):
        result = shardsim.fuzz(cases=5, seed=3, world=range(1, 4), jobs=1)
        self.assertEqual((bool(result), result.cases, result.seed), (True, 5, 3))
        shardsim.assert_ok(result)

    def test_a_failure_names_a_shrunk_file_that_outlives_the_dict(self):
        result = shardsim.fuzz(MEAN, cases=50, world=2, inject=BUG, out="found", fail_fast=True)
        self.assertFalse(result)
        (failure,) = result.failures
        self.assertEqual(failure.scenario.parent, Path("found"))
        self.assertEqual(list(self.temporary.iterdir()), [])
        with self.assertRaises(AssertionError) as raised:
            shardsim.assert_ok(result)
        self.assertIn(f"{failure.message}\n  replay: {failure.replay}", str(raised.exception))
        self.assertEqual(self.replay(failure.replay).returncode, 1)
        self.assertTrue(shardsim.run(failure.scenario))


class Errors(PackageCase):
    def test_bad_input_has_its_file_line_and_remedy(self):
        with self.assertRaises(shardsim.InputError) as raised:
            shardsim.run(self.write("bad.toml", "format = 1\nstepz = 2\n"))
        error = pickle.loads(pickle.dumps(raised.exception))
        self.assertEqual((error.file, error.line), ("bad.toml", 2))
        self.assertRegex(str(error), r"^bad.toml:2: .*stepz.*\n  .*steps")

    def test_a_bad_dict_names_no_file_that_is_gone(self):
        for extra, cause in [({"stepz": 2}, "stepz"), ({"seed": {1}}, "a set")]:
            with self.assertRaisesRegex(shardsim.InputError, cause) as raised:
                shardsim.run(MEAN | extra)
            self.assertNotIn(str(self.temporary), str(raised.exception))
        self.assertEqual(list(self.temporary.iterdir()), [])

    def test_flags_in_one_string_are_refused(self):
        self.assertRaisesRegex(shardsim.InputError, "a list", shardsim.fuzz, flags="--no-shrink")

    def test_arguments_of_the_wrong_type_are_named(self):
        for scenario in (None, [TABLE]):
            self.assertRaisesRegex(shardsim.InputError, "Give a path", shardsim.run, scenario)
        with self.assertRaisesRegex(shardsim.InputError, "`overrides` is a list"):
            shardsim.run(MEAN, overrides=["steps=2"])
        self.assertRaisesRegex(shardsim.InputError, "two dots", shardsim.run, MEAN, world="1-4")

    def test_what_the_machine_lacks_is_another_error(self):
        with self.assertRaises(shardsim.UnavailableError):
            shardsim.run(MEAN, target="./no-such-target")
        os.environ["SHARDSIM"] = str(self.folder / "absent")
        self.assertRaisesRegex(shardsim.UnavailableError, "absent", shardsim.run, MEAN)

    def test_a_target_that_ran_nothing_is_unchecked(self):
        target = shlex.join([sys.executable, "-BS", str(ROOT / "fixtures/targets/example.py")])
        result = shardsim.run(MEAN, target=target, overrides={"tables.*.data_type": "fp16"})
        self.assertEqual((bool(result), result.verdict), (False, "unchecked"))
        self.assertRaisesRegex(AssertionError, "fp16", shardsim.assert_ok, result)

    def test_a_crash_is_no_verdict(self):
        self.stand_in("echo last words >&2; kill -KILL $$")
        with self.assertRaisesRegex(shardsim.ShardsimError, r"signal 9.*\n  last words") as raised:
            shardsim.run(MEAN)
        self.assertIs(type(raised.exception), shardsim.ShardsimError)

    def test_an_interrupt_lets_the_program_clean_up(self):
        # More output than a pipe holds keeps the signal back until the caller is waiting.
        self.stand_in(
            "trap 'touch cleaned; exit 1' TERM; head -c 1000000 /dev/zero; kill -USR1 $PPID\n"
            "while :; do sleep 0.05; done"
        )
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGUSR1, before)
        self.assertRaises(KeyboardInterrupt, shardsim.run, MEAN)
        self.assertTrue(Path("cleaned").exists())
        self.assertEqual(list(self.temporary.iterdir()), [])


class Import(unittest.TestCase):
    def test_it_needs_only_the_standard_library_and_the_bridge_names_its_extra(self):
        code = f"import shardsim; assert shardsim.run({MEAN}, overrides={{'steps': 1}}); "
        code += "print('imported', flush=True); shardsim.checkpoint_to_torchrec"
        done = subprocess.run(
            [sys.executable, "-BS", "-c", code],
            env={"PYTHONPATH": str(ROOT / "python"), "SHARDSIM": PROGRAM},
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.stdout, "imported\n")
        self.assertIn("shardsim[torchrec]", done.stderr)

"""The recipe in examples/ci."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from command_case import PROGRAM, CommandCase

RECIPE = Path(__file__).resolve().parents[2] / "examples/ci"


class Recipe(CommandCase):
    def setUp(self):
        super().setUp()
        self.scenarios = self.folder / "our scenarios"
        self.results = self.folder / "shardsim-results"
        shutil.copytree(RECIPE / "scenarios", self.scenarios)

    def check(self, *flags, status, **settings):
        settings = {"SHARDSIM": PROGRAM, "WORLDS": "1..3", "FUZZ_CASES": "8"} | settings
        done = subprocess.run(
            [RECIPE / "check-sharding.sh", self.scenarios, *flags],
            cwd=self.folder,
            env={"PATH": os.environ["PATH"]} | settings,
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def verdicts(self):
        return {
            file.stem: not {"failure", "error"} & {e.tag for e in ElementTree.parse(file).iter()}
            for file in self.results.glob("junit/*.xml")
        }

    def test_good_scenarios_pass_with_a_report_of_each_step(self):
        self.check(status=0)
        names = ["run-ranking", "fuzz-ranking", "regression-mean-over-two-shards"]
        self.assertEqual(self.verdicts(), dict.fromkeys(names, True))
        self.assertFalse((self.results / "shrunk").exists())

    def test_a_bug_fails_every_step_and_its_shrunk_scenario_can_be_kept(self):
        self.check("--inject", "mean-divided-per-shard", status=1)
        self.assertEqual(list(self.verdicts().values()), [False] * 3)
        (shrunk,) = self.results.glob("shrunk/ranking/reference-forward-*.toml")
        self.shardsim("run", shrunk, "--inject", "mean-divided-per-shard", status=1)
        shutil.copytree(shrunk.parent, self.scenarios / "regressions/ranking")
        self.check(status=0)
        self.assertTrue(self.verdicts()[f"regression-ranking-{shrunk.stem}"])
        self.assertTrue(shrunk.exists())

    def test_a_required_check_that_compares_nothing_fails(self):
        self.check(status=1, REQUIRE="eviction-reset")
        self.assertFalse(self.verdicts()["run-ranking"])

    def test_a_target_need_not_show_its_routing(self):
        shutil.rmtree(self.scenarios)
        self.scenarios.mkdir()
        table = {"name": "t", "num_embeddings": 9, "embedding_dim": 4, "sharding_type": "row_wise"}
        (self.scenarios / "plain.json").write_text(json.dumps({"tables": [table]}))
        script = str(Path(__file__).with_name("varied_target.py"))
        path = f"PYTHONPATH={RECIPE.parents[1]}/fixtures/targets"
        target = shlex.join(["env", path, sys.executable, "-B", script])
        self.check("--target", target, status=0)
        self.check("--target", target, status=1, REQUIRE="id-routing")

    def test_an_unchecked_step_does_not_pass_and_hides_no_failure(self):
        program = self.folder / self.write("stand-in", '#!/bin/sh\neval "exit \\$$1"\n')
        program.chmod(0o755)
        for run, fuzz, status in [("3", "0", 3), ("3", "1", 1), ("1", "3", 1)]:
            self.check(status=status, SHARDSIM=str(program), run=run, fuzz=fuzz)

    def test_a_scenario_in_json_is_checked_beside_its_namesake(self):
        table = {"name": "t", "num_embeddings": 9, "embedding_dim": 4}
        (self.scenarios / "ranking.json").write_text(json.dumps({"tables": [table]}))
        self.check(status=0)
        self.assertLessEqual({"run-ranking", "run-ranking.json"}, set(self.verdicts()))

    def test_a_bad_scenario_stops_no_other_and_its_error_replaces_an_old_report(self):
        (self.scenarios / "a<&.toml").write_text("stepz = 1\n")
        (self.results / "junit").mkdir(parents=True)
        (self.results / "junit/run-a<&.xml").write_text("<testsuites/>")
        self.check(status=2)
        self.assertFalse(self.verdicts()["run-a<&"])
        self.assertTrue(self.verdicts()["run-ranking"])

    def test_having_nothing_to_check_or_to_check_with_fails(self):
        self.assertIn("not installed", self.check(status=3, SHARDSIM="./absent").stderr)
        (self.scenarios / "ranking.toml").unlink()
        self.assertIn("no scenario", self.check(status=2).stderr)

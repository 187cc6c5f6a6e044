"""The files of fixtures/formats open whole, and those of a later release are refused.

The checkpoints' values and the bug's fixture are compared by the tests named kept_*_test.cpp.
"""

import json
import shutil
import struct
from pathlib import Path

from command_case import CommandCase

KEPT = Path("fixtures/formats/1").resolve()
ANALYZE = "analyze clicks.csv --metric seqlen,id_frequency --out analysis"
REPLAY = "sed -n 's/^< //p' target-log.txt > answers; "
REPLAY += 'while read -r answer <&3 && read -r request; do printf "%s\\n" "$answer"; done 3<answers'
# These describe the machine or today's implementation, so only their types are promised.
FREE_VALUES = {"simd", "compared", "exact", "reason", "replay", "estimate"}


class FormatsTest(CommandCase):
    def setUp(self):
        super().setUp()
        shutil.copytree(KEPT, self.folder, dirs_exist_ok=True)

    def json_of(self, line, status=0):
        return self.result(*line.split(), status=status)

    def assert_keeps(self, new, old, place="", is_free=False):
        """A later release may add keys to an object, and checks to their list."""
        if isinstance(old, dict):
            for key, value in old.items():
                self.assertIn(key, new, place)
                self.assert_keeps(new[key], value, f"{place}.{key}", is_free or key in FREE_VALUES)
        elif isinstance(old, list):
            if place.endswith(".checks"):
                new = [each for each in new if each["name"] in {check["name"] for check in old}]
            self.assertEqual(len(new), len(old), place)
            for number, pair in enumerate(zip(new, old, strict=True)):
                self.assert_keeps(*pair, f"{place}[{number}]", is_free)
        else:
            self.assertEqual(type(new) if is_free else new, type(old) if is_free else old, place)

    def assert_keeps_file(self, new, name):
        self.assert_keeps(new, json.loads((KEPT / name).read_text()))

    def assert_too_new(self, line, name):
        message = self.json_of(line, status=2)["error"]["message"]
        self.assertRegex(message, rf"{name}.*format 2.* is newer")

    def replace(self, name, old, new):
        text = (self.folder / name).read_bytes()
        self.assertIn(old, text)
        (self.folder / name).write_bytes(text.replace(old, new, 1))

    def test_scenarios_give_their_results_and_the_record_its_values(self):
        kept = json.loads((KEPT / "run.json").read_text())
        for check in kept["runs"][0]["checks"]:
            # The scenario has small ids and one stream, on which these two cannot fail.
            if check["name"] in ("lossless-integers", "happens-before"):
                check["status"] = "skipped"
        self.assert_keeps(self.json_of("run scenario.json --record record.json"), kept)
        self.assert_keeps_file(json.loads((self.folder / "record.json").read_text()), "record.json")
        self.assert_keeps_file(self.json_of("plan scenario.toml"), "plan.json")
        self.assertEqual(self.json_of("run scenario.toml")["runs"][0]["digest"], "e90d7807158fabc2")
        self.assertGreater(self.json_of("analyze analysis.toml --verify")["compared"], 0)

    def test_a_checkpoint_resumes_on_its_world_and_on_another(self):
        runs = self.json_of("run scenario.toml --load checkpoint --world 2,3")["runs"]
        self.assertEqual([run["digest"] for run in runs], ["c705d105be56e066", "d9d5ac138a10daab"])

    def test_training_resumes(self):
        result = self.json_of("train training.toml --load training-checkpoint")
        (epoch,) = result["epochs"]
        self.assertEqual((epoch["epoch"], result["warnings"]), (2, []))
        # Another BLAS may round the last bit of a float the other way.
        losses = [*epoch["step_losses"], epoch["eval_loss"]]
        for loss, known in zip(losses, [0.7075013, 0.3806084, 0.9022509, 0.6604481], strict=True):
            self.assertAlmostEqual(loss, known, delta=1e-6)

    def test_the_analyzers_parts_merge_to_its_results_and_so_does_a_new_analysis(self):
        results = [path.relative_to(KEPT) for path in KEPT.glob("analysis/[is]*/*")]
        self.assertEqual(len(results), 12)
        for flags in ["--merge", ""]:
            for name in results:
                (self.folder / name).unlink()
            self.json_of(f"{ANALYZE} {flags}")
            for name in results:
                self.assertEqual((self.folder / name).read_bytes(), (KEPT / name).read_bytes())

    def test_a_targets_answers_pass_and_its_requests_are_kept(self):
        result = self.result("run", "scenario.json", "--target", REPLAY, "--target-log", "new.txt")
        self.assertEqual(result["runs"][0]["digest"], "6a8263819bd64797")
        new, old = (
            [json.loads(line[2:]) for line in (self.folder / name).read_text().splitlines()]
            for name in ["new.txt", "target-log.txt"]
        )
        self.assert_keeps(new, old)

    def test_every_document_names_its_format(self):
        for line in [
            "fuzz --cases 1 --jobs 1",
            "repro --list",
            "train training.toml",
            "reshard checkpoint --to scenario.toml --dry-run",
            "tune-zch clicks.csv --feature user --slots 4",
            ANALYZE,
            "--help",
            "--version",
        ]:
            self.assertEqual(self.json_of(line)["format"], 1, line)
        self.assertEqual(self.json_of("run absent.toml", status=2)["format"], 1)

    def test_a_newer_scenario_is_refused_before_its_keys(self):
        for name, command in [("scenario.toml", "run"), ("analysis.toml", "analyze --verify")]:
            self.replace(name, b"format = 1", b"novelty = 1\nformat = 2")
            self.assert_too_new(f"{command} {name}", name)
        self.replace("scenario.json", b'"format": 1', b'"novelty": 1, "format": 2')
        self.assert_too_new("plan scenario.json", "scenario.json")

    def test_a_newer_checkpoint_is_refused(self):
        self.replace("checkpoint/manifest.json", b'"format": 1', b'"format": 2')
        for line in [
            "run scenario.toml --load checkpoint",
            "run scenario.toml --save checkpoint",
            "train training.toml --load checkpoint",
            "reshard checkpoint --to scenario.toml --dry-run",
        ]:
            self.assert_too_new(line, "manifest.json")

    def test_a_newer_part_or_index_is_refused(self):
        index = "worker1_seqlen_sample_to_metric.idx"
        self.replace(f"analysis/parts/{index}", *(b"X\0\0" + struct.pack("<Q", n) for n in (1, 2)))
        self.assert_too_new(f"{ANALYZE} --merge", index)
        self.replace("analysis/parts/worker0.json", b'"format":1', b'"format":2')
        self.assert_too_new(f"{ANALYZE} --merge", "worker0.json")

    def test_a_newer_protocol_is_refused(self):
        self.replace("target-log.txt", b'"protocol": 1', b'"protocol": 2')
        done = self.shardsim("run", "scenario.json", "--target", REPLAY, status=2)
        self.assertIn("is 2, but this shardsim speaks version 1", done.stderr)

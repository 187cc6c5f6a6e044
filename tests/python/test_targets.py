"""`run --target` and `fuzz --target`, against a target that is right or wrong in known ways."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = str(Path(os.environ["SHARDSIM"]).absolute())
EXAMPLE = shlex.join([sys.executable, "-S", str(ROOT / "fixtures/targets/example.py")])
SCENARIO = """
world_size = 3
steps = 3
batch_size = 4
[[tables]]
name = "item"
num_embeddings = 31
embedding_dim = 4
sharding_type = "row_wise"
"""
MCH = [
    "steps=6",
    "tables.item.num_embeddings=9",
    "tables.item.managed_collision={eviction_interval=1, input_hash_size=40}",
    "tables.item.distribution=uniform",
    "optimizer.type=rowwise_adagrad",
]


def varied(traits):
    script = Path(__file__).with_name("varied_target.py")
    path = f"PYTHONPATH={ROOT}/fixtures/targets"
    return shlex.join(["env", path, sys.executable, "-BS", str(script), *traits.split()])


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


class TargetTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "model.toml").write_text(SCENARIO)

    def call(self, status, *words, **variables):
        done = subprocess.run(
            [PROGRAM, *words],
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr

    def judge(self, status, traits, *settings, flags=()):
        """The only run, with its checks by name; or the error."""
        words = [word for setting in settings for word in ("--set", setting)]
        result = self.call(
            status, "run", "model.toml", "--json", "--target", varied(traits), *words, *flags
        )
        if "error" in result:
            return result["error"]
        run = result["runs"][0]
        return run | {"checks": {check["name"]: check for check in run["checks"]}}

    def assert_caught(self, check, traits, *settings):
        run = self.judge(1, traits, *settings)
        self.assertIn(check, [finding["check"] for finding in run["findings"]], traits)
        return run

    def passed(self, run):
        return {name for name, check in run["checks"].items() if check["status"] == "pass"}


class RightTargets(TargetTest):
    def test_the_example_gives_the_librarys_digest(self):
        path = str(ROOT / "fixtures/scenarios/sharding-types.toml")
        own = self.call(0, "run", path, "--json")["runs"][0]
        theirs = self.call(0, "run", path, "--json", "--target", EXAMPLE)["runs"][0]
        self.assertEqual(theirs["target"], "example 1.0")
        self.assertEqual(theirs["tables"], own["tables"])
        self.assertEqual(theirs["digest"], own["digest"])

    def test_the_verdict_names_the_target(self):
        text = self.call(0, "run", "model.toml", "--target", EXAMPLE)
        self.assertIn("target example 1.0, device cpu", text)

    def test_checks_without_observations_are_skipped_with_a_reason(self):
        run = self.judge(0, "outputs-only")
        always = {"preflight", "shape-invariants", "reference-forward", "no-deadlock", "rank-error"}
        self.assertEqual(self.passed(run), always)
        self.assertEqual(run["verified_steps"], 3)
        self.assertIn("no state", run["checks"]["reference-update"]["reason"])
        self.assertIn("no layouts", run["checks"]["exact-cover"]["reason"])
        self.judge(1, "outputs-only", flags=["--require", "reference-update"])

    def test_all_observations_are_compared(self):
        run = self.judge(0, "rich", *MCH, "eval_steps=[4]")
        seen = {"global-size-agreement", "exact-cover", "id-routing", "reference-update"}
        self.assertLess(seen | {"eviction-reset", "read-only"}, self.passed(run))
        self.assertGreater(run["activity"][0]["trained_evictions"], 0)

    def test_an_unseen_inexact_update_ends_the_run(self):
        run = self.judge(3, "outputs-only", "arithmetic=float")
        self.assertEqual(run["verified_steps"], 1)
        self.assertEqual([each["kind"] for each in run["unchecked"]], ["unknown-state"])
        self.judge(0, "outputs-only", "arithmetic=float", "steps=1")

    def test_row_wise_state_with_empty_shards_and_ranks_that_hold_nothing(self):
        grid = ["world_size=6", "local_world_size=2", "tables.item.sharding_type=grid_shard"]
        grid += ["tables.item.column_sizes=[2, 2]", "tables.item.ranks=[2, 0]"]
        self.judge(
            0, "rich", *grid, "tables.item.num_embeddings=1", "optimizer.type=rowwise_adagrad"
        )

    def test_a_large_table_is_loaded_as_it_is_used(self):
        large = ["tables.item.num_embeddings=5000000029", "tables.item.embedding_dim=512"]
        self.judge(0, "", *large, "batch_size=9", "steps=4")
        self.assert_caught("reference-forward", "narrows-ids", large[0])

    def test_a_files_ids_are_taken_modulo_the_rows(self):
        (self.folder / "ids.csv").write_text("item\n" + "-5\n18446744073709551000\n77\n" * 12)
        self.judge(0, "", flags=["--data", "ids.csv"])

    def test_a_target_may_use_its_own_plan(self):
        run = self.judge(0, "own-plan", flags=["--factory", "mine:plan"])
        self.assertEqual(run["tables"][0]["sharding_type"], "table_wise")
        self.assertIn("--factory mine:plan", run["replay"])

    def test_much_on_standard_error_does_no_harm(self):
        self.judge(0, "logs-a-lot", flags=["--target-log", "log"])
        lines = (self.folder / "log").read_text().splitlines()
        self.assertEqual(json.loads(lines[0].removeprefix("> "))["type"], "hello")
        self.assertIn("noise", lines)

    def test_what_is_unsupported_is_neither_passed_nor_failed(self):
        for traits, setting, reason in [
            ("", "optimizer.type=adam", "adam"),
            ("", "tables.item.samples_per_bag=2", "variable_batch"),
            ("", "pipeline=semi_sync", "pipelines"),
            ("declines-odd-worlds", "seed=2", "odd worlds need a GPU"),
        ]:
            run = self.judge(3, traits, setting)
            self.assertIn(reason, run["skipped"])
            self.assertFalse(run["ok"] or self.passed(run))


class EmptyShards(TargetTest):
    def test_those_at_one_offset_may_be_listed_in_any_order(self):
        table = "name='t', num_embeddings=1, embedding_dim=1, sharding_type='grid_shard'"
        self.judge(0, "", f"tables=[{{{table}, ranks=[1, 2, 0]}}]")


class Differences(TargetTest):
    def test_each_passes_only_if_it_is_declared(self):
        mean = ["tables.item.pooling=mean", "tables.item.bag_length=[3, 7]"]
        decay = (
            "optimizer={type='rowwise_adagrad', weight_decay=0.25, weight_decay_mode='decouple'}"
        )
        for name, settings in {
            "mean_by_reciprocal": mean,
            "divisor_epsilon": mean,
            "mean_by_weight_sum": [*mean, "tables.item.weighted=true", "arithmetic=float"],
            "gradient_divided_first": ["arithmetic=float", "batch_size=2"],
            "data_parallel_updates_all_rows": ["tables.item.sharding_type=data_parallel", decay],
            "mch_routing_by_range": [*MCH, "tables.item.managed_collision={eviction_interval=1}"],
            "mch_history_first_batch": MCH,
            "eviction_fills_half": MCH,
            "eviction_keeps_weights": MCH,
            "eviction_keeps_optimizer_state": MCH,
            "fp16_step_rounded": ["tables.item.data_type=fp16", "arithmetic=float"],
            "max_norm_rounds_twice": [
                "tables.item.data_type=fp16",
                "optimizer={type='rowwise_adagrad', max_norm=0.125, stochastic_rounding=false}",
                "arithmetic=float",
            ],
        }.items():
            with self.subTest(name):
                self.judge(0, f"rich declare {name}", *settings)
                self.judge(1, f"rich {name}", *settings)

    def test_those_of_adam_and_lamb_pass_only_if_they_are_declared(self):
        for kind in "adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb":
            # LAMB scales its direction to the row's norm, so t shows only beside the decay.
            settings = [f"optimizer={{type='{kind}', weight_decay=1.0}}", "eval_steps=[1]"]
            self.judge(0, "adams", *settings)
            for name in "bias_correction_in_fp32", "step_counts_evaluations":
                with self.subTest(kind=kind, name=name):
                    self.judge(0, f"adams declare {name}", *settings)
                    self.assert_caught("reference-update", f"adams {name}", *settings)

    def test_fbgemms_adam_and_lamb_pass_the_fuzzer_and_hide_no_fault(self):
        traits = "adams declare bias_correction_in_fp32 adam_by_reciprocal step_counts_evaluations"
        self.call(0, "fuzz", "--target", varied(traits), "--cases", "100", "--seed", "1")
        decayed = "optimizer={type='adam', eps=0.25}"
        self.assert_caught("reference-update", f"{traits} sums-over-ranks", decayed)

    def test_one_may_hold_for_a_single_table(self):
        self.judge(0, "declare-for-item divisor_epsilon")
        self.judge(
            1,
            "declare-for-item divisor_epsilon",
            "tables=["
            + ",".join(
                f"{{name='{name}', num_embeddings=5, embedding_dim=4}}"
                for name in ("item", "other")
            )
            + "]",
        )

    def test_none_hides_a_fault(self):
        rounding = "declare mean_by_reciprocal divisor_epsilon"
        self.assert_caught("reference-forward", f"{rounding} loses-last-row", "batch_size=32")


class WrongTargets(TargetTest):
    def test_each_fault_fails_its_check(self):
        wide_ids = f"tables.item.managed_collision.input_hash_size={2**62}"
        for check, traits, settings in [
            ("global-size-agreement", "size-from-local", []),
            ("exact-cover", "leaves-gap", []),
            ("exact-cover", "own-plan leaves-gap", []),
            ("shape-invariants", "drops-sample", []),
            ("shape-invariants", "moves-shard", []),
            ("reference-forward", "gives-nan", []),
            ("reference-forward", "outputs-only sums-over-ranks", []),
            ("reference-update", "sums-over-ranks", []),
            ("reference-update", "writes-stray-row", []),
            ("reference-update", "drops-shard", []),
            ("replica-agreement", "copy-drifts", ["tables.item.sharding_type=data_parallel"]),
            ("read-only", "evaluation-writes", ["eval_steps=[1]"]),
            ("id-routing", "rich shifts-remapped", MCH),
            ("eviction-reset", "rich miscounts-residents", MCH),
            ("lossless-integers", "rich narrows-residents", [*MCH, wide_ids]),
        ]:
            with self.subTest(traits):
                self.assert_caught(check, traits, *settings)

    def test_an_error_is_a_finding(self):
        finding = self.assert_caught("rank-error", "raises")["findings"][0]
        self.assertEqual((finding["kind"], finding["ranks"]), ("TooMany", [1]))
        self.assertNotIn("\x1b", self.call(1, "run", "model.toml", "--target", varied("raises")))

    def test_a_script_gets_the_conversation_and_the_wrong_element(self):
        self.judge(1, "gives-nan", flags=["--script", "repro.json"])
        request = json.loads((self.folder / "repro.json").read_text())
        self.assertEqual([step["step"] for step in request["steps"]], [0])
        weights = request["case"]["load"]["item"]["weights"]
        right = sum(
            weights[row][0] for row in request["steps"][0]["ranks"][2]["features"][0]["ids"][0]
        )
        element = {
            "tensor": "output",
            "rank": 2,
            "row": 0,
            "column": 0,
            "low": right,
            "high": right,
        }
        self.assertEqual(request["finding"]["element"], element)

    def test_an_illegal_batch_is_the_users_error(self):
        (self.folder / "ids.csv").write_text("item\n" + "77\n" * 40)
        error = self.judge(2, "", "tables.item.bounds_check=error", flags=["--data", "ids.csv"])
        self.assertIn("77", error["cause"])


class Misbehaviour(TargetTest):
    def assert_no_process_is_left(self):
        pids = (self.folder / "pids").read_text().split()
        self.assertEqual([pid for pid in pids if is_alive(pid)], [])

    def test_nonsense_is_an_error_that_names_its_place(self):
        for traits, words in [
            ("chatters", "Loading the model..."),
            ("floods", "without ending its line"),
            ("gives-text", "ranks[2].outputs[0][0][0] must be a number"),
            ("drops-rank", "ranks has 2 items for 3 ranks"),
            ("misspells", 'differences[0] is "mean_by_magic"'),
            ("from-the-future", "speaks version 1"),
        ]:
            with self.subTest(traits):
                self.assertIn(words, self.judge(2, f"{traits} leaves-child")["cause"])
                self.assert_no_process_is_left()

    def test_a_crash_is_a_finding_with_the_last_words(self):
        message = self.assert_caught("rank-error", "crashes leaves-child")["findings"][0]["message"]
        self.assertIn("the last words", message)
        self.assert_no_process_is_left()

    def test_a_target_that_crashed_is_started_again(self):
        words = ["run", "model.toml", "--json", "--world", "2,1", "--target", varied("crashes")]
        self.assertEqual([run["ok"] for run in self.call(1, *words)["runs"]], [False, True])

    def test_a_hang_is_a_finding(self):
        hello = '{"type": "hello", "protocol": 1, "name": "sleeper", "version": "1"}'
        command = f"read -r line; sleep 600 & echo $$ $! >pids; echo '{hello}'; wait"
        result = self.call(1, "run", "model.toml", "--json", "--target", command, "--timeout", "1")
        self.assertEqual(result["runs"][0]["findings"][0]["kind"], "hang")
        self.assert_no_process_is_left()

    def test_nothing_outlives_a_killed_shardsim(self):
        words = [PROGRAM, "fuzz", "--target", varied("hangs leaves-child")]
        with subprocess.Popen(words, cwd=self.folder) as process:
            while not (self.folder / "hanging").exists() and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 60
        pids = (self.folder / "pids").read_text().split()
        while any(map(is_alive, pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assert_no_process_is_left()

    def test_a_target_that_cannot_start_says_why(self):
        self.assertIn("Install the frobnicator", self.judge(3, "unavailable")["cause"])
        self.assertIn("no module no", self.judge(2, "", flags=["--factory", "no:such"])["remedy"])
        self.assertIn("not found", self.call(3, "run", "model.toml", "--target", "./absent"))
        words = ["run", "model.toml", "--target", "torchrec"]
        self.assertIn("SHARDSIM_PYTHON", self.call(3, *words, SHARDSIM_PYTHON="./absent"))

    def test_flags_that_do_not_go_together(self):
        self.assertIn("needs a target", self.call(2, "run", "model.toml", "--factory", "a:b"))
        self.assertIn("--schedules", self.judge(2, "", flags=["--schedules", "2"])["cause"])


class Fuzzing(TargetTest):
    def fuzz(self, status, target, *flags):
        return self.call(status, "fuzz", "--json", "--target", target, *flags)

    def test_the_example_passes(self):
        result = self.fuzz(0, EXAMPLE, "--cases", "60")
        self.assertEqual((result["target"], result["cases"]), ("example 1.0", 60))
        self.assertEqual(result["coverage"]["checks"]["exact-cover"], 0)
        self.assertGreater(result["coverage"]["checks"]["reference-update"], 40)

    def test_only_what_is_declared_is_generated(self):
        self.fuzz(0, varied("narrow"), "--cases", "30", "--target-log", "log")
        lines = (self.folder / "log").read_text().splitlines()
        cases = [json.loads(line[2:]) for line in lines if line.startswith('> {"type":"case"')]
        self.assertEqual(len(cases), 30)
        self.assertEqual({case["world_size"] for case in cases}, {1, 2, 3})
        for table in (table for case in cases for table in case["tables"]):
            self.assertEqual((table["sharding_type"], table["pooling"]), ("column_wise", "sum"))
            self.assertLess(table["num_embeddings"], 2**20)
            self.assertEqual({shard["sizes"][1] % 4 for shard in table["shards"]}, {0})

    def test_declined_cases_are_counted_apart(self):
        target = varied("declines-odd-worlds")
        result = self.fuzz(0, target, "--cases", "12", "--world", "2,3")
        self.assertEqual(result["cases"] + result["skipped_cases"], 12)
        reason = "the target declines: odd worlds need a GPU"
        self.assertEqual(result["skipped"], {reason: result["skipped_cases"]})
        self.assertFalse(self.fuzz(3, target, "--cases", "3", "--world", "3")["ok"])

    def test_a_failure_is_shrunk_by_one_process_and_replays(self):
        target = varied("sums-over-ranks counts-starts")
        (failure,) = self.fuzz(1, target, "--fail-fast")["failures"]
        self.assertEqual(
            [failure[key] for key in ("ranks", "tables", "steps", "ids")], [2, 1, 1, 1]
        )
        # For the hello, the search, the shrinking and the script.
        self.assertEqual((self.folder / "starts").read_text(), "xxxx")
        self.call(1, *shlex.split(failure["replay"])[1:])
        self.call(0, "run", failure["scenario"], "--target", EXAMPLE)
        script = json.loads((self.folder / failure["script"]).read_text())
        self.assertEqual(script["finding"]["message"], failure["message"])

    def test_errors_are_told_apart_by_kind(self):
        failures = self.fuzz(1, varied("raises"), "--cases", "8", "--world", "2,5")["failures"]
        worlds = {
            failure["kind"]: tomllib.loads((self.folder / failure["scenario"]).read_text())
            for failure in failures
        }
        self.assertEqual(worlds["Pair"].get("world_size", 2), 2)
        self.assertEqual(worlds["TooMany"]["world_size"], 3)

    def test_a_target_cannot_choose_where_its_script_goes(self):
        (failure,) = self.fuzz(1, varied("raises escapes-folder"), "--fail-fast")["failures"]
        self.assertIsNone(failure["script"])
        self.assertIn("suffix", failure["remark"])

    def test_nonsense_is_a_failure(self):
        result = self.fuzz(1, varied("chatters"), "--cases", "1", "--no-shrink")
        self.assertEqual(result["failures"][0]["check"], "protocol")

    def test_around_a_model(self):
        self.assertEqual(
            self.fuzz(0, EXAMPLE, "--around", "model.toml", "--cases", "9")["cases"], 9
        )
        result = self.fuzz(2, varied("narrow"), "--around", "model.toml")
        self.assertIn("does not support", result["error"]["cause"])

    def test_known_faults_of_torchrec_can_be_avoided(self):
        self.fuzz(0, EXAMPLE, "--cases", "20", "--avoid-known", "--target-log", "log")
        lines = (self.folder / "log").read_text().splitlines()
        cases = [json.loads(line[2:]) for line in lines if line.startswith('> {"type":"case"')]
        tables = [table for case in cases for table in case["tables"]]
        fused = [
            table
            for table in tables
            if table["compute_kernel"] != "dense" and table["sharding_type"] != "data_parallel"
        ]
        self.assertEqual({table["embedding_dim"] % 4 for table in fused}, {0})


if __name__ == "__main__":
    unittest.main()

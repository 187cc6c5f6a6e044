"""A pass stands only for what ran, and could have failed."""

import json
import shlex
import sys
import tomllib
import xml.etree.ElementTree as ElementTree
from pathlib import Path

from command_case import CommandCase

import shardsim

ROOT = Path(__file__).resolve().parents[2]
BUGS = ROOT / "fixtures/bugs"
MODEL = """
steps = 2
batch_size = 8
[[tables]]
name = "item"
num_embeddings = 101
embedding_dim = 4
sharding_type = "row_wise"
"""
SECOND_TABLE = """
[[tables]]
name = "user"
num_embeddings = 31
embedding_dim = 4
sharding_type = "table_wise"
"""
TINY_RATE = ["arithmetic=float", "optimizer.learning_rate=1e-12"]
NEVER_UPDATES = f"""
import sys
sys.path.insert(0, {str(ROOT / "fixtures/targets")!r})
import example
example.Table.update = lambda *arguments: None
example.Target().serve()
"""


def sets(*settings):
    return [word for setting in settings for word in ("--set", setting)]


SMALL = '[[tables]]\nname = "t"\nnum_embeddings = 8\nembedding_dim = 4\n'


class VerdictCase(CommandCase):
    def setUp(self):
        super().setUp()
        self.write("model.toml", MODEL)
        self.write("clicks.csv", "label,item\n" + "".join(f"{i % 2},{i}\n" for i in range(64)))

    def run_of(self, *words, status=0, scenario="model.toml"):
        result = self.result("run", scenario, *words, status=status)
        verdict = {0: "pass", 1: "fail", 3: "unchecked"}[status]
        self.assertEqual((result["verdict"], result["ok"]), (verdict, status == 0))
        (run,) = result["runs"]
        self.assertEqual((run["verdict"], run["ok"]), (verdict, status == 0))
        return run | {"checks": {check["name"]: check for check in run["checks"]}}

    def assert_unchecked(self, kind, *words, **options):
        run = self.run_of(*words, status=3, **options)
        self.assertEqual([each["kind"] for each in run["unchecked"]], [kind])
        self.assertEqual(run["findings"], [])


class ChecksAwaitTheirEvent(VerdictCase):
    def assert_unmet(self, check, reason, *words):
        self.assertEqual(self.run_of(*words)["checks"][check]["status"], "skipped")
        (unmet,) = self.run_of(*words, "--require", check, status=1)["unmet"]
        self.assertIn(reason, unmet)

    def test_eviction_reset_takes_an_eviction(self):
        roomy = sets("tables.item.managed_collision={}", "tables.item.num_embeddings=100000")
        self.assert_unmet("eviction-reset", "no trained row was evicted", *roomy, "--steps", 4)
        small = sets(
            "tables.item.managed_collision.eviction_policy=lru", "tables.item.num_embeddings=7"
        )
        self.run_of(*small, "--steps", 8, "--require", "eviction-reset")

    def test_the_readmes_example_evicts_on_every_world(self):
        line = next(
            line
            for line in (ROOT / "README.md").read_text().splitlines()
            if line.startswith("./shardsim run")
        )
        _, command, path, *flags = line.split()
        runs = self.result(command, ROOT / path, *flags, "--require", "eviction-reset")["runs"]
        self.assertEqual([run["activity"][0]["trained_evictions"] > 0 for run in runs], [True] * 8)

    def test_reference_update_takes_a_weight_that_moves(self):
        for settings in [
            TINY_RATE,
            [*TINY_RATE, "optimizer.type=adagrad"],  # Its state moves, and its weights do not.
            ["optimizer.learning_rate=0"],
            ["data.bag_length=0"],
        ]:
            self.assert_unmet("reference-update", "large enough", *sets(*settings))
        self.run_of("--require", "reference-update")

    def test_a_target_that_never_updates_does_not_pass_at_any_rate(self):
        script = self.write("idle.py", NEVER_UPDATES)
        target = ["--target", shlex.join([sys.executable, "-BS", script])]
        findings = self.run_of(*target, status=1)["findings"]
        self.assertEqual([each["check"] for each in findings], ["reference-update"])
        self.assert_unmet("reference-update", "large enough", *target, *sets(*TINY_RATE))

    def test_lossless_integers_takes_an_id_that_a_float_cannot_hold(self):
        self.assert_unmet("lossless-integers", "2^24")
        self.run_of(
            *sets("tables.item.num_embeddings=5000000000"), "--require", "lossless-integers"
        )

    def test_happens_before_takes_two_streams(self):
        self.assert_unmet("happens-before", "no two streams")
        self.run_of(*sets("pipeline=sparse_dist"), "--require", "happens-before")

    def test_a_table_that_a_passing_check_never_saw_is_named(self):
        self.write("model.toml", MODEL + SECOND_TABLE)
        self.assertEqual(self.run_of()["not_covered"], [])
        for kind, setting in {
            "reference-update": "tables.user.optimizer.learning_rate=0",
            "no-ids": "tables.user.bag_length=0",
            "eviction-reset": "tables.user.managed_collision={eviction_interval=9}",
            "bounds_check": "tables.user.bounds_check=replace",
            "weight_init": "tables.user.weight_init_max=2",
        }.items():
            (gap,) = self.run_of(*sets(setting))["not_covered"]
            self.assertEqual((gap["kind"], gap["table"]), (kind, "user"))

    def test_keys_that_a_run_leaves_aside_are_named(self):
        for kind, words in {
            "steps": ["--data", "clicks.csv", "--steps", 9],
            "samples_per_bag": ["--data", "clicks.csv", *sets("data.samples_per_bag=2")],
            "pipeline": ["--steps", 1, *sets("pipeline=prefetch")],
            "model": sets("model=true"),
        }.items():
            self.assertEqual([gap["kind"] for gap in self.run_of(*words)["not_covered"]], [kind])

    def test_a_limit_is_covered_only_once_something_reaches_it(self):
        positions = "tables.item.feature_processor={{truncate=true, max_length={}}}"
        for kind, setting, far, near in [
            ("max_gradient", "optimizer.max_gradient={}", 1000, 0.125),
            ("max_norm", "optimizer={{type='rowwise_adagrad', max_norm={}}}", 1000, 0.125),
            ("truncate", positions, 8, 2),
        ]:
            (gap,) = self.run_of(*sets(setting.format(far)))["not_covered"]
            self.assertEqual(gap["kind"], kind)
            self.assertEqual(self.run_of(*sets(setting.format(near)))["not_covered"], [])

    def test_rows_that_a_world_size_leaves_unsplit_are_named(self):
        hosts = ["world_size=4", "local_world_size=2", "tables.item.sharding_type=table_row_wise"]
        self.assertEqual(self.run_of(*sets(*hosts), "--world", 6)["not_covered"], [])
        (gap,) = self.run_of(*sets(*hosts), "--world", 5)["not_covered"]
        self.assertEqual((gap["kind"], gap["table"]), ("sharding_type", "item"))

    def test_a_fault_that_ran_and_did_no_harm_is_named(self):
        line = [*sets("tables.item.pooling=mean"), "--inject", "mean-divided-per-shard"]
        (gap,) = self.run_of(*line, "--world", 1)["not_covered"]
        self.assertEqual(gap["kind"], "inject")
        report = self.shardsim("run", "model.toml", *line, "--world", "2,1", status=1).stdout
        self.assertNotRegex(report, "read-only .* stopped at its first finding")

    def test_layouts_alone_do_not_rule_out_a_hang(self):
        self.run_of("--metadata-only", "--require", "no-deadlock", status=1)

    def test_misses_before_a_checkpoint_are_not_those_of_the_run(self):
        remapper = "tables.item.managed_collision={kind='mch', eviction_interval=2}"
        for after_step, count in [(0, 1), (1, 0)]:
            line = sets(remapper, "steps=3", "batch_size=64", f"checkpoint.after_step={after_step}")
            said = [each["message"] for each in self.run_of(*line)["warnings"]]
            said = [text for text in said if "every id missed" in text]
            self.assertEqual([text[-23:] for text in said], ["(before the checkpoint)"] * count)

    def test_a_setting_of_something_that_is_switched_off_is_named(self):
        self.write("model.toml", MODEL + SECOND_TABLE)
        remapper = "tables.item.managed_collision."
        mpzch = remapper + "kind=mpzch"
        for kind, *settings in [
            ("stochastic_rounding", "optimizer.stochastic_rounding=true"),
            ("cache_load_factor", "tables.user.cache_load_factor=0.5"),
            ("min_partition", "tables.user.min_partition=4"),
            ("decay_exponent", remapper + "decay_exponent=3"),
            ("single_ttl", mpzch, remapper + "single_ttl=3"),
            ("percent_reserved_slots", mpzch, remapper + "percent_reserved_slots=30"),
            ("shared-feature", "tables.*.feature_names=['f']", "tables.user.bag_length=20"),
            ("zipf_exponent", "tables.item.distribution=zipf", "tables.user.zipf_exponent=2"),
            ("qcomms", "qcomms.forward_precision=bf16", "tables.*.sharding_type=data_parallel"),
            ("qcomms", "qcomms.backward_precision=fp16", "world_size=1"),
            ("forward_loss_scale", "qcomms.forward_loss_scale=128"),
            ("backward_loss_scale", "qcomms.backward_loss_scale=128"),
            ("replication", "replication.sync_interval=5"),
        ]:
            gaps = self.run_of(*sets(*settings))["not_covered"]
            self.assertIn(kind, [gap["kind"] for gap in gaps])

    def test_read_only_takes_an_update_that_would_show(self):
        evaluates = sets("eval_steps=[1]")
        self.run_of(*evaluates, "--require", "read-only")
        for settings in [["optimizer.learning_rate=0"], TINY_RATE]:
            self.assert_unmet("read-only", "changed nothing", *evaluates, *sets(*settings))


class WhatNeverHappened(VerdictCase):
    def test_semi_sync_whose_only_overlap_a_save_drains(self):
        stale = sets("pipeline=semi_sync")
        self.assertNotIn("stale", str(self.run_of(*stale)["not_covered"]))
        drained = self.run_of(*stale, *sets("checkpoint.after_step=0"))
        self.assertIn("stale lookups", str(drained["not_covered"]))

    def test_what_takes_steps_when_only_the_layouts_are_checked(self):
        self.assert_unchecked("dead_rank", "--metadata-only", *sets("faults.dead_rank=1"))
        self.assert_unchecked("checkpoint", "--metadata-only", *sets("checkpoint.after_step=0"))

    def test_a_mode_of_decay_that_the_optimizer_lacks(self):
        adam = "optimizer={type='adam', weight_decay=0.25, weight_decay_mode='l2'}"
        self.assert_unchecked("weight_decay_mode", *sets(adam))

    def test_each_key_is_unchecked_until_it_takes_effect(self):
        stale = "pipeline=semi_sync"
        rowwise = "optimizer.type=rowwise_adagrad"
        decay = "optimizer.weight_decay=0.25"
        fault = "checkpoint={write_fault='failed_write', fault_operation=%d}"
        for kind, never, happens in [
            ("eval_steps", ["eval_steps=[0, 2]"], ["eval_steps=[0, 1]"]),
            ("start_batch", [stale, "start_batch=1"], [stale, "start_batch=1", "steps=3"]),
            ("weight_decay", [decay], [decay, "optimizer.type=adam"]),
            ("weight_decay", [decay, rowwise], [decay, rowwise, "optimizer.weight_decay_mode=l2"]),
            ("momentum", ["optimizer.momentum=0.9"], ["optimizer={type='lars', momentum=0.9}"]),
            ("max_norm", ["optimizer.max_norm=1"], ["optimizer.max_norm=1", rowwise]),
            (
                "zipf_exponent",
                ["data.zipf_exponent=2"],
                ["data={zipf_exponent=2, distribution='zipf'}"],
            ),
            ("write_fault", [fault % 10000], [fault % 1]),
            ("nothing-compared", ["batch_size=0"], ["batch_size=[0, 1]"]),
        ]:
            with self.subTest(kind):
                self.assert_unchecked(kind, *sets(*never))
                self.run_of(*sets(*happens))

    def test_steps_go_on_over_a_checkpoint(self):
        self.run_of(*sets("checkpoint.after_step=0", "eval_steps=[1]"))
        self.assert_unchecked("eval_steps", *sets("checkpoint.after_step=0", "eval_steps=[2]"))
        self.run_of("--save", "saved")
        resumed = self.run_of("--load", "saved", *sets("eval_steps=[1, 3]"))
        self.assertIn("eval_steps 1 never happened", str(resumed["not_covered"]))
        self.assert_unchecked("eval_steps", "--load", "saved", *sets("eval_steps=[0, 1]"))
        self.assert_unchecked("eval_steps", "--load", "saved", *sets("eval_steps=[4]"))

    def test_a_dead_rank_dies_or_is_unchecked(self):
        dead = "faults={dead_rank=1, dies_at_operation=%d}"
        self.assert_unchecked("dead_rank", *sets(dead % 100000))
        (finding,) = self.run_of(*sets(dead % 5), status=1)["findings"]
        self.assertEqual((finding["check"], finding["ranks"]), ("rank-error", [1]))

    def test_a_file_that_gave_nothing(self):
        self.write("empty.csv", "label,item\n" + "1,\n" * 64)
        self.assert_unchecked("no-ids", "--data", "empty.csv")
        batches = "[[batches]]\nfeatures = { item = [[1]] }\n"
        self.write("both.toml", 'data.path = "clicks.csv"\n' + MODEL + batches)
        self.assert_unchecked("data.path", scenario="both.toml")
        late = sets("eval_steps=[7]")
        self.assert_unchecked("eval_steps", "--data", "clicks.csv", "--steps", 9, *late)

    def test_sort_by_without_a_file_is_bad_input(self):
        error = self.result("run", "model.toml", *sets("data.sort_by=time"), status=2)["error"]
        self.assertIn("sort_by", error["cause"])

    def test_a_finding_and_an_unmet_requirement_come_first(self):
        late = sets("eval_steps=[9]")
        self.run_of(*late, "--require", "read-only", status=1)
        self.run_of(*late, *sets("faults.dead_rank=0"), status=1)

    def test_one_unchecked_world_is_enough(self):
        words = ["--data", "clicks.csv", "--steps", 4, *sets("eval_steps=[3]"), "--world", "2,4"]
        result = self.result("run", "model.toml", *words, status=3)
        self.assertEqual([run["verdict"] for run in result["runs"]], ["pass", "unchecked"])

    def test_train(self):
        line = ["train", "model.toml", "--data", "clicks.csv"]
        self.assertEqual(self.result(*line, *sets("pipeline=semi_sync"))["verdict"], "pass")
        for kind, settings in {
            "weight_decay": ["optimizer.weight_decay=0.1"],
            "start_batch": ["pipeline=semi_sync", "start_batch=50"],
        }.items():
            result = self.result(*line, *sets(*settings), status=3)
            self.assertEqual((result["verdict"], result["ok"]), ("unchecked", False))
            self.assertEqual([each["kind"] for each in result["unchecked"]], [kind])
            last = self.shardsim(*line, *sets(*settings), status=3).stdout.splitlines()[-1]
            self.assertEqual(last, f"UNCHECKED it trained without {kind}")


class InjectedBugs(VerdictCase):
    def test_a_fault_whose_feature_the_model_lacks_is_unchecked(self):
        reached = set()
        for bug in self.result("repro", "--list")["bugs"]:
            if not bug["injectable"]:
                continue
            result = shardsim.run(self.folder / "model.toml", inject=bug["id"])
            if result.verdict != "unchecked":
                reached.add(bug["id"])
        self.assertEqual(
            reached,
            {
                "ckpt-empty-shard-displaces-real-shard",
                "ckpt-rank-without-shard-reports-empty-shape",
                "grouped-outputs-labelled-in-config-order",
                "pipeline-batch-left-on-host",
                "pipeline-polls-exhausted-loader",
                "pipeline-ranks-run-out-at-different-steps",
                "rw-fewer-rows-than-ranks",
            },
        )

    def test_a_fault_that_runs_and_gives_right_values_passes(self):
        bypassed = set()
        for bug in self.result("repro", "--list")["bugs"]:
            if not bug["injectable"]:
                continue
            near_miss = tomllib.loads((BUGS / bug["id"] / "bug.toml").read_text()).get("near_miss")
            if near_miss is None:
                continue
            scenario = BUGS / bug["id"] / "scenario.toml"
            result = shardsim.run(scenario, inject=bug["id"], flags=sets(*near_miss["set"]))
            if not result:
                self.assertIn("never ran", str(result))
                bypassed.add(bug["id"])
        # These near misses take away the very feature that the bug is about.
        self.assertEqual(
            bypassed,
            {
                "ckpt-mch-reshard-off-old-boundaries",
                "ckpt-optimizer-step-count-not-saved",
                "fp-weight-gradient-divided-twice",
                "mch-eval-advances-eviction-clock",
                "pipeline-batch-left-on-host",
                "pipeline-hybrid-loses-queued-eval-batches",
                "pipeline-lookup-not-ordered-after-input-dist",
                "pool-device-move-result-discarded",
            },
        )

    def test_layouts_alone_reach_no_kernel(self):
        words = [*sets("tables.item.pooling=mean"), "--inject", "mean-divided-per-shard"]
        self.assert_unchecked("inject", *words, "--metadata-only")
        self.run_of(*words, "--world", 1)

    def test_a_fault_that_only_another_process_runs(self):
        words = ["--backend", "mpi", "--inject", "mean-divided-per-shard"]
        self.assert_unchecked("inject", *words)
        whole = ["tables.item.pooling=mean", "tables.item.sharding_type=table_wise"]
        self.run_of(*words, *sets(*whole, "tables.item.ranks=[1]"))

    def test_fuzzing(self):
        line = ["fuzz", "--around", "model.toml", "--cases", 3, "--jobs", 1, "--inject"]
        result = self.result(*line, "mch-global-size-from-local", status=3)
        self.assertEqual(
            (result["verdict"], result["unchecked"][0]["kind"]), ("unchecked", "inject")
        )
        self.assertEqual(
            self.result(*line, "grouped-outputs-labelled-in-config-order")["unchecked"], []
        )
        self.write("model.toml", "optimizer.weight_decay = 0.5\n" + MODEL)
        self.assertEqual(self.result(*line[:-1], status=3)["unchecked"][0]["kind"], "weight_decay")

    def test_layouts_alone_say_nothing_of_a_fault_in_the_weights(self):
        model = self.write("dp.toml", SMALL + 'sharding_type = "data_parallel"\n')
        line = ["--metadata-only", "--inject", "data-parallel-replicas-initialised-apart"]
        (run,) = self.result("run", model, *line, status=3)["runs"]
        self.assertEqual([each["kind"] for each in run["unchecked"]], ["inject"])

    def test_the_analyzer(self):
        bug = "analyzer-ignores-given-worker-id"
        line = ["analyze", BUGS / bug / "analysis.toml", "--verify", "--inject", bug]
        self.assertEqual(
            self.result(*line, *sets("worker_ranks=[]"), status=3)["verdict"], "unchecked"
        )
        self.assertEqual(self.result(*line, *sets("worker_ranks=[0, 1, 2, 3]"))["verdict"], "pass")


class FuzzingAModel(VerdictCase):
    def around(self, keys, *words, status):
        model = self.write("small.toml", keys + "\n" + SMALL)
        return self.result("fuzz", "--around", model, "--cases", 4, *words, status=status)

    def test_it_says_when_the_models_own_world_is_left_out(self):
        (note,) = self.around("world_size = 5", "--world", "1..2", status=0)["not_covered"]
        self.assertIn("world size of 5", note)
        self.assertEqual(self.around("world_size = 5", "--world", 5, status=0)["not_covered"], [])

    def test_it_says_when_too_few_cases_leave_a_world_without_the_model_itself(self):
        (note,) = self.around("world_size = 2", "--world", "1..3", status=0)["not_covered"]
        self.assertIn("on 1 of the world sizes, which takes 5 cases", note)

    def test_it_gives_the_warnings_of_a_run(self):
        keys = "batches = [{ features = { t = [[77]] } }]\n"
        model = self.write("small.toml", keys + SMALL + 'bounds_check = "replace"\n')
        line = ["fuzz", "--around", model, "--cases", 4, "--world", "1..2"]
        warnings = self.result(*line)["warnings"]
        (run,) = self.result("run", model)["runs"]
        self.assertEqual(warnings, run["warnings"])
        self.assertIn("outside the table", warnings[0]["message"])

    def test_it_is_unchecked_where_a_run_is_or_a_rank_dies(self):
        for kind, keys in {
            "eval_steps": "eval_steps = [90]",
            "nothing-compared": "steps = 0",
            "dead_rank": "faults = { dead_rank = 1 }",
        }.items():
            with self.subTest(kind):
                unchecked = self.around(keys, status=3)["unchecked"]
                self.assertEqual([each["kind"] for each in unchecked], [kind])

    def test_it_is_unchecked_where_the_target_cannot_run_the_model_itself(self):
        target = [
            "--target",
            shlex.join([sys.executable, str(ROOT / "fixtures/targets/example.py")]),
        ]
        self.around("", *target, status=0)
        unchecked = self.around('pipeline = "sparse_dist"', *target, status=3)["unchecked"]
        (run,) = self.result("run", "small.toml", *target, status=3)["runs"]
        self.assertEqual(unchecked, run["unchecked"])
        self.assertIn("pipelines", unchecked[0]["message"])

    def test_a_bad_id_of_its_own_is_bad_input(self):
        error = self.around("batches = [{ features = { t = [[77]] } }]", status=2)["error"]
        self.assertIn("77", error["message"])

    def test_collection_parity_can_be_required(self):
        for keys, status in (
            ("[collection]", 0),
            ("", 1),
            ("[collection]\n[data]\nbag_length = 0", 1),
        ):
            model = self.write("small.toml", keys + "\n" + SMALL)
            self.result("run", model, "--require", "collection-parity", status=status)


class ErrorsAndHangs(VerdictCase):
    def test_each_has_its_own_check_on_every_backend(self):
        for backend in [[], ["--backend", "mpi", "--timeout", 5]]:
            for check, bug in {
                "rank-error": "pipeline-polls-exhausted-loader",
                "no-deadlock": "pipeline-ranks-run-out-at-different-steps",
            }.items():
                with self.subTest(check, backend=backend):
                    scenario = BUGS / bug / "scenario.toml"
                    run = self.run_of("--inject", bug, *backend, status=1, scenario=scenario)
                    self.assertEqual([each["check"] for each in run["findings"]], [check])
                    other = "no-deadlock" if check == "rank-error" else "rank-error"
                    self.assertEqual(run["checks"][other]["status"], "skipped")


class Reports(VerdictCase):
    NOTES = '[assumed]\nbatch_size = "the <default>"\n[dropped]\n"dense layers" = "not imported"\n'

    def test_every_report_says_what_never_happened(self):
        words = ["run", "model.toml", *sets("eval_steps=[9]"), "--junit", "junit.xml"]
        text = self.shardsim(*words, "--html", "page.html", status=3).stdout
        self.assertRegex(text.splitlines()[-1], "^UNCHECKED on 2 ranks: eval_steps")
        reason = "eval_steps 9 never happened"
        self.assertIn(reason, text)
        (suite,) = ElementTree.parse(self.folder / "junit.xml").getroot()
        self.assertEqual((suite.get("errors"), suite.get("failures")), ("1", "0"))
        self.assertIn(reason, suite.find("testcase[@name='unchecked']/error").text)
        page = (self.folder / "page.html").read_text()
        data = json.loads(page.split('id="data">')[1].split("</script>")[0])
        self.assertEqual(data["verdict"], "unchecked")
        self.assertIn(reason, data["runs"][0]["unchecked"][0]["message"])

    def test_every_report_shows_what_an_import_assumed(self):
        self.write("model.toml", MODEL + self.NOTES)
        notes = ["assumed batch_size: the <default>", "dropped dense layers: not imported"]
        lines = self.shardsim("run", "model.toml", "--junit", "junit.xml").stdout.splitlines()
        self.assertEqual(lines[-4:-2], [f"  - {note}" for note in notes])
        self.assertEqual(self.result("run", "model.toml")["not_covered"][-2:], notes)
        output = ElementTree.parse(self.folder / "junit.xml").find("testsuite/system-out").text
        self.assertEqual(output.splitlines(), [f"not covered: {note}" for note in notes])
        failed = self.result("run", "model.toml", *sets("faults.dead_rank=0"), status=1)
        self.assertEqual(failed["not_covered"], notes)
        fuzzed = self.result("fuzz", "--around", "model.toml", "--cases", 1, "--jobs", 1)
        self.assertEqual(fuzzed["not_covered"], notes)

    def test_python(self):
        result = shardsim.run(self.folder / "model.toml", overrides={"eval_steps": [9]})
        self.assertEqual((bool(result), result.verdict, result.findings), (False, "unchecked", ()))
        with self.assertRaisesRegex(AssertionError, r"(?s)UNCHECKED.*eval_steps 9 never happened"):
            shardsim.assert_ok(result)
        self.assertIn("read-only", shardsim.run(self.folder / "model.toml").not_covered[0])

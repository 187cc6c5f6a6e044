"""`run --as torchrec`: what it finds, and what it will not vouch for."""

import ast
import itertools
import json
import random
import re
import shlex
import subprocess
import sys
import tomllib
import unittest
from pathlib import Path

import skips_of_torchrec
from command_case import PROGRAM, CommandCase
from test_reference_pages import TAKES_KEY

ROOT = Path(__file__).resolve().parents[3]
PASS, FAIL, BAD_INPUT, UNCHECKED = 0, 1, 2, 3
MEAN = "pooling='mean'"
SEQUENCE = "pooling='none'"
MCH = "managed_collision.kind='mch'"
POSITIONS = "feature_processor.max_length=4"
ROW_WISE = "sharding_type='row_wise'"
TABLE_WISE = "sharding_type='table_wise'"
DATA_PARALLEL = "sharding_type='data_parallel'"


def table(name, *keys, rows=31, width=4):
    keys = (f"name='{name}'", f"num_embeddings={rows}", f"embedding_dim={width}", *keys)
    return "{" + ", ".join(keys) + "}"


def scenario(*tables, top=(), world=3, steps=2, batch=4):
    lines = [f"world_size={world}", f"steps={steps}", f"batch_size={batch}", *top]
    return "\n".join([*lines, "tables=[" + ",\n".join(tables) + "]", ""])


def kinds(entries):
    return [entry["kind"] for entry in entries]


class AsCase(CommandCase):
    def outcome(self, text, *flags):
        words = [PROGRAM, "run", self.write("model.toml", text), "--json", *flags]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, check=False)
        return done.returncode, json.loads(done.stdout)

    def judge(self, status, text, *flags, library="torchrec"):
        """The only run. Its check must agree with the exit status."""
        path = text if isinstance(text, Path) else self.write("model.toml", text)
        (run,) = self.result("run", path, "--as", library, *flags, status=status)["runs"]
        (check,) = (each for each in run["checks"] if each["name"] == "as-torchrec")
        expected = {PASS: "pass", FAIL: "fail", UNCHECKED: "skipped"}[status]
        self.assertEqual(check["status"], expected)
        self.assertLessEqual({finding["check"] for finding in run["findings"]}, {"as-torchrec"})
        return run

    def finding(self, kind, text, *flags, **library):
        findings = self.judge(FAIL, text, *flags, **library)["findings"]
        self.assertEqual(kinds(findings), [kind])
        return findings[0]

    def unchecked(self, kind, text, *flags, **library):
        entries = self.judge(UNCHECKED, text, *flags, **library)["unchecked"]
        self.assertIn(kind, kinds(entries))
        return entries[kinds(entries).index(kind)]

    def file_of(self, ids):
        self.write("ids.csv", "a\n" + "".join(f"{each}\n" for each in ids))
        return ["data.path='ids.csv'"]


class KnownFaults(AsCase):
    def test_a_scenario_that_meets_no_rule_passes(self):
        run = self.judge(PASS, scenario(table("a", ROW_WISE), table("b")))
        self.assertEqual((run["unchecked"], run["warnings"]), ([], []))

    def test_a_rule_gives_its_reason_and_a_workaround(self):
        path = self.write("model.toml", scenario(table("a", ROW_WISE, width=6)))
        self.shardsim("run", path)
        text = " ".join(self.shardsim("run", path, "--as", "torchrec", status=FAIL).stdout.split())
        self.assertIn("multiple of 4. Workaround: pad embedding_dim", text)
        self.assertIn("--as torchrec", text)

    def test_each_confirmed_scenario_meets_its_rule_and_its_workaround_passes(self):
        folders = sorted(path.parent for path in ROOT.glob("fixtures/torchrec/*/bug.toml"))
        self.assertGreater(len(folders), 20)
        for folder in folders:
            with self.subTest(folder.name):
                bug = tomllib.loads((folder / "bug.toml").read_text())
                rule, path = bug.get("rule", folder.name), folder / "scenario.toml"
                self.assertIn(rule, kinds(self.judge(FAIL, path)["findings"]))
                if bug.get("cpu_only"):
                    self.unchecked(rule, path, library="torchrec-gpu")
                else:
                    findings = self.judge(FAIL, path, library="torchrec-gpu")["findings"]
                    self.assertIn(rule, kinds(findings))
                if "workaround" in bug:
                    self.judge(PASS, path, *(f"--set={key}" for key in bug["workaround"]))

    def test_a_rule_about_batches_names_the_step(self):
        self.judge(PASS, scenario(table("a", ROW_WISE, SEQUENCE)))
        text = scenario(table("a", ROW_WISE, SEQUENCE), batch=[2, 0])
        self.assertEqual(self.finding("empty-batch", text)["step"], 0)

    def test_uneven_buckets_are_blamed_and_not_the_rows(self):
        mpzch = table("a", "managed_collision={kind='mpzch', total_num_buckets=4}", rows=1000)
        for world in 3, 5:
            self.finding("mpzch-uneven-buckets", scenario(mpzch, world=world))
        self.unchecked("mpzch-needs-cuda", scenario(mpzch, world=4))

    def test_a_collision_checkpoint_on_another_world_names_the_converter(self):
        def resumed(saved, loaded):
            top = [f"checkpoint.world_size={loaded}"]
            return scenario(table("a", MCH, rows=48), top=top, world=saved)

        for worlds in (1, 2), (4, 3):
            message = self.finding("managed-collision-resharded", resumed(*worlds))["message"]
            self.assertIn("`shardsim reshard`", message)
        self.unchecked("checkpoint", resumed(4, 2))

    def test_the_second_world_of_a_checkpoint_is_judged(self):
        text = scenario(table("a", ROW_WISE, rows=5), top=["checkpoint.world_size=8"], world=2)
        self.assertIn("resumed on 8 ranks", self.finding("empty-shard-on-cpu", text)["message"])

    def test_the_second_world_has_its_own_plan_and_batches(self):
        top = ["checkpoint.tables=[{name='a', sharding_type='row_wise'}]"]
        tables = table("a", MEAN, TABLE_WISE), table("b", TABLE_WISE)
        self.finding("mean-divisor-hits-other-tables", scenario(*tables, top=top))
        top = ["checkpoint.world_size=4"]
        text = scenario(table("a", SEQUENCE, TABLE_WISE), top=top, world=2, batch=1)
        self.assertEqual(self.finding("empty-batch", text)["step"], 1)

    def test_data_that_ends_unevenly_hangs(self):
        def reading(count):
            top = self.file_of(range(count))
            return scenario(table("a", TABLE_WISE), table("b", "feature_names=['a']"), top=top)

        self.assertEqual(self.finding("data-ends-unevenly", reading(20))["step"], 1)
        self.judge(PASS, reading(24))

    def test_a_short_last_batch_is_no_hang(self):
        self.judge(PASS, scenario(table("a", TABLE_WISE), top=self.file_of(range(21))))

    def test_a_files_ids_beyond_the_table(self):
        for stray in 31, -1:
            top = self.file_of([*range(23), stray])
            finding = self.finding("ids-beyond-table", scenario(table("a"), top=top))
            self.assertEqual((finding["table"], finding["step"]), ("a", 1))
            self.judge(PASS, scenario(table("a", "bounds_check='modulo'"), top=top))
        self.judge(PASS, scenario(table("a"), top=self.file_of([*range(23), 30])))


class Collections(AsCase):
    def test_a_row_wise_mean_in_a_collection_of_its_own_passes(self):
        mean = table("a", MEAN, ROW_WISE, "collection='means'")
        self.judge(PASS, scenario(mean, table("b", TABLE_WISE)))
        beside = table("b", TABLE_WISE, "collection='means'")
        self.finding("mean-divisor-hits-other-tables", scenario(mean, beside))

    def test_tables_of_different_kinds_never_share_a_module(self):
        weighted = table("b", TABLE_WISE, "weighted=true", "collection='all'")
        self.judge(PASS, scenario(table("a", MEAN, ROW_WISE, "collection='all'"), weighted))

    def test_one_finding_names_the_guilty_mean_and_lists_its_victims(self):
        sums = [table(name, TABLE_WISE) for name in "xyz"]
        text = scenario(*sums, table("guilty", MEAN, ROW_WISE), table("spared", ROW_WISE))
        finding = self.finding("mean-divisor-hits-other-tables", text)
        self.assertEqual(finding["table"], "guilty")
        self.assertEqual(re.findall(r'"(\w+)"', finding["message"]), ["guilty", "x", "y", "z"])
        self.assertNotIn("ParameterConstraints", finding["message"])


class TablesWithoutAType(AsCase):
    def test_a_large_mean_beside_sums_may_be_row_wise(self):
        text = scenario(table("history", MEAN, rows=50_000_000), table("a"), table("b"))
        finding = self.finding("mean-divisor-hits-other-tables", text)
        self.assertIn('"history" (as row_wise or table_row_wise)', finding["message"])
        self.assertIn("ParameterConstraints", finding["message"])

    def test_the_victims_type_may_be_the_open_one(self):
        text = scenario(table("a", MEAN, ROW_WISE), table("b"))
        message = self.finding("mean-divisor-hits-other-tables", text)["message"]
        self.assertRegex(message, r'"b" \(as data_parallel, table_wise.*ParameterConstraints')
        by_rows = table("b", "sharding_types=['row_wise', 'table_row_wise']")
        self.judge(PASS, scenario(table("a", MEAN, ROW_WISE), by_rows))

    def test_sharding_types_narrow_the_choice(self):
        mean = table("a", MEAN, "sharding_types=['table_wise', 'column_wise']")
        self.judge(PASS, scenario(mean, table("b")))

    def test_preferred_types_bind_our_planner_and_not_torchrecs(self):
        def planned(*keys):
            self.write("model.toml", scenario(table("a", *keys), batch=512))
            return self.result("plan", "model.toml")["tables"][0]["sharding_type"]

        preferred = "preferred_sharding_types=['table_wise', 'row_wise']"
        self.assertEqual(planned(), "data_parallel")
        self.assertIn(planned(preferred), ("table_wise", "row_wise"))
        self.assertEqual(
            planned(preferred, "sharding_types=['data_parallel', 'row_wise']"), "row_wise"
        )
        self.assertEqual(planned(preferred, "sharding_types=['column_wise']"), "column_wise")
        self.assertEqual(planned(preferred, DATA_PARALLEL), "data_parallel")
        self.judge(PASS, scenario(table("a", preferred)))
        self.finding("dense-sequence-on-cpu", scenario(table("a", SEQUENCE, preferred)))

    def test_a_table_is_no_victim_of_itself(self):
        self.judge(PASS, scenario(table("a", MEAN)))

    def test_only_what_the_planner_offers_is_judged(self):
        self.judge(PASS, scenario(table("a", MCH)))
        self.judge(PASS, scenario(table("a", POSITIONS, rows=2)))
        grid = table("a", MEAN, "sharding_types=['table_wise', 'grid_shard']")
        self.finding("grid-mean-returns-sum", scenario(grid))
        finding = self.finding("dense-sequence-on-cpu", scenario(table("a", SEQUENCE)))
        self.assertIn("(as data_parallel)", finding["message"])

    def test_it_has_the_faults_of_all_its_pinned_plans_and_no_others(self):
        types = ["data_parallel", "table_wise", "row_wise", "table_row_wise", "grid_shard"]

        def faults(keys_of_a, keys_of_b, placement_of_a, placement_of_b):
            first = table("a", *keys_of_a, placement_of_a, rows=2, width=8)
            text = scenario(first, table("b", *keys_of_b, placement_of_b))
            (run,) = self.outcome(text, "--as", "torchrec", "--metadata-only")[1]["runs"]
            return {(finding["kind"], finding["table"]) for finding in run["findings"]}

        pinned = list(itertools.product([f"sharding_type='{each}'" for each in types], repeat=2))
        for keys in ([], []), ([MEAN, VARIABLE], ["feature_names=['a']"]), ([MEAN], [MEAN]):
            with self.subTest(keys):
                expected = set().union(*(faults(*keys, *plan) for plan in pinned))
                self.assertGreater(len(expected), 1)
                self.assertEqual(faults(*keys, *[f"sharding_types={types}"] * 2), expected)

    def test_keys_that_leave_the_planner_nothing_are_a_finding(self):
        text = scenario(table("a", MCH, "sharding_types=['table_wise']"))
        self.finding("managed-collision-not-row-wise", text)

    def test_one_unconfirmed_type_leaves_it_unchecked(self):
        entry = self.unchecked("dense-fp16", scenario(table("a", "data_type='fp16'")))
        self.assertIn("(as data_parallel)", entry["message"])

    def test_thousands_of_tables_get_a_short_answer(self):
        sums = (table(f"t{number}") for number in range(3000))
        text = scenario(table("a", MEAN), *sums, top=["optimizer.type='adam'"])
        run = self.judge(FAIL, text, "--metadata-only")
        self.assertEqual(kinds(run["findings"]), ["mean-divisor-hits-other-tables"])
        self.assertIn("2990 more", run["findings"][0]["message"])
        self.assertCountEqual(kinds(run["unchecked"]), ["optimizer-needs-cuda", "dense-optimizer"])


class Flags(AsCase):
    def test_a_64_gpu_plan_with_empty_shards_does_not_fail_on_gpus(self):
        path = ROOT / "fixtures/scenarios/dlrm-v2.toml"
        flags = ["--world", "64", "--metadata-only"]
        run = self.judge(PASS, path, *flags, library="torchrec-gpu")
        self.assertRegex(str(run["not_covered"]), "CUDA kernels, NCCL.*on the CPU only")
        flags += ["--set", "tables.cat_5.sharding_type=row_wise"]
        finding = self.finding("empty-shard-on-cpu", path, *flags)
        self.assertIn("--as torchrec-gpu", finding["message"])
        entry = self.unchecked("empty-shard-on-cpu", path, *flags, library="torchrec-gpu")
        self.assertEqual(entry["table"], "cat_5")

    def test_what_needs_cuda_is_unchecked_on_gpus_too(self):
        text = scenario(table("a", ROW_WISE, "optimizer.type='adam'"))
        self.unchecked("optimizer-needs-cuda", text, library="torchrec-gpu")

    def test_the_check_can_be_required(self):
        path = self.write("model.toml", scenario(table("a", ROW_WISE)))
        words = ["run", path, "--require", "as-torchrec"]
        self.shardsim(*words, "--as", "torchrec")
        self.shardsim(*words, "--as", "torchrec-gpu")
        self.shardsim(*words, "--as", "torchrec", "--set", "optimizer.type=adam", status=FAIL)
        self.assertIn("Add --as", self.shardsim(*words, status=BAD_INPUT).stderr)

    def test_metadata_only_leaves_rules_about_undrawn_batches_unchecked(self):
        text = scenario(table("a", SEQUENCE, ROW_WISE), top=self.file_of(range(24)))
        self.judge(PASS, text)
        self.assertCountEqual(
            kinds(self.judge(UNCHECKED, text, "--metadata-only")["unchecked"]),
            ["empty-batch", "data-ends-unevenly", "ids-beyond-table"],
        )
        self.unchecked("managed-collision-largest-id", scenario(table("a", MCH)), "--metadata-only")

    def test_metadata_only_judges_what_the_keys_settle(self):
        sequence = table("a", SEQUENCE, ROW_WISE, MCH, "managed_collision.input_hash_size=99")
        self.judge(PASS, scenario(sequence), "--metadata-only")
        self.finding("empty-batch", scenario(sequence, batch=[2, 0]), "--metadata-only")
        literal = ROOT / "fixtures/torchrec/empty-batch/scenario.toml"
        self.finding("empty-batch", literal, "--metadata-only")

    def test_a_load_is_unchecked(self):
        text = scenario(table("a", ROW_WISE))
        self.judge(PASS, text, "--save", "saved")
        self.unchecked("checkpoint", text, "--load", "saved")

    def test_an_injected_bug_is_not_torchrecs(self):
        path = self.write("model.toml", scenario(table("a", ROW_WISE)))
        words = ["run", path, "--as", "torchrec", "--inject", "mch-global-size-from-local"]
        self.assertIn("--inject", self.shardsim(*words, status=BAD_INPUT).stderr)


FP16_FORWARD = "qcomms.forward_precision='fp16'"
VARIABLE = "samples_per_bag=2"
# For each id, a scenario that has it and no known fault.
UNCONFIRMED = {
    "pipeline": scenario(table("a"), top=["pipeline='sparse_dist'"]),
    "2d-needs-cuda": scenario(table("a"), top=["replication.sharding_group_size=2"], world=4),
    "pools": scenario(table("a"), top=["pools=[{name='p', pool_size=9, dim=4}]"]),
    "checkpoint": scenario(table("a"), top=["checkpoint.after_step=0"]),
    "faults": scenario(table("a"), top=["faults.slow_rank=1"]),
    "shuffled-keys": scenario(table("a"), top=["data.shuffle_keys=true"]),
    "bad-ids": scenario(table("a", "bounds_check='replace'", "id_range=99")),
    "index-dedup-needs-cuda": scenario(
        table("a", SEQUENCE, ROW_WISE, "use_index_dedup=true"), table("b", SEQUENCE, ROW_WISE)
    ),
    "max-norm-needs-cuda": scenario(table("a", "optimizer={type='rowwise_adagrad', max_norm=1}")),
    "no-truncation": scenario(table("a", POSITIONS, "feature_processor.truncate=true")),
    "mpzch-needs-cuda": scenario(table("a", "managed_collision.kind='mpzch'")),
    "no-plain-hash": scenario(table("a", "managed_collision.kind='hash'")),
    "probabilistic-filter": scenario(table("a", "managed_collision.filter='probabilistic'")),
    "read-only-features": scenario(table("a", MCH, "feature_names=['a', 'b_readonly']")),
    "optimizer-needs-cuda": scenario(table("a", ROW_WISE, "optimizer.type='adam'")),
    "dense-optimizer": scenario(table("a", DATA_PARALLEL, "optimizer.max_gradient=1")),
    "dense-fp16": scenario(table("a", DATA_PARALLEL, "data_type='fp16'")),
    "dense-width": scenario(table("a", DATA_PARALLEL, width=6)),
    "rows-beyond-32-bits": scenario(table("a", ROW_WISE, rows=2**31)),
    "eviction-reset-needs-cuda": scenario(table("a", MCH, "optimizer.type='rowwise_adagrad'")),
    "bf16-needs-cuda": scenario(table("a", ROW_WISE), top=["qcomms.backward_precision='bf16'"]),
    "quantized-rounding": scenario(table("a", MEAN, TABLE_WISE), top=[FP16_FORWARD]),
    "late-clipping": scenario(table("a", MEAN, ROW_WISE, "optimizer.max_gradient=1")),
    "no-positions-under-collision": scenario(table("a", POSITIONS, MCH)),
    "shared-position-weights": scenario(
        table("a", POSITIONS), table("b", POSITIONS, "feature_names=['a']")
    ),
    "variable-batch-needs-cuda": scenario(
        table("a", TABLE_WISE, VARIABLE, "ranks=[0]"), table("b", TABLE_WISE, MEAN, "ranks=[0]")
    ),
    "uneven-batches-over-row-shards": scenario(
        table("a", ROW_WISE, "compute_kernel='dense'"), batch=[2, 3]
    ),
}
# The target runs these, but not as the scenario says.
RUN_OTHERWISE = {
    "uvm-needs-cuda": scenario(table("a", "compute_kernel='fused_uvm'")),
    "unused-optimizer-setting": scenario(table("a", ROW_WISE, "optimizer.weight_decay=0.5")),
    "variable-batch-over-row-shards": scenario(table("a", ROW_WISE, VARIABLE)),
    "unplaced-column-blocks": scenario(
        table("a", "sharding_type='column_wise'", "column_sizes=[4, 8]", width=12)
    ),
}


class Unconfirmed(AsCase):
    SOURCE = (ROOT / "tools/torchrec/torchrec_unconfirmed.cpp").read_text()

    def words_of(self, constant):
        text = re.search(rf"\b{constant}\b[^=]*=(.*?);", self.SOURCE, re.DOTALL)[1]
        return set(" ".join(re.findall(r'"([^"]*)"', text)).split())

    def why_skipped(self, text):
        """By the real target. None if it would run the scenario, or if that is illegal."""
        script = [sys.executable, "-BS", skips_of_torchrec.__file__]
        command = shlex.join(["env", f"PYTHONPATH={ROOT}/python", *script])
        status, result = self.outcome(text, "--target", command)
        if status == BAD_INPUT:
            return None
        self.assertEqual(status, UNCHECKED, result)
        reason = result["runs"][0]["skipped"]
        return None if skips_of_torchrec.WOULD_RUN in reason else reason

    def test_what_was_never_confirmed_is_unchecked(self):
        for kind, text in (UNCONFIRMED | RUN_OTHERWISE).items():
            with self.subTest(kind):
                self.assertIn(f"({kind})", self.unchecked(kind, text)["message"])

    def test_a_data_parallel_table_under_adam_is_unchecked(self):
        text = scenario(table("a", DATA_PARALLEL, "optimizer.type='adam'"))
        self.unchecked("dense-optimizer", text)

    def test_a_finding_outweighs_what_is_unchecked(self):
        run = self.judge(FAIL, scenario(table("a", ROW_WISE, "optimizer.type='adam'", width=6)))
        self.assertEqual(kinds(run["unchecked"]), ["optimizer-needs-cuda"])

    def test_only_what_the_target_declares_counts_as_confirmed(self):
        supports = skips_of_torchrec.SUPPORTS
        self.assertEqual(self.words_of("kConfirmedNeeds"), set(supports["features"]))
        self.assertEqual(self.words_of("kConfirmedOptimizers"), set(supports["optimizers"]))

    def test_each_of_the_targets_reasons_to_skip_has_an_unchecked_scenario(self):
        reasons = [self.why_skipped(text) for text in UNCONFIRMED.values()]
        self.assertNotIn(None, reasons)
        source = ast.parse(Path(skips_of_torchrec.support.__file__).read_text())
        given = [
            node.value for node in ast.walk(source) if isinstance(node, ast.Yield | ast.Return)
        ]
        sentences = [node.value for node in given if isinstance(node, ast.Constant)]
        sentences = [each for each in sentences if isinstance(each, str)]
        self.assertGreater(len(sentences), 8)
        # The target declares use_index_dedup only with CUDA, so it never gets as far as this one.
        unreached = [each for each in sentences if each not in "\n".join(reasons)]
        self.assertEqual([each for each in unreached if "use_index_dedup" not in each], [])

    def test_no_mixture_that_the_target_skips_passes(self):
        draw = random.Random(1)
        types = ["table_wise", "row_wise", "column_wise", "table_row_wise", "grid_shard"]
        choices = [
            [MEAN, SEQUENCE],
            ["weighted=true", POSITIONS, MCH],
            ["compute_kernel='dense'", "data_type='fp16'", VARIABLE, "feature_names=['a']"],
            ["optimizer.type='rowwise_adagrad'", "optimizer.max_gradient=1", "optimizer.lr=1"],
        ]
        tops = [FP16_FORWARD, "qcomms.backward_precision='fp16'", "qcomms.backward_loss_scale=2"]

        def some(options):
            return [draw.choice(options)] if draw.random() < 0.3 else []

        def any_table(name):
            keys = itertools.chain(*map(some, choices))
            return table(name, f"sharding_type='{draw.choice([*types, 'data_parallel'])}'", *keys)

        passed = 0
        for _ in range(300):
            top = [each for each in tops if draw.random() < 0.2]
            world, batch = draw.randint(1, 3), draw.choice([4, 4, [2, 3]])
            text = scenario(any_table("a"), any_table("b"), top=top, world=world, batch=batch)
            if self.outcome(text, "--as", "torchrec")[0] == PASS:
                passed += 1
                self.assertIsNone(self.why_skipped(text), text)
        self.assertGreater(passed, 20)

    def test_each_key_of_the_parser_has_been_reviewed(self):
        """Until it is, every scenario that gives it is unchecked."""
        folder = ROOT / "sim/shardsim/scenario/format"
        source = (folder / "format.cpp").read_text() + (folder / "table_keys.cpp").read_text()
        whole_sections = "replication|topology|fault|device_map|pool|model|tuning|collection"
        source = re.sub(rf"(?ms)^void ({whole_sections})_keys?\(.*?^}}", "", source)
        reviewed = self.words_of("kReviewedKeys") | self.words_of("kWholeSections")
        self.assertEqual(set(re.findall(TAKES_KEY, source)) - reviewed, set())
        for path in ROOT.glob("fixtures/scenarios/*.toml"):
            _, result = self.outcome(path.read_text(), "--as", "torchrec", "--metadata-only")
            self.assertNotIn("unreviewed-key", kinds(result["runs"][0]["unchecked"]), path)


if __name__ == "__main__":
    unittest.main()

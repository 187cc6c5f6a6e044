"""`shardsim plan` on what TorchRec prints, as it comes out of a log."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[3]
PLAN = (ROOT / "fixtures/printed/plan.txt").read_text()
STATISTICS = (ROOT / "fixtures/printed/statistics.txt").read_text()
SIZES = {
    "clicks": [30001, 32],
    "words": [500, 32],
    "user": [1000003, 64],
    "item": [4091, 256],
    "tiny": None,
    "ad": [50000, 128],
    "geo": [777, 32],
    "wide": [9000, 256],
    "grid": [20001, 256],
}


def each_line(change, text=PLAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


def without(start, text=PLAN):
    return "".join(line for line in text.splitlines(True) if not line.startswith(start))


def sizes_in(plan):
    return {table["name"]: table["global_size"] for table in plan["tables"]}


def messages(entries):
    return "\n".join(entry["message"] for entry in entries)


class PrintedPlan(unittest.TestCase):
    def show(self, text, *flags):
        with tempfile.NamedTemporaryFile(suffix=".log") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
            file.flush()
            words = [os.environ["SHARDSIM"], "plan", file.name, *flags]
            return subprocess.run(words, capture_output=True, text=True)

    def read(self, text, *flags, status=0):
        done = self.show(text, "--json", *flags)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return json.loads(done.stdout)

    def test_sizes_come_from_the_shards_and_are_never_invented(self):
        plan = self.read(PLAN)
        self.assertEqual(sizes_in(plan), SIZES)
        self.assertEqual((plan["world_size"], plan["local_world_size"]), (4, 2))
        self.assertEqual([warning["table"] for warning in plan["warnings"]], ["tiny"])
        fields = [note["field"] for note in plan["assumed"]]
        self.assertEqual(fields, ["global_size", "world_size", "local_world_size"])
        item = plan["tables"][3]
        self.assertEqual((item["module"], item["ranks"]), ("sparse.ebc", [1, 0]))
        shard = {"rank": 0, "offsets": [0, 128], "sizes": [4091, 128], "device": "cuda:0"}
        self.assertEqual(item["shards"][1], shard)

    def test_the_text_report_tells_the_same(self):
        text = " ".join(self.show(PLAN).stdout.split())
        self.assertIn("sparse.ebc.tiny data_parallel dense 0..3 unknown", text)
        self.assertIn("the shards of 8 of 9 tables", text)

    def test_a_log_gives_the_same_tables(self):
        tables = self.read(PLAN)["tables"]
        lines = PLAN.splitlines(True)
        late = [""] * 14 + lines
        for name, text in {
            "prefix": each_line(lambda line: f"[rank0]:I0102 03:04:05 train.py:7] {line}"),
            "tight prefix": each_line(lambda line: f"INFO:root:{line}"),
            "bars in the prefix": each_line(lambda line: f"03:04 | INFO | main:f:7 - {line}"),
            "CRLF and BOM": "\ufeff" + PLAN.replace("\n", "\r\n"),
            "noise": each_line(
                lambda line: (
                    f"{line}\n 50%|###  | 5/10 [00:01]\nmodule: torch" if "rank:" in line else line
                )
            ),
            "colours": each_line(lambda line: f"\x1b[1;32m{line}\x1b[0m"),
            "squeezed": re.sub(" +", " ", PLAN),
            "quoted": each_line(lambda line: f"> {line}".replace(" ", "\xa0")),
            "commented": each_line(lambda line: f"# {line}"),
            "JSON": json.dumps({"level": "info", "message": PLAN}),
            "twice": PLAN + PLAN,
            "two ranks at once": "".join(
                f"[default0]:{first}\n[default1]:{second}\n"
                for first, second in zip(lines + [""] * 14, late, strict=True)
            ),
        }.items():
            with self.subTest(name):
                self.assertEqual(self.read(text)["tables"], tables)

    def test_a_name_may_have_spaces_and_colons(self):
        text = each_line(lambda line: "INFO: " + line.replace("words ", "a b:cd"))
        self.assertEqual(sizes_in(self.read(text))["a b:cd"], [500, 32])

    def test_no_cut_gives_a_wrong_size(self):
        start = PLAN.index("grid  | [0, 0]")
        for end in [*range(PLAN.index("words"), start, 97), *range(start, len(PLAN), 7)]:
            done = self.show(PLAN[:end], "--json")
            plan = json.loads(done.stdout)
            is_cut = any(size is None for name, size in sizes_in(plan).items() if name != "tiny")
            is_cut |= "unreadable" in messages(plan["dropped"])
            self.assertEqual(plan["verdict"], "unchecked" if is_cut else "pass", end)
            self.assertEqual(done.returncode, 3 if is_cut else 0, end)
            warned = {warning["table"] for warning in plan["warnings"]}
            for name, size in sizes_in(plan).items():
                self.assertTrue(name in warned if size is None else size == SIZES[name], end)

    def test_a_plan_without_its_head_has_unknown_types_and_sizes(self):
        plan = self.read(PLAN[PLAN.index("grid  | [0, 0]") :], status=3)
        self.assertEqual(sizes_in(plan), {"grid": None})
        self.assertIsNone(plan["tables"][0]["sharding_type"])

    def test_an_unreadable_row_is_named(self):
        plan = self.read(PLAN.replace("[7498, 32]", "[7498, 3x]"), status=3)
        self.assertIn("line 13 ", messages(plan["warnings"]))
        self.assertIsNone(sizes_in(plan)["clicks"])

    def test_a_plan_that_has_lost_a_last_shard_does_not_pass(self):
        cut = PLAN[: PLAN.rindex("grid")]
        for text in cut, STATISTICS + cut:
            self.assertIn(
                "lacks shards of 1 of 9", messages(self.read(text, status=3)["unchecked"])
            )
        self.assertIn("UNCHECKED the text lacks", self.show(cut).stdout)

    def test_a_plan_does_not_pass_if_a_tables_only_row_is_unreadable(self):
        plan = self.read(PLAN.replace("data_parallel", "data_paral"), status=3)
        self.assertIn("cannot be read", messages(plan["unchecked"]))

    def test_a_garbled_row_does_no_harm_where_another_rank_printed_it_whole(self):
        self.assertEqual(
            sizes_in(self.read(PLAN.replace("[7498, 32]", "[7498, 3x]") + PLAN)), SIZES
        )

    def test_statistics_that_put_a_table_on_another_rank_are_of_another_plan(self):
        self.read(STATISTICS + PLAN.replace("| [0]", "| [1]"), status=2)

    def test_gaps_and_overlaps(self):
        for text, words in [
            (PLAN.replace("[389, 0] ", "[390, 0] "), "rows 389 to 389, columns 0 to 31 are a gap"),
            (
                PLAN.replace("[389, 0] ", "[380, 0] "),
                "rows 380 to 388, columns 0 to 31 are an overlap",
            ),
            (without("user  | [250001"), "rows 250001 to 500001, columns 0 to 63 are a gap"),
            (without("item  | [0, 0]"), "rows 0 to 4090, columns 0 to 127 are a gap"),
            (
                PLAN.replace("[10000, 128] | rank:1", "[9999, 128] | rank:1"),
                "rows 20000 to 20000, columns 128 to 255",
            ),
            (PLAN.replace("[50000, 128] | rank:0", "[50000, 128] | rank:2"), "has 1 shard (on 2)"),
            (
                PLAN.replace("[388, 32]    | rank:3/cuda:1", "[388, 32] | rank:3/cuda:0"),
                "another on",
            ),
            (PLAN.replace("[388, 32]", "[387, 32]") + STATISTICS, "rows 776 to 776"),
            (PLAN.replace("[388, 32]", "[389, 32]") + STATISTICS, "beyond the size"),
        ]:
            with self.subTest(words):
                self.assertIn(words, messages(self.read(text, status=1)["findings"]))

    def test_statistics_give_every_size(self):
        sizes = SIZES | {"tiny": [10, 16]}
        alone = self.read(STATISTICS)
        self.assertNotIn("verdict", alone)
        self.assertEqual(sizes_in(alone), sizes)
        self.assertEqual([table["shards"] for table in alone["tables"]], [[]] * 9)
        self.assertEqual(alone["dropped"][0]["field"], "statistics")
        both = self.read(STATISTICS + PLAN)
        self.assertEqual((sizes_in(both), both["warnings"]), (sizes, []))
        cut = self.read(STATISTICS[: STATISTICS.index("20001") + 3])
        self.assertNotIn("grid", sizes_in(cut))

    def test_the_older_statistics_give_types_and_ranks(self):
        text = """
            #   Rank   HBM (GB)   DDR (GB)   Perf (ms)   Input (MB)   Output (MB)      Shards  #
            #      0   0.5 (2%)   0.0 (0%)        0.25          0.1           2.0  TW: 1 RW: 1 #
            #      1   1.5 (6%)   0.0 (0%)        0.75          0.1           2.0       RW: 1  #
            #      FQN   Sharding   Compute Kernel   Perf (ms)   Ranks  #
            #    ebc.a         TW            fused       0.002       0  #
            #    ebc.b         RW    batched_fused        0.02     0-1  #
        """
        plan = self.read(text)
        tables = [(each["sharding_type"], each["ranks"]) for each in plan["tables"]]
        self.assertEqual(tables, [("table_wise", [0]), ("row_wise", [0, 1])])
        self.assertEqual([each["hbm_gb"] for each in plan["loads"]], [0.5, 1.5])
        self.assertRegex(self.show(text).stdout, r"time \(ms\) +0.2 +0 +0.5 +0.8 +1 +50.0%")

    def test_a_real_plan_of_2000_tables_fits_a_screen_with_its_repeated_name(self):
        path = ROOT.parent / "shared/data/torchrec-planner-stats-96-ranks.txt.gz"
        if not path.exists():
            self.skipTest(f"{path} is absent")
        self.assertEqual(len(self.read(path.read_bytes() * 2)["tables"]), 1935)
        report = self.show(path.read_bytes()).stdout
        self.assertLess(len(report.splitlines()), 40)
        # The planner's own summary has these figures.
        self.assertRegex(report, r"time \(ms\) .* 1003.6 +1300.3 +28 +29.6%")
        self.assertRegex(report, r"HBM \(GB\) +96.9 +30 +99.1 +100.0 ")

    def test_tables_must_fit_the_hosts_that_are_given(self):
        self.read(PLAN, "--ranks-per-host", "2")
        self.read(PLAN, "--ranks-per-host", "4", "--world", "6", status=2)
        found = messages(self.read(PLAN, "--ranks-per-host", "4", status=1)["findings"])
        self.assertIn("not one whole host of 4 ranks", found)
        self.assertIn("its device is cuda:2", found)
        on_cpus = re.sub(r"cuda:\d", "cpu", PLAN)
        self.assertIn("--ranks-per-host", messages(self.read(on_cpus)["warnings"]))
        self.assertIn(
            "within one host",
            messages(self.read(on_cpus, "--ranks-per-host", "1", status=1)["findings"]),
        )

    def test_a_file_for_another_command_is_sent_there(self):
        for name, text, commands, right in [
            ("train.py", "import torch\n", ["run", "plan"], "launch"),
            ("job.log", "[E ProcessGroupNCCL.cpp:1] timeout\n", ["run", "plan"], "explain"),
            ("plan.txt", PLAN, ["run"], "plan"),
            ("statistics.txt", STATISTICS, ["run"], "plan"),
        ]:
            path = Path(self.enterContext(tempfile.TemporaryDirectory()), name)
            path.write_text(text)
            for command in commands:
                done = subprocess.run([os.environ["SHARDSIM"], command, path], capture_output=True)
                self.assertEqual(done.returncode, 2)
                self.assertIn(f"`shardsim {right}`", done.stderr.decode())

    def test_a_topology_preset_is_the_default_of_the_other_keys(self):
        def planned(topology, status=0):
            table = "name='t', num_embeddings=50_000_000, embedding_dim=256, compute_kernel='fused'"
            text = f"world_size = 1\ntables = [{{{table}}}]\ntopology = {{{topology}}}"
            return self.read(text, status=status).get("estimate", {}).get("step_milliseconds")

        self.assertLess(planned("preset='H100'"), planned("preset='a100'"))
        self.assertEqual(planned("preset='a100', hbm_bandwidth=3120"), planned("preset='h100'"))
        planned("preset='a100-40gb'", status=2)
        planned("preset='a100-40gb', hbm_gib=80")
        planned("preset='v100'", status=2)

    def test_what_cannot_be_read_is_an_error(self):
        other = PLAN.replace("| [1, 0]", "| [0, 1]")
        self.assertIn("planned differently", self.read(PLAN + other, status=2)["error"]["cause"])
        self.assertIn(
            "outside a world", self.read(PLAN, "--world", "2", status=2)["error"]["cause"]
        )
        self.assertEqual(self.read(PLAN, "--world", "8")["world_size"], 8)
        self.assertIn("print(plan)", self.read("INFO: starting\n", status=2)["error"]["remedy"])

    def test_a_scenario_that_quotes_a_plan_is_a_scenario_and_can_be_exported(self):
        scenario = """world_size = 4
            [[tables]]
            name = "item"
            num_embeddings = 9
            embedding_dim = 8
            sharding_type = "column_wise"
            ranks = [3, 1]
            compute_kernel = "fused_uvm_caching"
        """
        (placement,) = self.read(each_line(lambda line: f"# {line}") + scenario)["placements"]
        told = [placement[key] for key in ("ranks", "compute_kernel", "cache_load_factor")]
        self.assertEqual(told, [[3, 1], "fused_uvm_caching", 0.2])

    def test_a_plan_from_torchrecs_own_hand(self):
        path = ROOT.parent / "shared/golden/printed-plan.txt"
        if not path.exists():
            self.skipTest(f"{path} is absent")
        sizes = sizes_in(self.read(path.read_text()))
        self.assertEqual((sizes["user_id"], sizes["item_id"]), ([1000003, 128], [500000, 256]))
        self.assertIsNone(sizes["country"])


if __name__ == "__main__":
    unittest.main()

"""The pages of --html, as Chromium draws them."""

import json
import random
import re
import shlex
import subprocess
import unittest
from pathlib import Path

from browser import CHROMIUM, Browser
from command_case import PROGRAM, CommandCase
from flight_records import as_pickle, job
from odd_names import NAMES, scenario_of

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
UNEVEN = FIXTURES / "scenarios/mch-light.toml"
PRINTED = """\
param | sharding type | compute kernel | ranks
----- | ------------- | -------------- | ---------
user  | row_wise      | fused          | [0, 1, 2]

param | shard offsets | shard sizes | placement
----- | ------------- | ----------- | -------------
user  | [0, 0]        | [30, 8]     | rank:0/cuda:0
user  | [40, 0]       | [40, 8]     | rank:1/cuda:1
user  | [70, 0]       | [30, 8]     | rank:2/cuda:2
"""


def bug(name):
    return "run", FIXTURES / "bugs" / name / "scenario.toml", "--inject", name


@unittest.skipUnless(CHROMIUM, "Chromium is not installed")
class PageCase(CommandCase):
    def setUp(self):
        super().setUp()
        if not hasattr(PageCase, "browser"):
            PageCase.browser = Browser()
            unittest.addModuleCleanup(PageCase.browser.close)
        self.page = self.folder / "page.html"
        self.each, self.boxes = self.browser.each, self.browser.boxes

    def draw(self, *words, status=0, **window):
        """Returns what --json says of the same run."""
        result = self.result(*words, "--html", self.page, status=status)
        self.browser.open(self.page, **window)
        self.assertEqual(self.browser.problems, [])
        self.assertEqual(self.each("main > :first-child", "e.matches('.verdict')"), [True])
        return result

    def tearDown(self):
        self.browser.evaluate("new Promise(setTimeout)")
        self.assertEqual(self.browser.problems, [])
        fetched = [url for url in self.browser.requests if url != "data:,"]
        self.assertEqual(fetched, [self.page.as_uri()])
        self.assertNotRegex(self.text("main"), r"undefined|NaN|\[object")

    def text(self, selector):
        return "\n".join(self.each(selector))

    def assert_spans(self, selector, frame, low, high, axis=("left", "right")):
        """The element covers these shares of the frame."""
        [box], [whole] = self.boxes(selector), self.boxes(frame)
        start, end = (whole[side] for side in axis)
        for side, share in zip(axis, (low, high), strict=True):
            self.assertAlmostEqual(box[side], start + share * (end - start), delta=2)


class Explanations(PageCase):
    def test_the_waits_are_drawn_from_the_cause_on(self):
        ranks = job(5, pair=[0, 1])
        ranks[0].call(group="pair", state="scheduled")
        for each in ranks[:4]:
            if each.rank > 1:
                each.call("<img src=x>", state="scheduled")
            (self.folder / f"trace_{each.rank}").write_bytes(as_pickle(each.document()))
        self.draw("explain", *sorted(self.folder.glob("trace_*")), status=1)
        self.assertIn("rank 1 is at fault", self.text(".verdict h1"))
        self.assertEqual(self.each(".wait-list .rank-cell.waits"), ["2", "3", "0"])
        self.assertEqual(self.each(".wait-list .rank-cell.absent"), ["0", "1", "1"])
        self.assertEqual(self.each(".wait-list .rank-cell.unknown"), ["4"])
        self.assertIn("<img", self.text(".wait-list"))
        self.assertIn("launch --world 5 train.py", self.text("#reproduce"))


class Runs(PageCase):
    def test_a_pass_shows_what_the_run_found(self):
        runs = self.draw("run", UNEVEN, "--world", "1..3")["runs"]
        self.assertIn("PASS", self.text(".verdict-word"))
        self.assertEqual(self.each(".marked, .finding"), [])
        for run in runs:
            cells = self.each(f"td.cell[data-world='{run['world_size']}']", "e.classList[1]")
            self.assertEqual(cells, [check["status"] for check in run["checks"]])
        self.assertEqual(
            self.each("#shards .tile small"),
            ["1,535 ZCH + 511 fallback", "1,535 ZCH + 510 fallback"],
        )
        first = "#shards .tile[data-rank='0']"
        self.assert_spans(first, "#shards .tiles", 0, 2046 / 4091)
        self.assert_spans(f"{first} .fallback", first, 1535 / 2046, 1)
        self.assertIn("counted", self.each("#ranks .chip"))
        self.assertIn("splits", self.each("#timeline [data-rank='1'] .span.collective"))

    def test_what_never_happened_is_the_verdict(self):
        self.draw("run", UNEVEN, "--set", "eval_steps=[9]", status=3)
        self.assertIn("UNCHECKED", self.text(".verdict-word"))
        self.assertIn("eval_steps 9 never happened", self.text("#unchecked"))
        self.assertIn("no trained row was evicted", self.text("#not-covered"))

    def test_counted_traffic_is_that_of_one_step(self):
        table = scenario_of(["item"], 'num_embeddings = 9\nsharding_type = "table_wise"')
        self.write("model.toml", 'pipeline = "sparse_dist"\ndata = { bag_length = 2 }\n' + table)
        figures = []
        for steps in (1, 9):
            self.draw("run", "model.toml", "--steps", steps)
            figures.append([float(t.split()[0]) for t in self.each(".rank-chart strong")[-2:]])
        for short, long in zip(*figures, strict=True):
            self.assertAlmostEqual(short / long, 1, delta=0.1)

    def test_the_keyboard_reaches_shards_and_other_worlds(self):
        self.draw("run", UNEVEN, "--world", "2,3")
        self.each("#world", "e.focus()")
        self.browser.press("ArrowDown", "Tab", "Tab", "ArrowRight", "End")
        self.assertIn("Shard 2 on rank 2", self.text("#tip:not([hidden])"))
        self.assertIn("--world 3", self.text("#timeline pre"))

    def test_a_narrow_dark_window_does_not_scroll_sideways(self):
        self.draw(*bug("mch-global-size-from-local"), status=1, width=360, scheme="dark")
        self.assertLessEqual(self.each("html", "e.scrollWidth")[0], 360)
        red = "Number(getComputedStyle(e).backgroundColor.match(/\\d+/)[0])"
        self.assertLess(self.each("body", red)[0], 64)
        self.each("#theme", "e.click()")
        self.assertGreater(self.each("body", red)[0], 192)

    def test_names_are_text(self):
        path = self.write("<img src=x>.toml", scenario_of(NAMES, head="world_size = 3"))
        words = ("run", path, "--inject", "rw-fewer-rows-than-ranks")
        self.draw(*words, status=1)
        self.each("details.table", "e.reveal()")
        shown = [
            re.sub("[\0-\x1f\u202e]", lambda c: "".join(map("\\x{:02x}".format, c[0].encode())), n)
            for n in NAMES
        ]
        self.assertCountEqual(self.each("summary .table-name b"), shown)
        self.assertEqual(self.each("script, img", "e.type"), ["application/json", ""])

    def test_the_policy_refuses_requests_and_other_scripts(self):
        self.draw("plan", UNEVEN)
        attempt = "fetch('data:,x').then(() => 'fetched', () => 'refused')"
        self.assertEqual(self.browser.evaluate(attempt), "refused")
        with self.assertRaisesRegex(RuntimeError, "TrustedHTML"):
            self.browser.evaluate("document.body.innerHTML = '<b>'")
        self.browser.open(self.page)


class Marks(PageCase):
    def finding(self, *words):
        finding = self.draw(*words, status=1)["runs"][-1]["findings"][0]
        self.assertIn("FAIL", self.text(".verdict-word"))
        self.assertEqual(self.each("#finding-1 .message")[0], finding["message"])
        self.assertIn(finding["check"], self.each(".grid .failed th"))
        return finding

    def test_the_failing_cell_leads_to_a_command_that_replays_it(self):
        finding = self.finding(*bug("mch-global-size-from-local"), "--world", "1,2")
        self.assertEqual(set(self.each("td.cell.fail", "e.dataset.world")), {"2"})
        self.each("#checks .scroll", "e.focus()")
        self.browser.press("ArrowRight", "Enter")
        self.assertEqual(self.browser.evaluate("document.activeElement.id"), "finding-1")
        program, *words = shlex.split(self.text("#finding-1 .copyable pre"))
        self.assertEqual(program, PROGRAM)
        self.assertEqual(self.result(*words, status=1)["runs"][0]["findings"][0], finding)

    def test_ranks_that_disagree_are_drawn_side_by_side(self):
        finding = self.finding(*bug("mch-global-size-from-local"))
        views = self.each("#finding-1 .view > p")
        self.assertEqual(
            [int(re.match(r"Rank (\d+)", view)[1]) for view in views], finding["ranks"]
        )
        self.assertTrue(any("✗" in view for view in views))

    def test_the_sound_shard_of_a_rank_that_publishes_too_few_is_not_marked(self):
        self.finding(*bug("rw-fewer-rows-than-ranks"))
        self.assertEqual(self.each("#finding-1 .callout"), ["✗ it lists no shard for ranks 2, 3"])
        self.assertNotIn("fails on", "".join(self.each("#shards")))

    def test_lost_columns_are_a_gap(self):
        [run] = self.draw(*bug("cw-manual-plan-drops-columns"), status=1)["runs"]
        [table] = run["tables"]
        kept = sum(shard["sizes"][1] for shard in table["shards"]) / table["global_size"][1]
        self.assertLess(kept, 1)
        for part in ("#finding-1", "#shards"):
            self.assert_spans(f"{part} .flaw.gap", f"{part} .tiles", kept, 1, ("top", "bottom"))

    def test_a_printed_gap_and_overlap_lie_between_their_shards(self):
        self.draw("plan", self.write("plan.log", PRINTED), status=1)
        self.assert_spans("#shards .flaw.gap", "#shards .tiles", 0.3, 0.4)
        self.assert_spans("#shards .flaw.overlap", "#shards .tiles", 0.7, 0.8)
        self.assertEqual(
            self.each("#shards .callout"),
            ["✗ gap: rows 30\u201339", "✗ overlap: rows 70\u201379, on ranks 1, 2"],
        )

    def test_a_hang_shows_who_waits_for_whom(self):
        message = self.finding(*bug("pipeline-ranks-run-out-at-different-steps"))["message"]
        told = re.findall(r'rank (\d) waits in \S+ "(\w+)" of step (\d).* for rank (\d)', message)
        self.assertIn(("1", "splits", "1", "0"), told)
        parts = "[...e.querySelectorAll('.waits, .stall-arrow span, .absent')]"
        drawn = self.each(".stall", f"{parts}.map((part) => part.textContent)")
        self.assertCountEqual(drawn, [[a, f'"{name}" of step {n}', b] for a, name, n, b in told])
        for rank, label, _, absent in told:
            stuck = self.each(f"#timeline [data-rank='{rank}'] .span.marked")
            self.assertIn(f"✗ {label}: waits for rank {absent}", stuck)
            self.assertIn("never reaches", self.text(f"#timeline [data-rank='{absent}'] .absent"))

    def test_a_mismatch_marks_its_own_collective_and_no_other_that_is_open(self):
        finding = self.finding(*bug("vbe-twrw-host-without-tables"))
        self.assertEqual(self.each(".rank-cell.marked", "Number(e.textContent)"), finding["ranks"])
        self.assertEqual(set(self.each(".span.marked")), {"✗ outputs: the members disagree"})

    def test_many_waiting_ranks_are_stretches(self):
        death = ("--set", "faults.dead_rank=20", "--set", "faults.dies_at_operation=0")
        self.finding("run", UNEVEN, "--world", 24, *death)
        self.assertEqual(set(self.each(".rank-cell")), {"0\u201319", "21\u201323", "20"})
        self.assertIn("never reaches", self.text("#timeline [data-rank='20']"))

    def test_a_race_marks_the_two_works_that_it_names(self):
        finding = self.finding(*bug("pipeline-lookup-not-ordered-after-input-dist"))
        named = re.findall(r'"([^"]+)"(?: of step \d+)? on stream', finding["message"])
        self.assertEqual(len(named), 2)
        for part in ("#finding-1", "#timeline"):
            marked = self.each(f"{part} [data-rank='{finding['ranks'][0]}'] .span.marked")
            self.assertCountEqual(marked, [f"✗ {label}" for label in named])
            self.assertEqual(len(self.each(f"{part} .race")), 1)

    def test_a_wrong_weight_has_a_pin_and_its_step_a_band(self):
        finding = self.finding(*bug("rowwise-adagrad-squares-the-mean"))
        row, column = re.search(r"row (\d+), column (\d+)", finding["message"]).groups()
        self.assertIn(f"row {row}, column {column}", self.text("#finding-1 .callout"))
        self.assertEqual(len(self.each("#shards .pin")), 1)
        self.assertIn(f"✗ step {finding['step']}", self.each("#timeline .step-band"))


class OtherCommands(PageCase):
    def test_500_tables_on_128_ranks_stay_small_and_can_be_searched(self):
        table = '[[tables]]\nname = "t{}"\nnum_embeddings = {}\nembedding_dim = 8\n{}\n'
        kinds = [f'sharding_type = "{kind}"' for kind in ("row_wise", "table_wise")]
        tables = "".join(table.format(i, 1000 + 997 * i, kinds[i % 2]) for i in range(500))
        self.draw("plan", self.write("big.toml", tables), "--world", 128)
        self.assertLess(self.page.stat().st_size, 1_000_000)
        self.assertLess(len(self.each("*", "0")), 5000)
        self.assertEqual(len(self.each(".overview-column")), 500)
        self.each("input", "e.focus()")
        self.browser.press(*"t498")
        self.assertEqual(self.each("summary .table-name"), ["t498"])
        self.assertEqual(self.each(".tile", "Number(e.dataset.rank)"), list(range(128)))

    def test_replicas_are_on_the_ranks_of_each_group(self):
        plan = self.draw("plan", FIXTURES / "scenarios/two-d-parallel.toml")
        replicas = plan["world_size"] // plan["sharding_group_size"]
        self.assertIn(f"as {replicas} replicas", self.text("#shards .section-head"))
        self.assertEqual(self.each(".tile:not(.copies)"), [])

    def test_a_fuzz_failure_is_drawn_like_a_run(self):
        words = ("fuzz", "--inject", "mch-global-size-from-local", "--fail-fast", "--jobs", 1)
        result = self.draw(*words, status=1)
        [failure] = result["failures"]
        self.assertEqual(self.each(".finding .message"), [failure["message"]])
        self.assertIn(failure["scenario"], self.text(".finding .copyable"))
        self.assertNotEqual(self.each(".finding .view"), [])
        self.each(".finding > details", "e.reveal()")
        self.assertIn(failure["check"], self.each(".finding .grid .failed th"))
        tallies = [result["coverage"][kind] for kind in ("features", "edges", "checks")]
        self.assertCountEqual(self.each(".tallies dt"), [name for each in tallies for name in each])

    def test_tuning_curves_ring_the_recommendation(self):
        draw = random.Random(1).paretovariate
        self.write("ids.csv", "<b>\n" + "".join(f"{int(draw(0.3)) % 999}\n" for _ in range(2000)))
        result = self.draw("tune-zch", "ids.csv", "--batch-size", 50)
        self.assertIn("For <b>:", self.text("h1"))
        self.each(".plot:has(.chosen)", "e.focus()")
        self.browser.press("ArrowRight")
        rate = self.each(".plot .chosen", "tipLinesOf(e)[1]")
        chosen = result["recommended"]
        self.assertEqual(rate, [f"{chosen['num_embeddings']:,} rows: {chosen['hit_rate']:.2%} hit"])
        self.assertIn("best possible", self.text("#tip:not([hidden])"))


class Files(CommandCase):
    def test_no_input_and_no_other_output_is_overwritten(self):
        self.write("model.toml", UNEVEN.read_text())
        self.write("ids.csv", "item\n1\n")
        for words, cause in [
            (["run", "model.toml", "--html", "./model.toml"], "overwrite an input"),
            (["plan", "model.toml", "--html", "model.toml"], "overwrite an input"),
            (["fuzz", "--around", "model.toml", "--html", "model.toml"], "overwrite an input"),
            (["tune-zch", "ids.csv", "--html", "ids.csv"], "overwrite an input"),
            (["run", "model.toml", "--html", "out", "--junit", "./out"], "the same file"),
            (["run", "model.toml", "--html", "no/page.html"], "Create its folder"),
        ]:
            self.assertIn(cause, self.shardsim(*words, status=2).stderr)
        self.assertCountEqual([p.name for p in self.folder.iterdir()], ["model.toml", "ids.csv"])
        self.assertEqual((self.folder / "model.toml").read_text(), UNEVEN.read_text())

    def test_a_page_changes_neither_the_result_nor_a_checkpoint(self):
        plain = self.result("run", UNEVEN, "--save", "plain")
        self.assertEqual(self.result("run", UNEVEN, "--save", "drawn", "--html", "a.html"), plain)
        files = [sorted(p.name for p in (self.folder / d).iterdir()) for d in ("plain", "drawn")]
        self.assertEqual(*files)

    def test_a_page_holds_the_json_document(self):
        result = self.result("run", UNEVEN, "--world", "1,2", "--html", "page.html")
        page = (self.folder / "page.html").read_text()
        held = json.loads(page.split('id="data">')[1].split("</script>")[0])
        del held["page"]
        for run, drawn in zip(result["runs"], held["runs"], strict=True):
            del run["tables"], run["activity"], drawn["drawing"]
        self.assertEqual(held, result)

    def test_data_from_a_pipe_gives_a_page_without_a_timeline(self):
        words = [PROGRAM, "run", UNEVEN, "--data", "/dev/stdin", "--html", "page.html"]
        ids = "item\n" + "7\n" * 500
        subprocess.run(words, cwd=self.folder, input=ids.encode(), capture_output=True, check=True)
        page = (self.folder / "page.html").read_text()
        self.assertIn("The run could not be repeated", page)
        self.assertRegex(page, r'(?s)<pre id="plain">[^<]*PASS')

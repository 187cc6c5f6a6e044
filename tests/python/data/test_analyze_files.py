"""`analyze` on several files, what it says of them, and who reads which."""

import gzip
import json
import random
import shutil
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
from command_case import PROGRAM, CommandCase

SOME = "seqlen,id_frequency"
ALL = "seqlen,id_rarity,id_frequency"
DRAW = random.Random(1)
ROWS = [
    {"shop": DRAW.randrange(50), "seen": [DRAW.randrange(900) for _ in range(i % 4)]}
    for i in range(600)
]


def csv_of(rows):
    return "shop,seen\n" + "".join(f'{row["shop"]},"{row["seen"]}"\n' for row in rows)


def json_lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


class AnalyzeCase(CommandCase):
    def analyze(self, *words, metrics=SOME, out="out", status=0):
        return self.result("analyze", *words, "--metric", metrics, "--out", out, status=status)

    def work(self, data, worker, count, *words, **options):
        return self.analyze(data, "--num-workers", count, "--worker-id", worker, *words, **options)

    def refusal(self, *words, **options):
        return self.analyze(*words, **options, status=2)["error"]

    def written(self, out="out"):
        files = {path.name: path.read_bytes() for path in self.folder.glob(f"{out}/[is]*/*")}
        self.assertTrue(files)
        return files

    def expected(self, metrics=SOME, *words):
        self.analyze(self.write("whole.csv", csv_of(ROWS)), *words, metrics=metrics, out="whole")
        return self.written("whole")

    def write_parquet(self, name, rows):
        schema = pa.schema({"shop": pa.int64(), "seen": pa.list_(pa.int64())})
        pq.write_table(pa.Table.from_pylist(rows, schema), self.folder / name, row_group_size=100)
        return name

    def write_parts(self, kind, ends=(100, 150, 150, 600)):
        (self.folder / kind).mkdir()
        self.write(f"{kind}/_SUCCESS", "")
        for i, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
            name = f"{kind}/part-{i}.{kind}"
            if kind == "parquet":
                self.write_parquet(name, ROWS[begin:end])
            elif kind == "csv" or end > begin:
                self.write(name, (csv_of if kind == "csv" else json_lines_of)(ROWS[begin:end]))
        return sorted(self.folder.glob(f"{kind}/part-*"))

    def ids_by_feature(self, *words, **options):
        return {f["name"]: f["ids"] for f in self.analyze(*words, **options)["features"]}


class SeveralFilesTest(AnalyzeCase):
    def test_files_folders_globs_and_standard_input_give_the_same_bytes(self):
        expected = self.expected(ALL)
        for kind in ["csv", "jsonl", "parquet"]:
            parts = self.write_parts(kind)
            for data in [parts, [kind], [f"{kind}/part-*"]]:
                with self.subTest(data):
                    summary = self.analyze(*data, metrics=ALL)["data"]
                    self.assertEqual((summary["files"], summary["rows"]), (len(parts), 600))
                    self.assertEqual(self.written(), expected)
                    shutil.rmtree(self.folder / "out")
        for flags in [[], ["--world", "3"]]:
            subprocess.run(
                [PROGRAM, "analyze", "-", "--metric", ALL, "--out", "out", *flags],
                input=gzip.compress(csv_of(ROWS).encode()),
                cwd=self.folder,
                capture_output=True,
                check=True,
            )
            self.assertEqual(self.written(), expected)
            shutil.rmtree(self.folder / "out")

    def test_every_division_gives_the_bytes_and_the_summary_of_one_worker(self):
        self.write_parts("csv"), self.write_parts("parquet")
        for words in [["--num-embeddings", 40], ["--group-by", "shop"]]:
            expected = self.expected(ALL, *words)
            for data in ["csv", "parquet", "whole.csv"]:
                alone = self.analyze(data, *words, metrics=ALL, out="alone")
                for count in [2, 7]:
                    for worker in range(count):
                        self.work(data, worker, count, *words, metrics=ALL, out="parts")
                    for out, flags in [
                        ("parts", ["--merge"]),
                        ("ranks", ["--world", count]),
                        ("files", ["--world", count, "--through-files"]),
                    ]:
                        with self.subTest(data=data, words=words, flags=flags):
                            result = self.analyze(data, *words, *flags, metrics=ALL, out=out)
                            self.assertEqual(self.written(out), expected)
                            for key in ["samples", "features", "values", "data"]:
                                self.assertEqual(result[key], alone[key])
                            shutil.rmtree(self.folder / out)

    def test_processes_share_the_files_and_any_ones_error_is_reported(self):
        expected = self.expected(ALL)
        flags = ["--backend", "mpi", "--world", 3]
        for kind in ["parquet", "csv"]:
            parts = self.write_parts(kind)
            summary = self.analyze(kind, *flags, metrics=ALL, out=kind + "-out")["data"]
            self.assertEqual(self.written(kind + "-out"), expected)
            self.assertEqual([feature["ids"] for feature in summary["features"]], [600, 900])
        parts[1].write_bytes(b"\xff\xfe\0" * 50)
        self.assertIn(parts[1].name, json.dumps(self.refusal("csv", *flags)))

    def test_data_without_rows_is_refused(self):
        self.write_parts("csv", (0, 0)), self.write_parts("parquet", (0, 0))
        for data in ["csv", "parquet"]:
            for world in [1, 2]:
                self.assertIn("no samples", self.refusal(data, "--world", world)["cause"])


class OwnShareTest(AnalyzeCase):
    def spoil_row_groups(self, path, groups):
        content = bytearray(path.read_bytes())
        footer = pq.read_metadata(path)
        for group in groups:
            for column in map(footer.row_group(group).column, range(footer.num_columns)):
                start = column.dictionary_page_offset or column.data_page_offset
                size = column.total_compressed_size
                # A file is known by its magic and the byte after it.
                content[start + 1 : start + size] = b"\xff" * (size - 1)
        path.write_bytes(content)

    def test_a_worker_reads_only_its_row_groups_and_the_merge_none(self):
        expected = self.expected()
        path = self.folder / "clicks.parquet"
        for worker in range(3):
            self.write_parquet(path.name, ROWS)
            self.spoil_row_groups(path, [group for group in range(6) if group // 2 != worker])
            share = self.work(path.name, worker, 3)["worker"]
            self.assertEqual(share["first_sample"], 200 * worker)
            self.assertIn("damaged", self.refusal(path.name, out="alone")["cause"])
        self.spoil_row_groups(path, range(6))
        self.assertEqual(self.analyze(path.name, "--merge")["data"]["rows"], 600)
        self.assertEqual(self.written(), expected)

    def test_a_worker_reads_only_its_files(self):
        expected = self.expected()
        parts = {path: path.read_bytes() for path in self.write_parts("csv")}
        for worker in range(2):
            for i, (path, content) in enumerate(parts.items()):
                path.write_bytes(content if i // 2 == worker else b"PAR1\xff\xfe\0" * 9)
            result = self.work("csv", worker, 2)
            self.assertEqual(result["worker"]["first_file"], 2 * worker)
            self.assertEqual(result["data"]["rows"], [150, 450][worker])
            self.refusal("csv", out="alone")
        for path, content in parts.items():
            path.write_bytes(content)
        self.analyze("csv", "--merge")
        self.assertEqual(self.written(), expected)

    def test_parts_of_other_data_or_flags_are_refused(self):
        for kind in ["csv", "parquet"]:
            parts = self.write_parts(kind)
            for worker in range(2):
                self.work(kind, worker, 2, out=f"{kind}-out")

            def cause(*words, out=f"{kind}-out"):
                return self.refusal(*words, "--merge", out=out)["cause"]

            self.assertIn("stale", cause(*parts[:-1]))
            self.assertIn("stale", cause(*reversed(parts)))
            self.assertIn("stale", cause(kind, "--bag-separator", "|"))
            self.assertIn("made with features", cause(kind, "--dense", "shop"))
            if kind == "csv":
                self.write("csv/part-3.csv", csv_of(reversed(ROWS[150:])))
            else:
                self.write_parquet("parquet/part-3.parquet", ROWS[150:][::-1])
            self.assertIn("stale", cause(kind))
            self.assertEqual(list(self.folder.glob(f"{kind}-out/[is]*")), [])

    def test_a_part_with_id_rarity_is_stale_once_any_file_changes(self):
        self.write_parts("csv")
        self.work("csv", 0, 2, metrics=ALL)
        self.write("csv/part-3.csv", csv_of(ROWS[:9]))
        self.work("csv", 1, 2, metrics=ALL)
        self.assertIn("worker 0 is stale", self.refusal("csv", "--merge", metrics=ALL)["cause"])

    def test_a_part_is_stale_after_a_change_deep_inside_a_text_file(self):
        rows = "1,2\n" * 100_000
        (self.folder / "csv").mkdir()
        self.write("csv/a.csv", "shop,item\n1,2\n")
        self.write("csv/b.csv", f"shop,item\n{rows}3,4\n{rows}")
        self.work("csv", 0, 1)
        self.write("csv/b.csv", f"shop,item\n{rows}3,5\n{rows}")
        self.assertIn("stale", self.refusal("csv", "--merge")["cause"])

    def test_a_changed_note_is_refused(self):
        self.write_parts("csv")
        self.work("csv", 0, 1)
        manifest = self.folder / "out/parts/worker0.json"
        manifest.write_text(manifest.read_text().replace('row_count\\":600', 'row_count\\":601'))
        self.assertIn("damaged", self.refusal("csv", "--merge")["cause"])

    def test_a_column_that_one_share_lacks_is_refused_however_the_work_is_divided(self):
        self.write("a.csv", "shop\n1\n")
        self.write("b.csv", "shop,item\n1,2\n")
        for flags in [[], ["--world", 2]]:
            self.assertIn("item", self.refusal("*.csv", *flags)["cause"])
        for worker in range(2):
            self.work("*.csv", worker, 2)
        self.assertIn("item", self.refusal("*.csv", "--merge")["cause"])
        flags = ["--world", 2, "--backend", "mpi"]
        self.assertIn("item", self.refusal("*.csv", *flags)["cause"])

    def test_shares_that_read_a_column_in_different_ways_are_refused(self):
        self.write("a.csv", "shop,item\n1,5\n2,6\n")
        self.write("b.csv", "shop,item\n1|2,NA\n3,soap\n")
        self.assertIn('"item"', self.refusal("*.csv", "--world", 2)["cause"])
        self.assertEqual(list(self.folder.glob("out/[is]*")), [])
        alone = self.analyze("*.csv", "--text-column", "item", out="alone")
        shared = self.analyze("*.csv", "--text-column", "item", "--world", 2)
        self.assertEqual((self.written(), shared["data"]), (self.written("alone"), alone["data"]))

    def test_a_share_may_not_take_for_a_null_what_the_first_takes_for_a_word(self):
        self.write("a.csv", "shop,region\n1,EU\n2,SA\n")
        self.write("b.csv", "shop,region\n3,NA\n4,NA\n")
        self.assertEqual(self.ids_by_feature("*.csv"), {"shop": 4, "region": 4})
        self.assertIn('NA and the like in "region"', self.refusal("*.csv", "--world", 2)["cause"])
        flags = ["--world", 2, "--text-column", "region"]
        self.assertEqual(self.ids_by_feature("*.csv", *flags), {"shop": 4, "region": 4})

    def test_no_share_takes_na_for_a_null_where_a_later_or_an_earlier_one_has_words(self):
        for regions in ["NA", "SA", "SA"], ["", "NA", "SA"], ["", "SA", "NA"], ["NA", "", "SA"]:
            for name, region in zip("abc", regions, strict=True):
                self.write(f"{name}.csv", f"shop,region\n1,{region}\n")
            self.assertIn("NA and the like", self.refusal("*.csv", "--world", 3)["cause"])


class ColumnsTest(AnalyzeCase):
    CLICKS = 'user,tags,tags_weights,w,price,sold\n1,"[1,2]","[0.5,0.5]","[1,2]",2.5,1\n'

    def test_label_dense_and_weights_are_not_measured(self):
        data = self.write("clicks.csv", self.CLICKS)
        self.assertIn("--dense", json.dumps(self.refusal(data)))
        flags = ["--dense", "price", "--label", "sold"]
        self.assertEqual(self.ids_by_feature(data, *flags), {"user": 1, "tags": 2, "w": 2})

    def test_a_planned_scenarios_keys_apply_unless_flags_replace_them(self):
        data = self.write("clicks.csv", self.CLICKS)
        model = self.write(
            "model.toml",
            "[data]\npath = 'clicks.csv'\nlabel = 'sold'\ndense = ['price']\n[[tables]]\n"
            "name = 'tags'\nnum_embeddings = 9\nembedding_dim = 4\nweighted = true\n"
            "weights = 'w'\n",
        )
        self.assertEqual(list(self.ids_by_feature(data, "--plan", model)), ["user", "tags"])
        replaced = self.ids_by_feature(data, "--plan", model, "--label", "user")
        self.assertEqual(list(replaced), ["tags", "sold"])

    def test_bags_in_any_spelling_are_their_ids(self):
        for bags in ["10|20|30", '"10,20,30"', '"{10,20,30}"', "10 20 30", "10^20^30"]:
            data = self.write("bags.csv", f"user,hist,label\n1,{bags},1\n2,{bags},0\n")
            self.assertEqual(self.ids_by_feature(data), {"user": 2, "hist": 6}, bags)

    def test_a_text_column_is_not_split(self):
        data = self.write("a.csv", "user,hist\n1,a|b\n2,c|d|e\n")
        self.assertEqual(self.ids_by_feature(data, "--bag-separator", "|")["hist"], 5)
        self.assertEqual(self.ids_by_feature(data, "--text-column", "hist")["hist"], 2)

    def test_a_late_json_key_is_an_error_or_is_read_when_named(self):
        data = self.write("late.jsonl", json_lines_of([{"a": 1}] * 1500 + [{"a": 1, "b": [2, 3]}]))
        error = self.refusal(data)
        self.assertEqual(error["line"], 1501)
        self.assertIn('"b"', error["cause"])
        named = self.ids_by_feature(data, "--feature", "a", "--feature", "b")
        self.assertEqual(named, {"a": 1501, "b": 2})

    def test_the_header_that_was_taken_is_shown(self):
        data = self.write("towns.csv", "ann,rome\nbob,oslo\ncy,rome\n")
        self.assertEqual(self.analyze(data)["data"]["header"], ["ann", "rome"])
        shown = self.shardsim("analyze", data, "--metric", "seqlen", "--out", "out").stdout
        self.assertRegex(shown, r"header +ann, rome")

    def test_further_columns_of_movielens_are_features_but_its_time_is_not(self):
        data = self.write(
            "ml.csv",
            "user_id,movie_id,rating,timestamp,genre,zip\n1,10,4,5,a,100\n2,20,3,6,b,200\n",
        )
        self.assertEqual(list(self.ids_by_feature(data)), ["movie", "genre", "zip"])
        by_row = self.ids_by_feature(data, "--by-row")
        self.assertEqual(list(by_row), ["user", "movie", "genre", "zip"])

    def test_wrapped_ids_are_counted(self):
        data = self.write("a.csv", "item\n0\n3\n4\n9\n")
        words = [data, "--num-embeddings", 4]
        self.assertEqual(self.analyze(*words)["data"]["features"][0]["wrapped_ids"], 2)
        shown = self.shardsim("analyze", *words, "--metric", "seqlen", "--out", "out").stdout
        self.assertIn("2 of 4 ids of item", shown)

    def test_movielens_wraps_in_a_small_table(self):
        data = self.real_data("movielens-latest-small-ratings.csv")
        movie = self.analyze(data, "--num-embeddings", 1009)["data"]["features"][0]
        self.assertEqual((movie["wrapped_ids"], movie["ids"]), (79_136, 100_836))

    def test_taobaos_click_sequence_has_forty_ids(self):
        data = self.real_data("taobao-sequences.csv")
        (feature,) = self.analyze(data, "--feature", "click_sequence")["features"]
        self.assertEqual([feature[k] for k in ["ids", "distinct_ids", "longest_bag"]], [40, 9, 6])

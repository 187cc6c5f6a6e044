"""The ids and numbers that each type of Parquet, Arrow IPC and NumPy gives."""

import datetime
import decimal
import json
import random
import zipfile

import numpy
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
from command_case import CommandCase

HUGE = 2**64 - 1
FORMATS = {"d.parquet": pyarrow.parquet.write_table, "d.arrow": pyarrow.feather.write_feather}


class ColumnarCase(CommandCase):
    def scenario(self, features, samples):
        tables = "".join(
            f'[[tables]]\nname = "t{i}"\nfeature_names = ["{name}"]\nnum_embeddings = 101\n'
            "embedding_dim = 4\nmanaged_collision.kind = 'hash'\n"
            for i, name in enumerate(features)
        )
        return self.write("m.toml", f"world_size = 1\nsteps = 1\nbatch_size = {samples}\n{tables}")

    def bags(self, path, feature="a", samples=3):
        self.result("run", self.scenario([feature], samples), "--data", path, "--record", "r.json")
        record = json.loads((self.folder / "r.json").read_text())
        (lookup,) = record["steps"][0]["ranks"][0]["lookups"]
        return [[id % 2**64 for id in bag] for bag in lookup["ids"]]

    def refusal(self, path, feature="a"):
        return self.result("run", self.scenario([feature], 3), "--data", path, status=2)["error"]

    def each_format(self, column):
        for name, write in FORMATS.items():
            write(pa.table({"a": column}), self.folder / name)
        return list(FORMATS)


class ArrowTypes(ColumnarCase):
    def test_ids_are_exact_in_every_type(self):
        lists = [[HUGE, 2**53 + 1], [], [7]]
        for column, bags in [
            (pa.array([HUGE, None, 2**53 + 1], pa.uint64()), [[HUGE], [], [2**53 + 1]]),
            (pa.array([-1, 0, 5], pa.int8()), [[HUGE], [0], [5]]),
            (pa.array([2**32 - 1, 0, 5], pa.uint32()), [[2**32 - 1], [0], [5]]),
            (pa.array([4.0, float("nan"), None]), [[4], [], []]),
            (pa.array([decimal.Decimal(HUGE), None, 3], pa.decimal128(20)), [[HUGE], [], [3]]),
            (pa.array([str(HUGE), None, "1|2"], pa.large_string()), [[HUGE], [], [1, 2]]),
            (pa.array(["9", None, "9"]).dictionary_encode(), [[9], [], [9]]),
            (pa.array(lists, pa.list_(pa.uint64())), lists),
            (pa.array(lists, pa.large_list(pa.uint64())), lists),
            (pa.array([[1, None, 2], None, [None]]), [[1, 2], [], []]),
            (pa.array([[[1], [2, 3]], [None, []], [[4]]]), [[1, 2, 3], [], [4]]),
            (pa.array([[1, 2], [5, 6], [3, 4]], pa.list_(pa.int32(), 2)), [[1, 2], [5, 6], [3, 4]]),
            (pa.array([["1", "2"], None, ["3"]]), [[1, 2], [], [3]]),
        ]:
            for name in self.each_format(column):
                self.assertEqual(self.bags(name), bags, (name, column.type))

    def test_text_is_the_id_that_it_is_in_csv(self):
        words = ["Köln", "New York", "Köln"]
        expected = self.bags(self.write("d.csv", "a,b\n" + "".join(f"{w},1\n" for w in words)))
        self.assertEqual(len({id for (id,) in expected}), 2)
        for column in [
            pa.array(words),
            pa.array(words).dictionary_encode(),
            pa.array([[word] for word in words]),
            pa.array([word.encode() for word in words]),
        ]:
            for name in self.each_format(column):
                self.assertEqual(self.bags(name), expected)

    def test_a_field_of_a_struct_is_a_column(self):
        for name in self.each_format(pa.array([{"x": 1, "id": [2, 3]}, None, {"x": 4, "id": [5]}])):
            self.assertEqual(self.bags(name, "a.id"), [[2, 3], [], [5]])

    def test_what_is_no_id_is_refused_with_its_row(self):
        for column, cause in [
            (pa.array([1.0, 2.5, 3.0]), "fraction"),
            (pa.array([1.0, 2.0**53, 3.0]), "lost digits"),
            (pa.array([1.0, 2.0**24, 3.0], pa.float32()), "lost digits"),
            (pa.array([[], [{"id": 1, "weight": 0.5}], []]), "struct"),
            (pa.array([[], [(1, 0.5)], []], pa.map_(pa.int64(), pa.float32())), "type"),
        ]:
            for name in self.each_format(column):
                error = self.refusal(name)
                self.assertIn(cause, error["cause"])
                self.assertIn('"a"', error["cause"])
                self.assertEqual((error["file"], error["line"]), (name, 2))

    def test_times_of_any_unit_order_the_samples(self):
        noon = datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC)
        for name, unit, id, hours in [("p0", "ms", 1, 2), ("p1", "ns", 2, 0), ("p2", "us", 3, 1)]:
            time = pa.array([noon + datetime.timedelta(hours=hours)], pa.timestamp(unit, "UTC"))
            pyarrow.parquet.write_table(pa.table({"a": [id], "at": time}), self.folder / name)
        scenario = self.scenario(["a"], 3)
        self.result("run", scenario, "--data", "p*", "--set", "data.sort_by=at", "--record", "r")
        record = json.loads((self.folder / "r").read_text())
        self.assertEqual(record["steps"][0]["ranks"][0]["lookups"][0]["ids"], [[2], [3], [1]])

    def test_only_the_columns_needed_are_read(self):
        path = self.folder / "d.parquet"
        pyarrow.parquet.write_table(pa.table({"a": [1, 2, 3], "b": ["x", "y", "z"]}), path)
        chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(1)
        with path.open("r+b") as file:
            file.seek(chunk.dictionary_page_offset)
            file.write(b"\xff" * chunk.total_compressed_size)
        self.assertEqual(self.bags("d.parquet"), [[1], [2], [3]])
        self.assertIn("damaged", self.refusal("d.parquet", "b")["cause"])

    def test_a_hive_folders_values_are_columns(self):
        columns = pa.table({"a": [1, 2, 3], "shop": [7, None, 5]})
        pyarrow.parquet.write_to_dataset(columns, self.folder / "t", partition_cols=["shop"])
        self.assertEqual(self.bags("t"), [[3], [1], [2]])
        self.assertEqual(self.bags("t", "shop"), [[5], [7], []])

    def test_na_is_a_value_among_a_hive_folders_words(self):
        columns = pa.table({"a": [1, 2, 3], "region": ["EU", "NA", "SA"]})
        pyarrow.parquet.write_to_dataset(columns, self.folder / "t", partition_cols=["region"])
        expected = self.bags(self.write("d.csv", "a,b\nEU,1\nNA,1\nSA,1\n"))
        self.assertEqual(self.bags("t", "region"), expected)

    def test_truth_values_and_times_are_the_ids_that_they_are_in_csv(self):
        day = datetime.datetime(2024, 1, 31)
        zoned = day.replace(microsecond=500, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
        for value in [True, day.date(), day, day.replace(hour=12), zoned]:
            expected = self.bags(self.write("d.csv", "a,b\n" + f"{value},1\n" * 3))
            for name in self.each_format(pa.array([value] * 3)):
                self.assertEqual(self.bags(name), expected)

    def test_files_that_were_joined_are_refused(self):
        table = pa.table({"a": [1, 2]})
        with pa.ipc.new_stream(self.folder / "d.arrows", table.schema) as stream:
            stream.write_table(table)
        for name in ["d.arrows", *self.each_format(table["a"])]:
            (self.folder / name).write_bytes((self.folder / name).read_bytes() * 3)
            self.assertIn("several files joined", self.refusal(name)["cause"])

    def test_a_float32_label_reaches_a_threshold_of_its_own_value(self):
        def loss(labels, *flags):
            columns = pa.table({"a": range(30), "label": labels})
            pyarrow.parquet.write_table(columns, self.folder / "d.parquet")
            result = self.result("train", self.scenario(["a"], 3), "--data", "d.parquet", *flags)
            return result["epochs"][0]["train_loss"]

        ratios = pa.array([0, 0.7] * 15, pa.float32())
        self.assertEqual(loss(ratios, "--set", "data.label_threshold=0.7"), loss([0, 1] * 15))


class DictionaryCodes(CommandCase):
    """analyze counts the codes of Parquet's dictionaries, where other formats give it ids."""

    def analysis(self, name, *words):
        flags = ["--metric", "seqlen,id_rarity,id_frequency", "--out", "out"]
        features = self.result("analyze", name, *flags, *words)["data"]["features"]
        return features, {path.name: path.read_bytes() for path in self.folder.glob("out/*/*")}

    def test_any_layout_of_pages_gives_the_result_of_the_plain_ids(self):
        draw = random.Random(1)

        def column(cell, kind=None):
            return pa.array([cell() for _ in range(9000)], kind)

        def bag(longest, *others):
            return [
                draw.choice([draw.randrange(50), *others]) for _ in range(draw.randrange(longest))
            ]

        table = pa.table(
            {
                "one": column(lambda: HUGE - draw.randrange(3000), pa.uint64()),
                "gaps": column(lambda: draw.choice([None, -1, 7]), pa.int32()),
                "rare_gaps": pa.array([2**32 - 1] * 5000 + [None] + [3] * 3999, pa.uint32()),
                "none": column(lambda: None, pa.int64()),
                "small": column(lambda: draw.randrange(-9, 9), pa.int8()),
                "bags": column(lambda: draw.choice([None, bag(9, None)])),
                "many": column(lambda: [draw.randrange(10**6) for _ in range(9)]),
                "nested": column(lambda: [bag(3), None, bag(3)]),
                "outer": column(lambda: draw.choice([None, {"inner": bag(4)}])),
                "long": pa.array([[]] * 4095 + [list(range(9000))] * 2 + [[1]] * 4903),
                "text": column(lambda: draw.choice(["a", "b"])),
            }
        )
        table = table.cast(table.schema.set(0, table.field(0).with_nullable(False)))
        pyarrow.feather.write_feather(table, self.folder / "d.arrow")
        for words in [[], ["--world", 3, "--num-embeddings", 11]]:
            expected = self.analysis("d.arrow", *words)
            for layout in [
                {},
                {"row_group_size": 4096},
                {"row_group_size": 700, "data_page_version": "2.0"},
                {"data_page_size": 100, "write_batch_size": 70},
                {"row_group_size": 8000, "dictionary_pagesize_limit": 9000},
            ]:
                with self.subTest(words=words, layout=layout):
                    pyarrow.parquet.write_table(table, self.folder / "d.parquet", **layout)
                    self.assertTrue(self.analysis("d.parquet", *words) == expected)

    def test_rarity_is_right_among_more_ids_than_16_bits_can_number(self):
        # The last 90,000 ids have few that were numbered late, and those before them have many.
        ids = numpy.r_[0:90_000, numpy.random.default_rng(1).integers(0, 70_000, 90_000)]
        rarities = numpy.floor(100 * numpy.log2(len(ids) / numpy.bincount(ids)[ids]) + 0.5)
        for width in [1, 3]:
            table = pa.table({"a": ids if width == 1 else ids.reshape(-1, width).tolist()})
            for name, write in FORMATS.items():
                write(table, self.folder / name)
                written = self.analysis(name)[1]["id_rarity_sample_to_metric.bin"]
                sums = rarities.reshape(-1, width).sum(axis=1)
                self.assertTrue(numpy.array_equal(numpy.frombuffer(written, "<u2"), sums))

    def test_a_code_beyond_its_dictionary_is_refused(self):
        path = self.folder / "d.parquet"
        pyarrow.parquet.write_table(pa.table({"a": [5, 6, 7, 5] * 2}), path, compression="none")
        chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(0)
        with path.open("r+b") as file:
            # The last byte holds four codes of two bits.
            file.seek(chunk.dictionary_page_offset + chunk.total_compressed_size - 1)
            file.write(b"\xff")
        error = self.result("analyze", "d.parquet", "--metric", "seqlen", "--out", "o", status=2)
        self.assertIn("beyond its dictionary", error["error"]["cause"])
        self.assertEqual(error["error"]["file"], "d.parquet")


class NumpyArrays(ColumnarCase):
    def setUp(self):
        super().setUp()
        self.sparse = numpy.arange(3 * 26, dtype=numpy.int32).reshape(3, 26)
        numpy.save(self.folder / "day_0_dense.npy", numpy.ones((3, 13), numpy.float32))
        numpy.save(self.folder / "day_0_labels.npy", numpy.array([[0], [1], [0]], numpy.int32))

    def test_mlperfs_three_arrays_are_one_table(self):
        numpy.save(self.folder / "day_0_sparse.npy", self.sparse)
        for path in ["day_0_sparse.npy", "day_0_*.npy"]:
            self.assertEqual(self.bags(path, "cat_2"), [[2], [28], [54]])
        data = self.result("train", self.scenario(["C3"], 3), "--data", "day_0_*")["data"]
        self.assertEqual((data["rows"], data["label"], len(data["dense"])), (3, "label", 13))
        self.assertFalse(data["dense_are_counts"])

    def test_mlperfs_multi_hot_archive_has_a_bag_in_each_row(self):
        bags = {str(i): self.sparse[:, : 1 + i % 3] + i for i in range(26)}
        for save in [numpy.savez, numpy.savez_compressed]:
            save(self.folder / "day_0_sparse_multi_hot.npz", **bags)
            self.assertEqual(self.bags("day_0_*", "cat_1"), [[1, 2], [27, 28], [53, 54]])
        numpy.save(self.folder / "day_0_sparse.npy", self.sparse)
        self.assertIn("both one-hot and multi-hot", self.refusal("day_0_*", "cat_1")["cause"])

    def test_arrays_that_would_be_misread_are_refused(self):
        for array, cause in [
            (self.sparse[:2], "3 and 2 rows"),
            (numpy.asfortranarray(self.sparse), "not rows of numbers"),
            (self.sparse.astype(">i4"), "not rows of numbers"),
            (self.sparse.astype(object), "not rows of numbers"),
        ]:
            numpy.save(self.folder / "day_0_sparse.npy", array)
            self.assertIn(cause, self.refusal("day_0_sparse.npy", "cat_0")["cause"])

    def test_a_spreadsheet_is_named_as_one(self):
        with zipfile.ZipFile(self.folder / "d.xlsx", "w") as archive:
            archive.writestr("xl/workbook.xml", "<workbook/>")
        self.assertIn("spreadsheet", self.refusal("d.xlsx")["cause"])

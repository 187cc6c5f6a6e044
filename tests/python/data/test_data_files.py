"""What run, train, tune-zch and fuzz make of the data that they are given."""

import bz2
import contextlib
import gzip
import io
import json
import random
import re
import subprocess
import sys
import tomllib
import unicodedata

import numpy
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from command_case import PROGRAM, CommandCase

import shardsim

WEIGHTED = "weighted = true\n"
SAMPLE_COUNT = 96


def table(name, more="", rows=101):
    return f'[[tables]]\nname = "{name}"\nnum_embeddings = {rows}\nembedding_dim = 4\n{more}'


def drawn_samples(count=SAMPLE_COUNT):
    draw = random.Random(1)
    samples = []
    for _ in range(count):
        bag = [draw.randrange(101) for _ in range(draw.randrange(4))]
        samples.append(
            {
                "user": draw.randrange(2**62),
                "item": bag,
                "item_weights": [draw.randrange(1, 999) / 1000 for _ in bag],
                "label": draw.randrange(2),
            }
        )
    return samples


def as_csv(samples):
    lines = [",".join(f'"{value}"' for value in sample.values()) for sample in samples]
    return "\n".join([",".join(samples[0]), *lines, ""]).encode()


def as_json_lines(samples):
    return "".join(json.dumps(sample) + "\n" for sample in samples).encode()


def as_parquet(samples):
    out = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(samples), out, row_group_size=25, write_page_checksum=True
    )
    return out.getvalue()


def as_ipc(samples, new=pyarrow.ipc.new_file):
    out = io.BytesIO()
    columns = pyarrow.Table.from_pylist(samples)
    with new(out, columns.schema) as writer:
        writer.write_table(columns, max_chunksize=25)
    return out.getvalue()


def as_zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def saved(save, *arrays, **named):
    out = io.BytesIO()
    save(out, *arrays, **named)
    return out.getvalue()


class DataCase(CommandCase):
    def setUp(self):
        super().setUp()
        self.samples = drawn_samples()
        self.model(table("user") + table("item", WEIGHTED))

    def model(self, tables, top="batch_size = 12\n"):
        return self.write("model.toml", top + tables)

    def store(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        return name

    def parts(self, folder, encode=as_parquet, ending="parquet"):
        cuts = [(0, 7), (7, 50), (50, SAMPLE_COUNT)]
        return [
            self.store(f"{folder}/part-{i}.{ending}", encode(self.samples[first:end]))
            for i, (first, end) in enumerate(cuts)
        ]

    def piped(self, data, *words):
        done = subprocess.run(
            [PROGRAM, *map(str, words), "--json"], cwd=self.folder, input=data, capture_output=True
        )
        if done.returncode == 3 and b"MPI" in done.stderr:
            self.skipTest(done.stderr)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return json.loads(done.stdout)

    def digest(self, *words, scenario="model.toml"):
        return self.result("run", scenario, *words)["runs"][0]["digest"]

    def error(self, *words):
        error = self.result(*words, status=2)["error"]
        return error["message"] + "\n" + error["remedy"]

    def fed(self, data, feature, *words):
        """The ids and weights that one rank is given, in a step that takes the whole file."""
        whole = ["--world", 1, "--steps", 1, "--set", "batch_size=1000"]
        self.shardsim("run", "model.toml", "--data", data, *whole, "--record", "fed.json", *words)
        (step,) = json.loads((self.folder / "fed.json").read_text())["steps"]
        return next(each for each in step["ranks"][0]["lookups"] if each["feature"] == feature)


class RightValuesTest(DataCase):
    def test_a_bag_is_its_ids_in_any_common_spelling(self):
        self.model(table("hist"))
        bags = [[10, 20, 30], [20, 30], [10, 30]]
        for spelling, joint in [("{}", "|"), ("{}", "^"), ('"{}"', ","), ('"{{{}}}"', ",")]:
            with self.subTest(spelling=spelling, joint=joint):
                cells = [spelling.format(joint.join(map(str, bag))) for bag in bags]
                self.write("bags.csv", "user,hist\n" + "".join(f"1,{cell}\n" for cell in cells))
                self.assertEqual(self.fed("bags.csv", "hist")["ids"], bags)
        self.write("bags.inter", "user:token\thist:token_seq\n1\t10 20 30\n2\t20 30\n3\t10 30\n")
        self.assertEqual(self.fed("bags.inter", "hist")["ids"], bags)

    def test_keys_settle_what_the_file_cannot(self):
        self.model(table("hist"))
        self.write("bags.csv", "user,hist\n1,10+20\n2,30\n")
        fed = self.fed("bags.csv", "hist", "--set", "data.bag_separator=+")
        self.assertEqual(fed["ids"], [[10, 20], [30]])
        self.write("bags.csv", "user,hist\n1,10|20\n2,1.5\n")
        fed = self.fed("bags.csv", "hist", "--set", "data.text_columns=hist")
        self.assertEqual(list(map(len, fed["ids"])), [1, 1])

    def test_taobaos_click_sequences_hold_forty_ids(self):
        self.model(table("click_sequence", rows=10**6))
        bags = self.fed(self.real_data("taobao-sequences.csv"), "click_sequence")["ids"]
        self.assertEqual((sum(map(len, bags)), max(map(len, bags))), (40, 6))
        self.assertEqual(bags[0], [170301, 573514])

    def test_decimal_ids_in_criteos_layout_stay_decimal(self):
        self.model(table("C3", rows=40))
        rows = [[number % 2, *[1] * 13, *[number] * 26] for number in range(9, 38)]
        self.write("encoded.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))
        self.assertEqual(self.fed("encoded.csv", "C3")["ids"], [[n] for n in range(9, 38)])

    def test_ratings_of_0_and_1_are_the_labels(self):
        self.model(table("movie"), "batch_size = 16\noptimizer.learning_rate = 1.0\n")
        rows = "".join(f"{i % 7},{i % 10},{i % 2},{i}\n" for i in range(2000))
        self.write("implicit.csv", "user_id,item_id,rating,timestamp\n" + rows)
        result = self.result("train", "model.toml", "--data", "implicit.csv", "--epochs", 2)
        self.assertGreater(result["epochs"][-1]["eval_auc"], 0.9)

    def test_a_number_in_single_quotes_is_not_hashed(self):
        self.model(table("movie"))
        self.write("quoted.csv", "user,movie,label\n'1','10',1\n'2','20',0\n")
        self.assertEqual(self.fed("quoted.csv", "movie")["ids"], [[10], [20]])

    def test_columns_beyond_movielens_are_features(self):
        self.model(table("zip", rows=1000))
        self.write("more.csv", "user_id,movie_id,rating,timestamp,zip\n1,9,4,5,100\n2,8,3,6,200\n")
        self.assertEqual(self.fed("more.csv", "zip")["ids"], [[100], [200]])
        tuned = [each["feature"] for each in self.result("tune-zch", "more.csv")["features"]]
        self.assertEqual(tuned, ["user", "movie", "zip"])

    def test_a_json_key_that_comes_late_is_not_left_out(self):
        self.store("late.jsonl", as_json_lines([{"user": 1}] * 2000 + [{"user": 1, "new": 5}]))
        tuned = self.result("tune-zch", "late.jsonl", "--slots", 4)["features"]
        self.assertEqual([(t["feature"], t["ids"]) for t in tuned], [("user", 2001), ("new", 1)])

    def test_a_fraction_is_no_id(self):
        self.model(table("item"))
        self.write("fraction.csv", "item,label\n1,0\n2.5,1\n")
        self.assertRegex(
            self.error("run", "model.toml", "--data", "fraction.csv"), r"csv:3: .*item"
        )

    def test_one_text_is_one_id_however_it_is_composed(self):
        self.model(table("item"))
        texts = [unicodedata.normalize(form, "café") for form in ["NFC", "NFD"]] + ["cafe"]
        self.store("text.csv", ("item,label\n" + "".join(f"{t},1\n" for t in texts)).encode())
        composed, decomposed, other = self.fed("text.csv", "item")["ids"]
        self.assertEqual(composed, decomposed)
        self.assertNotEqual(composed, other)

    def test_run_reads_counts_and_refuses_only_the_rows_that_it_uses(self):
        self.model(table("item"), "batch_size = 2\nsteps = 2\n")
        self.write("tail.csv", "item,label\n" + "200,1\n" * 8 + "2.5,1\n")
        for more in [[], ["--set", "checkpoint.after_step=0"]]:
            data = self.result("run", "model.toml", "--data", "tail.csv", *more)["data"]
            self.assertEqual((data["rows"], data["features"][0]["wrapped_ids"]), (8, 8))
        self.assertIn("csv:10", self.error("run", "model.toml", "--data", "tail.csv", "--steps", 3))


class WeightsTest(DataCase):
    def setUp(self):
        super().setUp()
        self.write("two.csv", 'a,b,a_weights,w,label\n"[1,2]","[3,4]","[0.25,0.75]","[2,3]",1\n')

    def test_a_weighted_table_gets_the_files_weights(self):
        self.model(table("a", WEIGHTED))
        self.assertEqual(self.fed("two.csv", "a")["weights"], [[0.25, 0.75]])
        self.model(table("a", WEIGHTED + 'weights = "w"\n'))
        self.assertEqual(self.fed("two.csv", "a")["weights"], [[2, 3]])

    def test_each_feature_of_a_table_has_its_own(self):
        self.model(table("t", WEIGHTED + 'feature_names = ["b", "a"]\nweights = ["w", ""]\n'))
        self.assertEqual(self.fed("two.csv", "a")["weights"], [[0.25, 0.75]])
        self.assertEqual(self.fed("two.csv", "b")["weights"], [[2, 3]])

    def test_a_weights_key_that_cannot_hold_is_refused(self):
        named = WEIGHTED + 'weights = "w"\n'
        sharing = table("t", WEIGHTED + 'feature_names = ["a"]\n')
        for tables, cause in [
            (table("a", 'weights = "w"\n'), "is not weighted"),
            (table("t", named + 'feature_names = ["a", "b"]\n'), "a column for each feature"),
            (table("a", named) + sharing, "An id has one weight"),
            (sharing + table("a", named), "An id has one weight"),
            (table("a", WEIGHTED + 'weights = "absent"\n'), "absent"),
        ]:
            with self.subTest(tables):
                self.assertIn(cause, self.error("run", self.model(tables), "--data", "two.csv"))

    def test_a_key_about_a_file_is_refused_without_one(self):
        for key in ["label", "dense", "bag_separator", "text_columns", "label_threshold"]:
            error = self.error(
                "run", "model.toml", "--set", f"data.{key}={4 if '_t' in key else 'x'}"
            )
            self.assertRegex(error, f"data.{key} .* there is no file")
        error = self.error("run", "model.toml", "--set", "tables.item.weights=w")
        self.assertRegex(error, r"tables\[1\].weights .* there is no file")

    def test_without_a_column_run_says_that_it_drew_them_and_train_refuses(self):
        self.model(table("b", WEIGHTED))
        words = ["model.toml", "--data", "two.csv"]
        self.assertIn("drawn from the seed", " ".join(self.result("run", *words)["not_covered"]))
        self.assertRegex(self.error("train", *words), r'model.toml:6: .* no column "b_weights"')
        self.model(table("a", WEIGHTED))
        self.assertNotIn("drawn", " ".join(self.result("run", *words)["not_covered"]))

    def test_weights_that_round_give_no_false_verdict_under_exact_arithmetic(self):
        self.store("data.csv", as_csv(self.samples))
        words = ["run", "model.toml", "--data", "data.csv", "--world", "1..4"]
        required = ["--require", "reference-forward,reference-update,fused-kernel-parity"]
        for sharding in ["row_wise", "table_wise", "column_wise", "data_parallel"]:
            for pooling in ["sum", "mean"]:
                keys = [f"tables.item.sharding_type={sharding}", f"tables.item.pooling={pooling}"]
                self.shardsim(*words, *required, "--set", keys[0], "--set", keys[1])
        mean = ["--set", "tables.item.pooling=mean", "--set", "tables.item.sharding_type=row_wise"]
        self.shardsim(*words, *mean, "--inject", "mean-divided-per-shard", status=1)

    def test_weights_of_0_prove_nothing(self):
        self.write("zero.csv", "a,b,a_weights\n" + "1,2,0\n" * 24 + "1,2,0.5\n")
        words = ["run", self.model(table("a", WEIGHTED)), "--data", "zero.csv"]
        (run,) = self.result(*words, "--steps", 1, status=3)["runs"]
        self.assertEqual([each["kind"] for each in run["unchecked"]], ["zero-weights"])
        self.shardsim(*words, "--steps", 2)
        self.shardsim(*words, "--steps", 2, "--set", "checkpoint.after_step=0")
        self.model(table("a", WEIGHTED) + table("b"))
        self.assertIn("was 0", " ".join(self.result(*words, "--steps", 1)["not_covered"]))

    def test_train_learns_a_label_that_only_the_weights_decide(self):
        draw = random.Random(2)
        samples = []
        for _ in range(3000):
            weights = [draw.random(), draw.random()]
            row = {"time": draw.random(), "user": 1, "item": [1, 2], "item_weights": weights}
            samples.append(row | {"label": int(weights[0] > weights[1])})
        self.store("decided.parquet", as_parquet(samples))
        for more in [[], ["--set", "data.sort_by=time"]]:
            words = ["model.toml", "--data", "decided.parquet", "--epochs", 2, *more]
            self.assertGreater(self.result("train", *words)["epochs"][-1]["eval_auc"], 0.9)

    def test_a_shrunk_failure_keeps_its_meaning_wherever_it_is_replayed(self):
        self.store("data.csv", as_csv(self.samples).replace(b"item_weights", b"w"))
        item = WEIGHTED + 'weights = "w"\npooling = "mean"\nsharding_type = "row_wise"\n'
        self.model(table("item", item), 'data = { path = "data.csv", label = "label" }\n')
        bug = ["--inject", "mean-divided-per-shard"]
        for more in [[], ["--no-shrink"]]:
            words = ["--around", "model.toml", "--cases", 10, "--jobs", 1, "--fail-fast", *more]
            (failure,) = self.result("fuzz", *words, *bug, status=1)["failures"]
            self.shardsim("run", failure["scenario"], *bug, status=1)
            self.shardsim("run", failure["scenario"])
        written = tomllib.loads((self.folder / failure["scenario"]).read_text())
        self.assertEqual(written["tables"][0]["weights"], "w")
        self.assertEqual(written["data"]["path"], str(self.folder.resolve() / "data.csv"))


class TrainingTest(DataCase):
    def test_taobao_trains(self):
        self.model(table("userid") + table("adgroup_id") + table("cate_id"))
        words = ["--data", self.real_data("taobao-100.parquet"), "--set", "data.label=clk"]
        result = self.result("train", "model.toml", *words, "--epochs", 5)
        first, *_, last = result["epochs"]
        self.assertEqual(first["samples"] + first["eval_samples"], 100)
        self.assertLess(last["train_loss"], first["train_loss"])

    def test_the_label_and_the_dense_values_are_those_that_the_keys_name(self):
        draw = random.Random(3)
        prices = [draw.uniform(-1, 1) for _ in range(3000)]
        rows = "".join(f"1,{price},{5 if price > 0 else 2}\n" for price in prices)
        self.write("prices.csv", "user,price,stars\n" + rows)
        keys = 'path = "prices.csv", label = "stars", label_threshold = 3, dense = ["price"]'
        self.model(table("user"), f"batch_size = 12\ndata = {{ {keys} }}\n")
        result = self.result("train", "model.toml", "--epochs", 2)
        self.assertGreater(result["epochs"][-1]["eval_auc"], 0.9)
        self.assertEqual(result["data"]["dense"], ["price"])
        self.assertIn("only train reads", " ".join(self.result("run", "model.toml")["not_covered"]))

    def test_train_accepts_what_tune_zch_writes_for_several_files_and_its_flags(self):
        rows = "".join(f'{i}+{i + 1},"[0.5,2]",{i}.5,{i % 5},a|{i % 3}\n' for i in range(40))
        for name in ["a.csv", "b.csv"]:
            self.write(name, "hist,hist_weights,price,stars,tag\n" + rows)
        flags = ["--label", "stars", "--label-threshold", 2.5, "--dense", "price"]
        flags += ["--bag-separator", "+", "--text-column", "tag"]
        tuned = self.result("tune-zch", "a.csv", "b.csv", *flags, "--out", "tuned.toml")
        self.assertEqual([each["ids"] for each in tuned["features"]], [160, 80])
        data = self.result("train", "tuned.toml")["data"]
        self.assertEqual((data["files"], data["rows"], data["dense"]), (2, 80, ["price"]))
        self.assertEqual(data["label"], "stars >= 2.5")
        read = [(each["ids"], each["weights"]) for each in data["features"]]
        self.assertEqual(read, [(160, "hist_weights"), (80, None)])


class SourcesTest(DataCase):
    def setUp(self):
        super().setUp()
        self.csv = as_csv(self.samples)
        self.expected = self.digest("--data", self.store("data.csv", self.csv))

    def test_the_same_samples_give_one_digest(self):
        files = {
            "data.jsonl": as_json_lines(self.samples),
            "data.parquet": as_parquet(self.samples),
            "data.arrow": as_ipc(self.samples),
            "data.arrows": as_ipc(self.samples, pyarrow.ipc.new_stream),
            "data.csv.zst": as_zstd(self.csv),
            "data.csv.gz": gzip.compress(self.csv),
            "data.csv.bz2": bz2.compress(self.csv),
        }
        for name, data in files.items():
            with self.subTest(name):
                self.assertEqual(self.digest("--data", self.store(name, data)), self.expected)
                result = self.piped(data, "run", "model.toml", "--data", "-")
                self.assertEqual(result["runs"][0]["digest"], self.expected)
        self.samples[-1]["item_weights"] = [0.5] * len(self.samples[-1]["item"])
        self.samples[0]["item_weights"] = [0.5] * len(self.samples[0]["item"])
        self.assertNotEqual(
            self.digest("--data", self.store("x", as_csv(self.samples))), self.expected
        )

    def test_so_do_their_parts_however_they_are_named(self):
        a, b, c = self.parts("spark")
        self.store("spark/_SUCCESS", b"")
        self.parts("text", as_csv, "csv")
        for words in [
            ["model.toml", "--data", "spark"],
            ["model.toml", "--data", "text/"],
            ["model.toml", "--data", "spark/part-*"],
            ["model.toml", "--data", a, b, c, "--seed", 1],
            ["model.toml", "--data", a, "--data", b, c],
            ["--data", a, b, c, "model.toml", "--seed", 1],
            ["--data", a, b, c, "--seed", 1, "model.toml"],
            ["--data", "spark", "model.toml"],
            ["model.toml", "--set", f"data.path={[a, b, c]}"],
        ]:
            with self.subTest(words):
                self.assertEqual(self.result("run", *words)["runs"][0]["digest"], self.expected)

    def test_the_folder_of_a_scenario_is_no_glob(self):
        self.parts("try[1]*")
        self.store("try1/part-0.parquet", as_parquet(self.samples[::-1]))
        self.store("try1/elsewhere.csv", self.csv)
        model = (self.folder / "model.toml").read_text()
        for path in ['"part-*"', '["part-0.parquet", "part-[12].parquet"]']:
            name = self.write("try[1]*/model.toml", f"data.path = {path}\n{model}")
            self.assertEqual(self.digest(scenario=name), self.expected)
        self.write(name, f'data.path = "elsewhere.csv"\n{model}')
        self.assertIn("elsewhere.csv", self.error("run", name))

    def test_python_takes_lists_globs_and_standard_input(self):
        names = [self.folder / name for name in self.parts("try[1]")]
        model = self.folder / "model.toml"
        results = [shardsim.run(model, data=names)]
        with contextlib.chdir(names[0].parent):
            for path in ["part-*", [name.name for name in names]]:
                results.append(
                    shardsim.run(tomllib.loads(model.read_text()) | {"data": {"path": path}})
                )
        self.assertEqual([each.runs[0].digest for each in results], [self.expected] * 3)
        code = f"import shardsim; print(shardsim.run({str(model)!r}, data='-').runs[0].digest)"
        printed = subprocess.check_output([sys.executable, "-B", "-c", code], input=self.csv)
        self.assertEqual(printed.decode().strip(), self.expected)

    def assert_piped_like_a_file(self, *words, figures):
        from_file = self.result(*["data.csv" if word == "-" else word for word in words])
        piped = self.piped(self.csv, *words)
        self.assertEqual((figures(piped), piped["data"]), (figures(from_file), from_file["data"]))

    def test_standard_input_serves_a_run_that_reads_it_several_times(self):
        remapped = ["managed_collision=true", "sharding_type=row_wise"]
        for more in [
            ["--world", "1..3"],
            ["--schedules", 3],
            ["--set", "checkpoint.after_step=1"],
            ["--trace", "trace.json"],
            ["--html", "page.html"],
            ["--as", "torchrec", "--world", 1, *[f"--set=tables.user.{key}" for key in remapped]],
            ["--backend", "mpi"],
        ]:
            with self.subTest(more):
                words = ["run", "model.toml", "--data", "-", *more]
                self.assert_piped_like_a_file(*words, figures=lambda r: r["runs"][-1]["digest"])
        self.assertNotIn("could not be repeated", (self.folder / "page.html").read_text())

    def test_standard_input_serves_train_tune_zch_and_fuzz(self):
        self.assert_piped_like_a_file(
            "tune-zch", "-", figures=lambda r: r["recommended"]["hit_rate"]
        )
        model = (self.folder / "model.toml").read_text()
        self.store("in/model.toml", f'data.path = "-"\n{model}'.encode())
        result = self.piped(
            self.csv, "fuzz", "--around", "in/model.toml", "--cases", 6, "--jobs", 2
        )
        self.assertEqual((result["cases"], result["data"]["rows"]), (6, SAMPLE_COUNT))
        for backend in ["sim", "mpi"]:
            words = ["train", "model.toml", "--data", "-", "--epochs", 2, "--backend", backend]
            self.assert_piped_like_a_file(*words, figures=lambda r: r["epochs"])


class SummaryTest(DataCase):
    def test_wrapped_ids_are_counted(self):
        self.model(table("movie", rows=1009), "batch_size = 4096\n")
        ratings = self.real_data("movielens-latest-small-ratings.csv")
        text = self.shardsim("train", "model.toml", "--data", ratings).stdout
        self.assertIn("79,136 of 100,836 ids of movie", text)

    def test_ids_that_a_remapper_takes_do_not_wrap(self):
        self.store("data.csv", as_csv(self.samples))
        for more, wrapped in [("", SAMPLE_COUNT), ("managed_collision = true\n", 0)]:
            data = self.result("run", self.model(table("user", more)), "--data", "data.csv")["data"]
            self.assertEqual(data["features"][0]["wrapped_ids"], wrapped)

    def test_the_header_that_was_taken_is_shown(self):
        self.write("text.csv", "alice,apple\nbob,pear\ncarol,plum\n")
        self.assertRegex(self.shardsim("tune-zch", "text.csv").stdout, r"header +alice, apple\n")

    def test_every_command_shows_it_once(self):
        self.store("data.csv", as_csv(self.samples))
        self.model(table("item", WEIGHTED), 'data.path = "data.csv"\n')
        target = f"{sys.executable} -B {shardsim.__path__[0]}/../../fixtures/targets/example.py"
        for words in [
            ["run", "model.toml", "--world", "1..3"],
            ["run", "model.toml", "--target", target, "--set", "tables.item.weighted=false"],
            ["train", "model.toml"],
            ["fuzz", "--around", "model.toml", "--cases", 2, "--jobs", 1],
            ["tune-zch", "data.csv", "--feature", "item"],
        ]:
            with self.subTest(words):
                text = self.shardsim(*words).stdout
                self.assertEqual(len(re.findall(r"\nData  96 rows read from 1 file", text)), 1)
                self.assertRegex(text, r"item: .*0 to 3 ids a sample")
                data = self.result(*words)["data"]
                ids = sum(len(sample["item"]) for sample in self.samples)
                self.assertEqual((data["features"][0]["ids"], data["unused"][0]), (ids, "user"))

    def test_it_is_a_few_lines_however_many_columns_there_are(self):
        names = [f"column_{i}" for i in range(120)]
        self.store("wide.csv", as_csv([dict.fromkeys(names, 500)] * 3))
        self.model("".join(map(table, names[:60])))
        text = self.shardsim("run", "model.toml", "--data", "wide.csv").stdout
        self.assertLessEqual(text.split("\nData  ")[1].split("\n\n")[0].count("\n"), 7)
        self.assertIn("180 of 180 ids", text)
        data = self.result("run", "model.toml", "--data", "wide.csv")["data"]
        self.assertEqual((len(data["features"]), data["unused"]), (60, names[60:]))


class OutputsTest(DataCase):
    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def assert_refused(self, cause, *words):
        with self.subTest(words):
            before = self.files()
            self.assertIn(cause, self.error(*words))
            self.assertEqual(self.files(), before)

    def test_no_output_replaces_a_part_or_becomes_one(self):
        names = self.parts("logs/day=1")
        (self.folder / "link").symlink_to("logs/day=1/new")
        for data in [["logs"], ["logs/day=*"], ["logs/*/*"], names]:
            for line in [
                ["run", "model.toml", "--data", *data, "--junit"],
                ["run", "model.toml", "--set", f"data.path={data}", "--html"],
                ["plan", "model.toml", "--set", f"data.path={data}", "--html"],
                ["tune-zch", *data, "--out"],
            ]:
                self.assert_refused("an input of this run", *line, names[1])
                for new in ["logs/day=1/new", "link"] if data != names else []:
                    self.assert_refused("the next run would read it", *line, new)
        for flag in ["--save", "--logdir"]:
            words = ["train", "model.toml", "--data", "logs", flag, "logs/more/new"]
            self.assert_refused("the next run would read it", *words)

    def test_an_output_may_lie_beside_what_a_glob_takes(self):
        self.parts("logs")
        self.shardsim("run", "model.toml", "--data", "logs/*.parquet", "--junit", "logs/run.xml")
        self.shardsim("run", "model.toml", "--data", "logs/*.parquet", "--save", "logs/saved")

    def test_no_output_replaces_the_file_on_standard_input(self):
        data = as_csv(self.samples)
        with open(self.folder / self.store("data.csv", data)) as file:
            words = [PROGRAM, "run", "model.toml", "--data", "-", "--junit", "data.csv"]
            done = subprocess.run(words, cwd=self.folder, stdin=file, capture_output=True)
        self.assertEqual((done.returncode, (self.folder / "data.csv").read_bytes()), (2, data))


class BadFilesTest(DataCase):
    def test_a_truncated_or_damaged_file_is_refused_by_name(self):
        self.model(table("C1"), "batch_size = 12\nsteps = 100\n")
        numbers = numpy.arange(1000, 1000 + SAMPLE_COUNT)
        samples = [{"C1": int(number), "label": int(number % 2)} for number in numbers]
        text = as_csv(samples)
        self.store("day_0_dense.npy", saved(numpy.save, numpy.ones((SAMPLE_COUNT, 13), "float32")))
        self.store("day_0_labels.npy", saved(numpy.save, (numbers % 2).reshape(-1, 1)))
        files = {
            "data.parquet": as_parquet(samples),
            "data.arrow": as_ipc(samples),
            "data.arrows": as_ipc(samples, pyarrow.ipc.new_stream),
            "day_0_sparse.npy": saved(numpy.save, numbers.repeat(26).reshape(-1, 26)),
            "data.npz": saved(numpy.savez, C1=numbers, label=numbers % 2),
            "data.csv.gz": gzip.compress(text),
            "data.csv.zst": as_zstd(text),
            "data.csv.bz2": bz2.compress(text),
        }
        for name, data in files.items():
            # Arrow IPC, .npy and this zstd have no checksum, so only their framing shows damage.
            at = 10 if name.endswith((".arrows", ".npy", ".zst")) else len(data) // 8
            at = len(data) - 40 if name.endswith(".arrow") else at
            forms = {
                "cut in the middle": data[: len(data) // 2 + 1],
                "cut near the end": data[:-11],
                "damaged": data[:at] + b"\xf7" * 32 + data[at + 32 :],
            }
            for command in ["run", "train"]:
                words = [command, "model.toml", "--data", name]
                self.store(name, data)
                self.assertEqual(self.result(*words)["data"]["rows"], SAMPLE_COUNT, name)
                for form, bad in forms.items():
                    with self.subTest(name=name, form=form, command=command):
                        self.store(name, bad)
                        self.assertIn(name, self.error(*words))

    def converted(self, name, line, *words):
        """Runs the command that the error gives, and returns the file that it makes."""
        error = self.result(*words, status=2)["error"]
        self.assertEqual((error["file"], error["line"]), (name, line))
        before = set(self.folder.iterdir())
        (command,) = re.findall(r"iconv [^`\n]*", error["remedy"])
        subprocess.run(command, shell=True, cwd=self.folder, check=True)
        (made,) = set(self.folder.iterdir()) - before
        return made

    def test_other_encodings_are_refused_with_a_command_that_converts_them(self):
        model = "steps = 1\n# in €\n" + table("item")
        data = "item,label\ntea,0\ncafé €,1\n"
        self.store("model.toml", model.encode())
        expected = self.digest("--data", self.store("data.csv", data.encode()))
        for encoding, model_line, data_line in [("utf-16", 1, 1), ("windows-1252", 2, 3)]:
            with self.subTest(encoding):
                name = self.store(f"my {encoding}.csv", data.encode(encoding))
                made = self.converted(name, data_line, "run", "model.toml", "--data", name)
                self.assertEqual(self.digest("--data", made), expected)
                name = self.store(f"my {encoding}.toml", model.encode(encoding))
                made = self.converted(name, model_line, "run", name)
                self.assertEqual(self.digest("--data", "data.csv", scenario=made), expected)

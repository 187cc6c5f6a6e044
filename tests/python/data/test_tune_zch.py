"""`tune-zch` on files as people have them, and `train` on what it recommends."""

import json
import random

from command_case import CommandCase
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def clicks(count=1500):
    """(timestamp, item, label) in time order. Items come and go."""
    draw = random.Random(2).randrange
    return [(i // 3, 7919 * (i // 10 + draw(40)) % 100_003, draw(2)) for i in range(count)]


def csv_of(rows, header="timestamp,item,label"):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


def untimed(trials):
    return [{key: v for key, v in trial.items() if key != "remap_seconds"} for trial in trials]


def warning_kinds(tuning):
    return {warning["kind"] for warning in tuning["warnings"]}


class TuneZchTest(CommandCase):
    def tune(self, text, *words, name="data.csv"):
        return self.result("tune-zch", self.write(name, text), "--batch-size", 8, *words)

    def test_train_logs_the_recommendations_hit_rate_on_movielens_in_time_order(self):
        ratings = self.real_data("movielens-latest-small-ratings.csv")
        words = ["--slots", 2048, "--world", 2, "--embedding-dim", 2, "--out", "tuned.toml"]
        tuning = self.result("tune-zch", ratings, *words)
        self.assertEqual(tuning["sorted_by"], "timestamp")
        small = "model.over_arch_layer_sizes=[1]"
        self.shardsim("train", "tuned.toml", "--logdir", "log", "--set", small)
        log = EventAccumulator(str(self.folder / "log")).Reload()
        kinds = {}
        for tuned in tuning["features"]:
            chosen, prefix = tuned["recommended"], f"collision management/{tuned['feature']}/"
            kinds[tuned["feature"]] = chosen["kind"]
            for name in ["total_cnt", "hit_cnt", "collision_cnt", "eviction_cnt"]:
                self.assertEqual(sum(p.value for p in log.Scalars(prefix + name)), chosen[name])
            [logged] = log.Scalars(prefix + "epoch_hit_rate")
            self.assertAlmostEqual(logged.value, chosen["hit_rate"], delta=2**-24)
        self.assertEqual(kinds["user"], "hash")
        self.assertNotEqual(kinds["movie"], "hash")

    def test_each_kind_of_candidate_counts_as_train_does(self):
        tuning = self.tune(csv_of(clicks()[::-1]), "--slots", 50, "--world", 3, "--out", "a.toml")
        torchrec = tuning["features"][0]["torchrec"]["recommended"]
        last_of_each_kind = {trial["kind"]: trial for trial in tuning["candidates"]}
        self.assertEqual(len(last_of_each_kind), 3)
        for trial in [*last_of_each_kind.values(), torchrec]:
            keys = ["kind", "eviction_policy", "eviction_interval", "single_ttl", "mch_size"]
            config = {key: trial[key] for key in [*keys, "input_hash_size"] if trial.get(key)}
            if trial is torchrec:
                config["history"] = "first_batch"
            table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in config.items())
            scenario = tuning["scenario"].split("managed_collision")[0]
            self.write("b.toml", f"{scenario}managed_collision = {{ {table} }}\n")
            [trained] = self.result("train", "b.toml")["epochs"][0]["managed_collision"]
            del trained["table"]
            self.assertEqual(trained, {key: trial[key] for key in trained})

    def test_the_printed_scenario_passes_the_checks_whatever_the_names(self):
        text = csv_of(clicks()[::-1], 'timestamp,"it""em\\ é",label')
        printed = self.shardsim("tune-zch", self.write('a "b".csv', text), "--batch-size", 8).stdout
        scenario = printed[printed.index("world_size =") : printed.index("For TorchRec")]
        self.assertIn('sort_by = "timestamp"', scenario)
        self.assertTrue(self.result("run", self.write("pasted.toml", scenario))["ok"])

    def test_the_order_is_the_times_whatever_the_file(self):
        rows = clicks()
        expected = untimed(self.tune(csv_of(rows))["candidates"])
        mixed = sorted(rows, key=lambda row: row[0] % 7)
        dated = [(f"2024-01-01 00:{t // 60:02}:{t % 60:02}", item, y) for t, item, y in mixed]
        lines = "".join(json.dumps({"timestamp": t, "item": item}) + "\n" for t, item, _ in mixed)
        for tuning in [
            self.tune(csv_of(mixed)),
            self.tune(csv_of(dated, "when,item,label"), "--sort-by", "when"),
            self.tune(lines, name="data.jsonl"),
        ]:
            self.assertEqual(untimed(tuning["candidates"]), expected)
        unsorted = self.tune(csv_of(mixed), "--file-order")
        self.assertIsNone(unsorted["sorted_by"])
        self.assertNotEqual(untimed(unsorted["candidates"]), expected)

    def test_times_that_cannot_be_read_refuse_only_a_sort_that_was_asked_for(self):
        text = csv_of([*clicks(), ("yesterday", 1, 1)])
        self.assertIn("data.csv:1502", self.tune(text)["warnings"][0]["message"])
        failed = self.shardsim("tune-zch", "data.csv", "--sort-by", "timestamp", status=2)
        self.assertIn("data.csv:1502", failed.stderr)

    def test_it_warns_of_each_trap_where_it_applies(self):
        draw = random.Random(3).randrange
        fitting = [(draw(2**64),) for _ in range(20)] * 60
        self.assertEqual(warning_kinds(self.tune(csv_of(fitting, "item"), "--world", 2)), set())
        late = [(i, 0) for i in range(8)] * 2 + [(i % 8, i % 16) for i in range(1200)]
        for kind, rows, words in [
            ("torchrec-default-routing", clicks(), []),
            ("torchrec-default-routing", clicks(), ["--world", 2]),
            ("torchrec-one-miss-row", clicks(), ["--slots", 4]),
            ("one-pass-only", clicks(), ["--slots", 16]),
            ("torchrec-empty-shard", clicks(), ["--slots", 5, "--world", 4]),
            ("few-steps", clicks(3), []),
            ("rare-repeats", [(i, i, 0) for i in range(500)], []),
            ("skewed-routing", [(i, 1, 0) for i in range(500)], ["--world", 2]),
            ("not-confirmed", [(i, i % 8 + i // 700 * 64, 0) for i in range(1000)], []),
            ("torchrec-capped-history", [(0, item, 0) for _, item in late], ["--world", 2]),
        ]:
            with self.subTest(kind):
                self.assertIn(kind, warning_kinds(self.tune(csv_of(rows), *words)))

    def test_criteo_needs_no_flags(self):
        tuning = self.result("tune-zch", self.real_data("criteo-kaggle-200-header.csv"))
        self.assertEqual(len(tuning["features"]), 26)
        self.assertTrue(self.result("train", self.write("a.toml", tuning["scenario"]))["ok"])

    def test_bad_input_is_named_and_loses_nothing(self):
        text = csv_of(clicks(10))
        self.write("data.csv", text)
        for words, cause in [
            (["data.csv", "--feature", "itme"], '"item"'),
            (["data.csv", "--sort-by", "hour"], '"hour"'),
            (["data.csv", "--slots", 0], "--slots"),
            (["data.csv", "--out", "./data.csv"], "overwrite an input"),
            ([self.write("empty.csv", "item,label\n")], "no samples"),
            (["absent.csv", "--out", "data.csv"], "absent.csv"),
        ]:
            self.assertIn(cause, self.shardsim("tune-zch", *words, status=2).stderr)
        self.assertEqual((self.folder / "data.csv").read_text(), text)

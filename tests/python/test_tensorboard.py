"""TensorBoard's own reader finds in `train --logdir` what the data and `--json` say."""

import random
import subprocess
import time
from collections import Counter

from command_case import PROGRAM, CommandCase
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

SCENARIO = """
world_size = 2
batch_size = 8
data = { path = "clicks.csv" }
model = { over_arch_layer_sizes = [4, 1], shuffle_buffer = 1, holdout = 0.2 }
[[tables]]
name = "user"
num_embeddings = 10
embedding_dim = 4
sharding_type = "row_wise"
managed_collision = { kind = "hash" }
[[tables]]
name = "item"
num_embeddings = 12
embedding_dim = 4
sharding_type = "column_wise"
ranks = [0, 1]
managed_collision = { kind = "mch", eviction_policy = "lru" }
"""
COUNTS = ["total_cnt", "hit_cnt", "insert_cnt", "collision_cnt", "eviction_cnt", "miss_cnt"]


class TensorBoardTest(CommandCase):
    def setUp(self):
        super().setUp()
        draw = random.Random(1).randrange
        self.rows = [(draw(25), draw(40), draw(2)) for _ in range(600)]
        lines = "".join(f"{user},{item},{label}\n" for user, item, label in self.rows)
        self.write("clicks.csv", "user,item,label\n" + lines)
        self.write("model.toml", SCENARIO)

    def train(self, logdir, *words):
        return self.result("train", "model.toml", "--logdir", logdir, *words)["epochs"]

    def curves(self, logdir):
        reader = event_accumulator.EventAccumulator(str(self.folder / logdir)).Reload()
        tags = reader.Tags()["scalars"]
        return {tag: [(point.step, point.value) for point in reader.Scalars(tag)] for tag in tags}

    def repeatable_curves(self, logdir):
        return {tag: curve for tag, curve in self.curves(logdir).items() if "qps" not in tag}

    def assert_values(self, curve, expected):
        self.assertEqual(len(curve), len(expected))
        for (_, value), wanted in zip(curve, expected, strict=True):
            self.assertAlmostEqual(value, wanted, delta=abs(wanted) * 2**-23)

    def test_every_scalar_is_the_results(self):
        start = time.monotonic()
        epochs = self.train("log", "--epochs", 2)
        seconds = time.monotonic() - start
        curves = self.curves("log")
        losses = [loss for epoch in epochs for loss in epoch["step_losses"]]
        self.assert_values(curves["training/loss"], losses)
        for tag, key in {
            "training/epoch": "epoch",
            "training/epoch_loss": "train_loss",
            "training/auc": "train_auc",
            "training/ne": "train_ne",
            "evaluation/loss": "eval_loss",
            "evaluation/auc": "eval_auc",
            "evaluation/ne": "eval_ne",
        }.items():
            self.assert_values(curves[tag], [epoch[key] for epoch in epochs])
        for rank in range(2):
            expected = [epoch["unique_ids_per_rank"][rank] for epoch in epochs]
            self.assert_values(curves[f"unique ids/rank {rank}"], expected)
        for index, table in enumerate(["user", "item"]):
            tables = [epoch["managed_collision"][index] for epoch in epochs]
            self.assertEqual([t["total_cnt"] for t in tables], [e["samples"] for e in epochs])
            for name in [*COUNTS, "hit_rate", "collision_rate"]:
                curve = curves[f"collision management/{table}/epoch_{name}"]
                self.assert_values(curve, [counts[name] for counts in tables])
            for name in COUNTS:
                curve = curves[f"collision management/{table}/{name}"]
                self.assertEqual(sum(v for _, v in curve), sum(t[name] for t in tables))
        self.assertGreater(epochs[0]["managed_collision"][1]["eviction_cnt"], 0)
        self.assertGreaterEqual(len(curves["efficiency/qps"]), 2)
        for _, qps in curves["efficiency/epoch_qps"]:
            self.assertGreater(qps, epochs[0]["samples"] / seconds)

    def test_each_steps_counts_follow_from_the_data_under_every_pipeline(self):
        owners, steps = {}, []
        for start in range(0, len(self.rows), 16):
            users = [user for user, _, _ in self.rows[start : start + 16]]
            before = dict(owners)
            for user in users:
                owners.setdefault(user % 10, user)
            hits = sum(before.get(user % 10) == user for user in users)
            inserts = len(owners) - len(before)
            steps.append(
                Counter(hit_cnt=hits, insert_cnt=inserts, collision_cnt=len(users) - hits - inserts)
            )
        users_of_rank_0 = {user for user, _, _ in self.rows if user % 10 < 5}
        items = {item for _, item, _ in self.rows}
        for pipeline in ["none", "base", "sparse_dist", "prefetch", "semi_sync", "staged"]:
            self.train(pipeline, "--set", "model.holdout=0", "--set", f"pipeline={pipeline}")
            curves = self.curves(pipeline)
            for name in ["hit_cnt", "insert_cnt", "collision_cnt"]:
                expected = [(step + 1, counts[name]) for step, counts in enumerate(steps)]
                self.assertEqual(curves[f"collision management/user/{name}"], expected, pipeline)
            self.assert_values(curves["unique ids/rank 0"], [len(users_of_rank_0) + len(items)])

    def test_a_point_sums_its_steps(self):
        self.train("log", "--log-every", 16, "--set", "model.holdout=0")
        curve = self.curves("log")["collision management/item/total_cnt"]
        self.assertEqual(curve, [(16, 256), (32, 256), (38, 88)])

    def test_processes_log_what_simulated_ranks_do(self):
        self.train("simulated")
        self.train("processes", "--backend", "mpi")
        self.assertEqual(self.repeatable_curves("processes"), self.repeatable_curves("simulated"))
        self.assertEqual(len(list((self.folder / "processes").iterdir())), 1)

    def test_a_resumed_run_replaces_what_followed_its_checkpoint(self):
        self.train("whole", "--epochs", 2)
        self.train("resumed", "--save", "first")
        self.train("resumed", "--load", "first", "--epochs", 2, "--set", "model.learning_rate=0.3")
        self.train("resumed", "--load", "first")
        self.assertEqual(self.repeatable_curves("resumed"), self.repeatable_curves("whole"))
        # The server has a reader of its own.
        served = plugin_event_accumulator.EventAccumulator(str(self.folder / "resumed")).Reload()
        self.assertEqual(
            [point.step for point in served.Tensors("training/loss")],
            [step for step, _ in self.curves("whole")["training/loss"]],
        )

    def test_evaluation_neither_moves_a_checkpoint_on_nor_hides_later_training(self):
        self.train("log", "--save", "first")
        second = self.train("log", "--load", "first")
        losses = self.curves("log")["training/loss"]
        self.train("log", "--load", "first", "--set", "pipeline=eval", "--save", "evaluated")
        self.assertEqual(self.curves("log")["training/loss"], losses)
        self.assertEqual(self.train("other", "--load", "evaluated"), second)

    def test_the_log_can_be_read_while_training_runs(self):
        def curves_so_far():
            # Training outruns the reader, which would never reach the end of the file itself.
            for path in self.folder.glob("log/*"):
                with path.open("rb") as file:
                    (self.folder / "copy" / path.name).write_bytes(file.read(200_000))
            return self.curves("copy")

        (self.folder / "copy").mkdir()
        words = [PROGRAM, "train", "model.toml", "--logdir", "log", "--epochs", "1000000"]
        with subprocess.Popen(words, cwd=self.folder) as training:
            try:
                while training.poll() is None and "evaluation/auc" not in curves_so_far():
                    time.sleep(0.05)
                self.assertIsNone(training.poll())
            finally:
                training.kill()

    def test_a_log_that_cannot_be_written_is_bad_input(self):
        failed = self.shardsim("train", "model.toml", "--logdir", "clicks.csv", status=2)
        self.assertIn("clicks.csv", failed.stderr)
        self.shardsim("train", "model.toml", "--log-every", 2, status=2)

"""Figures of `reshard`, `tune-zch` and `plan` that count or cover what their words say."""

from small_model import SmallModelCase
from test_html import PageCase

COLLISION_MODEL = """steps = 3
batch_size = 16
arithmetic = "float"

[[tables]]
name = "item"
num_embeddings = 400
embedding_dim = 4
bag_length = [1, 1]
sharding_type = "row_wise"
storage = "flat"
managed_collision = {{ {collision} }}
"""


class ReshardTest(SmallModelCase):
    def reshard(self, collision, seed):
        """Under another seed, every saved row differs from the values that it would start with."""
        self.write("model.toml", COLLISION_MODEL.format(collision=collision))
        self.line("run model.toml --save saved")
        words = f"reshard saved --to model.toml --world 3 --seed {seed} --dry-run"
        return self.result(*words.split())

    def test_free_slots_are_not_counted_among_reset_rows(self):
        for collision, shared_rows in [
            ("mch_size = 0", 2),  # The last slot of each of two shards.
            ("mch_size = 10", 10),
            ('kind = "mpzch"', 0),
            ('kind = "mpzch", opt_in_prob = 50, percent_reserved_slots = 10', 40),
        ]:
            with self.subTest(collision):
                [table] = self.reshard(collision, seed=9)["tables"]
                self.assertGreater(table["moved_residents"], 0)
                self.assertEqual(table["reset_rows"], shared_rows)

    def test_a_table_without_fallback_rows_is_not_said_to_lose_them(self):
        warnings = "\n".join(self.reshard("mch_size = 0", seed=1)["warnings"])
        self.assertIn("rows shared by ids without a slot that start afresh: 2", warnings)
        self.assertNotIn("fallback", warnings)


class TuningTest(SmallModelCase):
    def test_memory_includes_the_remappers_indexes(self):
        slots = 2**20
        words = f"tune-zch ratings.csv --feature movie --slots {slots} --embedding-dim 1"
        # A resident's record is 32 bytes, and a 64-byte bucket of the index serves two.
        bytes_per_slot = {"mch": 4 + 32 + 32, "mpzch": 4 + 18 + 32, "hash": 4 + 8 + 32}
        trials = [t for t in self.result(*words.split())["candidates"] if not t["mch_size"]]
        self.assertEqual({trial["kind"] for trial in trials}, set(bytes_per_slot))
        for trial in trials:
            self.assertEqual(trial["memory_bytes"] // slots, bytes_per_slot[trial["kind"]])


class PlanTest(SmallModelCase):
    def test_the_time_of_a_step_is_said_to_be_the_embeddings_alone(self):
        self.assertRegex(self.line("plan model.toml").stdout, "a step .*\n.*embeddings alone")


class PlanPageTest(PageCase):
    def test_the_time_of_a_step_is_said_to_be_the_embeddings_alone(self):
        model = COLLISION_MODEL.format(collision="")
        self.draw("plan", self.write("model.toml", model))
        self.assertRegex(self.text(".verdict"), "embeddings alone take .* a step")

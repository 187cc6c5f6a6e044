"""Each limit of docs/commands.md, at it and just past it."""

import json
from pathlib import Path

from small_model import MODEL, SmallModelCase

MIB = 2**20
ANALYZE = "analyze absent.csv --metric seqlen --out out"
HELLO = {"type": "hello", "protocol": 1, "name": "n", "version": "1"}


class LimitsTest(SmallModelCase):
    def assert_refused(self, line, words, status=2):
        error = json.loads(self.line(line + " --json", status).stdout)["error"]
        self.assertIn(words, error["message"] + error["remedy"])
        self.assertTrue(error["remedy"])

    def assert_passes_on(self, line, limit_words):
        """What is wrong with the line, if anything, is not the limit."""
        done = self.attempt(line)
        self.assertIn(done.returncode, [0, 2, 3], done.stderr)
        self.assertNotIn(limit_words, done.stderr)

    def test_numbers_of_a_scenario(self):
        self.write("pool.toml", '[[pools]]\nname = "p"\npool_size = 1\ndim = 1\n')
        self.write("literal.toml", MODEL + "[[batches]]\nfeatures = { user = [[1]] }\n")
        table_wise = "--set tables.*.sharding_type=table_wise"
        for change, most in [
            (f"model.toml {table_wise} --set world_size={{}}", 2**16),
            ("model.toml --set steps={}", 10**12),
            ("model.toml --set batch_size={}", 2**24),
            ("model.toml --set data.bag_length={}", 2**20),
            (f"model.toml {table_wise} --set tables.user.embedding_dim={{}}", 2**20),
            ("model.toml --set tables.user.num_embeddings={}", 2**59 // 4),
            ("model.toml --set tables.user.feature_processor.max_length={}", 2**24),
            ("model.toml --set model.over_arch_layer_sizes=[{},1]", 2**16),
            ("model.toml --set model.type=dlrm_v2 --set model.dcn_num_layers={}", 64),
            ("pool.toml --set pools.p.dim={}", 2**20),
            ("literal.toml --set batches[0].step={}", 10**6),
        ]:
            with self.subTest(change):
                self.line("plan --json " + change.format(most))
                self.assert_refused("plan " + change.format(most + 1), str(most))

    def test_numbers_of_flags(self):
        for line, most in [
            ("plan model.toml --set tables.*.sharding_type=table_wise --world {}", 2**16),
            ("run absent.toml --schedules {}", 10**9),
            ("run absent.toml --timeout {}", 10**6),
            ("fuzz --out '' --cases {}", 10**12),
            ("fuzz --out '' --seconds {}", 10**8),
            ("fuzz --out '' --jobs {}", 1024),
            ("train model.toml --data ratings.csv --logdir '' --epochs {}", 10**6),
            ("tune-zch absent.csv --slots {}", 2**40),
            ("tune-zch absent.csv --batch-size {}", 2**20),
            ("tune-zch absent.csv --embedding-dim {}", 2**16),
            ("tune-zch absent.csv --world {}", 2**16),
            (ANALYZE + " --world {}", 1024),
            (ANALYZE + " --merge --num-workers {}", 10**6),
            (ANALYZE + " --num-embeddings {}", 2**31 - 1),
        ]:
            with self.subTest(line):
                self.assert_passes_on(line.format(most), "whole number")
                self.assert_refused(line.format(most + 1), f" to {most}.")

    def test_sizes_in_one_world_flag(self):
        self.assert_refused("plan model.toml --world 1..4096", "a single world size")
        self.assert_refused("run model.toml --world 1..4097", "more than 4096 sizes")

    def test_names(self):
        for key in ["name", "feature_names"]:
            line = f"plan model.toml --set tables[0].{key}="
            self.line(line + "x" * 1024)
            self.assert_refused(line + "x" * 1025, "the limit is 1024")

    def test_one_steps_ids_and_gradients(self):
        # A sample of a file takes 12 bytes for its bag and 4 for each column, so 2 ranks of 2^20
        # samples reach 8 GiB with 2 + 1,016 columns.
        line = f"run model.toml --data ratings.csv --set batch_size={2**20}"
        line += " --set tables.user.embedding_dim=2 --set tables.movie.embedding_dim={}"
        self.line(line.format(1016))
        self.assert_refused(line.format(1017), "the limit is 8 GiB")
        self.line(line.format(1017) + " --metadata-only")

    def test_dense_parameters(self):
        # Two tables of width 4 give the top 9 inputs, so layers [a, b, 1] have this many.
        first, second = 14_912, 17_988
        self.assertLess(2**28 - (10 * first + (first + 2) * second + 1), first + 2)
        layers = f"model.over_arch_layer_sizes=[{first},{{}},1]"
        line = f"train model.toml --data ratings.csv --set {layers}"
        done = self.attempt(line.format(second), environment={"SHARDSIM_MEMORY_MIB": "2048"})
        self.assertIn("needs at least", done.stderr)
        self.assert_refused(line.format(second + 1), f"the limit is {2**28}")

    def test_a_scenarios_size(self):
        padding = ("#" + "x" * 1022 + "\n") * (16 * 1024 - 1)
        whole = MODEL + padding + "\n" * (1024 - len(MODEL))
        self.line("run --metadata-only " + self.write("large.toml", whole))
        self.assert_refused("run " + self.write("large.toml", whole + "\n"), "at most 16 MiB")

    def test_a_scenarios_nesting(self):
        for name, start, end in [("a.toml", "deep = ", ""), ("a.json", '{"deep": ', "}")]:
            for depth, words in [(31, 'deep"'), (32, "nested more than 32"), (999, "more than 32")]:
                self.assert_refused(
                    "run " + self.write(name, start + "[" * depth + "1" + "]" * depth + end), words
                )

    def test_a_line_of_data_or_of_a_log(self):
        plan = Path("fixtures/printed/plan.txt").read_text()
        for line, start in [("analyze --metric seqlen --out out", "id\n1\n"), ("plan", plan)]:
            self.line(f"{line} " + self.write("long", start + "x" * 16 * MIB + "\n"))
            self.write("long", start + "x" * (16 * MIB + 1) + "\n")
            self.assert_refused(f"{line} long", "longer than 16 MiB")

    def test_keys_of_json_lines(self):
        line = "analyze data --metric seqlen --out out --feature k0"
        self.write("data", json.dumps({f"k{n}": n for n in range(4096)}))
        self.line(line)
        self.write("data", json.dumps({f"k{n}": n for n in range(4097)}))
        self.assert_refused(line, "more than 4096 different keys")

    def test_nesting_of_json_lines(self):
        line = "analyze data --metric seqlen --out out"
        self.write("data", '{"a":' * 513 + "1" + "}" * 513)
        self.line(line)
        self.write("data", '{"a":' * 514 + "1" + "}" * 514)
        self.assert_refused(line, "nested too deep")

    def test_ranks_of_a_printed_plan(self):
        table = "param | sharding type | compute kernel | ranks\na | table_wise | fused | [0]\n"
        table += "b | table_wise | fused | [{}]\n"
        for rank, names in [(65535, ["a", "b"]), (65536, ["a"])]:
            plan = self.result("plan", self.write("log", table.format(rank)), status=3)
            self.assertEqual([each["name"] for each in plan["tables"]], names)
            self.assertEqual("line 3" in json.dumps(plan), rank == 65536)

    def test_a_checkpoints_manifest(self):
        self.line("run model.toml --save saved")
        line = "reshard saved --to model.toml --dry-run"
        for depth, words in [(16, "not the manifest"), (17, "nested too deeply")]:
            self.write("saved/manifest.json", '{"a":' * depth + "1" + "}" * depth)
            self.assert_refused(line, words)
        # A file with a hole takes no room.
        for size, words in [(256 * MIB, "malformed"), (256 * MIB + 1, "too large")]:
            with open(self.folder / "saved/manifest.json", "w") as manifest:
                manifest.truncate(size)
            self.assert_refused(line, words)

    def test_a_targets_answer(self):
        target = "--target 'read request; cat hello; read request; cat unsupported; read request'"
        self.write("unsupported", '{"type": "unsupported", "reason": "it got this far"}\n')
        self.write("hello", json.dumps(HELLO).ljust(16 * MIB) + "\n")
        self.assertIn("it got this far", self.line(f"run model.toml {target}", status=3).stdout)
        self.write("hello", json.dumps(HELLO).ljust(16 * MIB + 1))
        self.assert_refused(f"run model.toml {target}", "more than 16.0 MiB")

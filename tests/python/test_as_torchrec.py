"""`run --as torchrec`: what it finds, and what it will not vouch for."""

import unittest

from test_targets import ROOT, TargetTest


class AsTorchRec(TargetTest):
    def test_a_scenario_that_meets_no_rule_passes(self):
        (run,) = self.call(0, "run", "model.toml", "--as", "torchrec", "--json")["runs"]
        self.assertEqual(
            (run["checks"][-1]["name"], run["checks"][-1]["status"]), ("as-torchrec", "pass")
        )

    def test_a_rule_gives_its_reason_and_a_way_round(self):
        words = ["run", "model.toml", "--set", "tables.item.embedding_dim=6"]
        self.call(0, *words)
        text = " ".join(self.call(1, *words, "--as", "torchrec").split())
        self.assertIn("multiple of 4. Way round: pad embedding_dim", text)
        self.assertIn("--as torchrec", text)

    def test_each_confirmed_scenario_meets_its_rule(self):
        folders = sorted(path.parent for path in ROOT.glob("fixtures/torchrec/*/scenario.toml"))
        self.assertGreater(len(folders), 20)
        for folder in folders:
            with self.subTest(folder.name):
                words = ["run", str(folder / "scenario.toml"), "--as", "torchrec", "--json"]
                findings = self.call(1, *words)["runs"][0]["findings"]
                self.assertIn(folder.name, [finding["kind"] for finding in findings])
                self.assertEqual({finding["check"] for finding in findings}, {"as-torchrec"})

    def test_a_rule_about_batches_names_the_step(self):
        words = [
            "run",
            "model.toml",
            "--as",
            "torchrec",
            "--json",
            "--set",
            "tables.item.pooling=none",
        ]
        self.call(0, *words)
        (finding,) = self.call(1, *words, "--set", "batch_size=[2, 0]")["runs"][0]["findings"]
        self.assertEqual((finding["kind"], finding["step"]), ("empty-batch", 0))

    def test_what_needs_cuda_is_said_to_be_unchecked(self):
        words = ["run", "model.toml", "--as", "torchrec", "--json", "--set", "optimizer.type=adam"]
        (warning,) = self.call(0, *words)["runs"][0]["warnings"]
        self.assertEqual(warning["kind"], "unchecked-on-torchrec")

    def test_what_the_real_target_skips_does_not_pass_in_silence(self):
        item = "tables.item."
        for rule, keys in {
            "index-dedup-needs-cuda": [item + "pooling=none", item + "use_index_dedup=true"],
            "max-norm-needs-cuda": ["optimizer.type=rowwise_adagrad", "optimizer.max_norm=1"],
            "bf16-needs-cuda": ["qcomms.backward_precision=bf16"],
            "no-truncation": [item + "feature_processor={max_length=2, truncate=true}"],
            "no-positions-under-collision": [
                item + "feature_processor={max_length=4}",
                item + "managed_collision.kind=mch",
            ],
        }.items():
            with self.subTest(rule):
                overrides = [word for key in keys for word in ("--set", key)]
                result = self.call(0, "run", "model.toml", "--as", "torchrec", "--json", *overrides)
                self.assertIn(f"({rule})", str(result["runs"][0]["warnings"]))


if __name__ == "__main__":
    unittest.main()

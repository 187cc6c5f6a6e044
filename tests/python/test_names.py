"""A name stays text in every output, and never becomes a path."""

import csv
import json
import subprocess
import tomllib
from xml.etree import ElementTree

from command_case import PROGRAM, CommandCase
from odd_names import NAMES, scenario_of

FAULT = ("--inject", "rw-fewer-rows-than-ranks")
# A data file reads a carriage return as the end of a line.
COLUMNS = [name.replace("\r", "") for name in NAMES]
MANAGED = 'num_embeddings = 16\nsharding_type = "row_wise"\nmanaged_collision = { kind = "mch" }'
MODEL = "batch_size = 4\nmodel = { over_arch_layer_sizes = [4, 1] }"


class Names(CommandCase):
    def setUp(self):
        super().setUp()
        self.outside = self.folder
        self.folder = self.outside / "work"
        self.folder.mkdir()
        self.write("failing.toml", scenario_of(NAMES, head="world_size = 3"))
        self.write("model.toml", scenario_of(COLUMNS, MANAGED, MODEL))
        with (self.folder / "data.csv").open("w", newline="") as file:
            rows = [[i % 7] * len(NAMES) + [i % 2] for i in range(64)]
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([[*COLUMNS, "label"], *rows])

    def tearDown(self):
        self.assertEqual(list(self.outside.iterdir()), [self.folder])
        for path in self.folder.rglob("*"):
            self.assertRegex(path.name, r"\A[\w.-]+\Z")
            self.assertNotRegex(path.name, "script|made|escaped|lines")

    def shardsim(self, *words, status=0):
        done = super().shardsim(*words, status=status)
        for text in (done.stdout, done.stderr):
            self.assertNotRegex(text, "[\0-\t\v-\x1f\u202e]")
            self.assertNotRegex(text, "two\n")
        return done

    def test_findings_on_the_terminal_and_in_junit(self):
        self.shardsim("run", "failing.toml", *FAULT, "--junit", "junit.xml", status=1)
        [failure] = ElementTree.parse(self.folder / "junit.xml").iter("failure")
        lines = failure.text.splitlines()
        self.assertEqual(len(lines), len(NAMES) + 1)
        for name in ("<script>", "]]>&amp;", "two\\nPASS lines"):
            self.assertIn(f'table "{name}"', failure.text)

    def test_a_shell_reads_a_replay_command_back(self):
        changes = [f"--set=tables[{i}].name={json.dumps(n + '!')}" for i, n in enumerate(NAMES)]
        [run] = self.result("run", "failing.toml", *FAULT, *changes, status=1)["runs"]
        self.assertEqual([each["table"] for each in run["findings"]], [n + "!" for n in NAMES])
        script = f'shardsim() {{ "$0" "$@" --json; }}; {run["replay"]}'
        again = subprocess.run(
            ["bash", "-c", script, PROGRAM], cwd=self.folder, capture_output=True
        )
        self.assertEqual(json.loads(again.stdout)["runs"], [run])

    def test_traces_records_and_checkpoints(self):
        outputs = ("--trace", "trace.json", "--record", "record.json", "--save", "saved")
        self.shardsim("run", "model.toml", *outputs)
        self.assertTrue(json.loads((self.folder / "trace.json").read_text())["traceEvents"])
        record = json.loads((self.folder / "record.json").read_text())
        self.assertEqual([table["name"] for table in record["tables"]], COLUMNS)
        self.shardsim("reshard", "saved", "--to", "model.toml", "--world", 3, "--out", "moved")
        self.shardsim("run", "model.toml", "--world", 3, "--load", "moved", "--steps", 1)
        self.shardsim("plan", "model.toml")

    def test_what_the_fuzzer_writes(self):
        words = ("fuzz", "--around", "failing.toml", "--world", 3, "--cases", 4, "--no-shrink")
        self.shardsim(*words, *FAULT, status=1)
        written = [tomllib.loads(p.read_text()) for p in self.folder.glob("fuzz-failures/*")]
        self.assertEqual([table["name"] for table in written[0]["tables"]], NAMES)

    def test_training_logs(self):
        self.shardsim("train", "model.toml", "--data", "data.csv", "--logdir", "logs")
        [events] = (self.folder / "logs").iterdir()
        self.assertIn(b"/../escaped/hit_cnt", events.read_bytes())

    def test_analysis_and_tuning(self):
        metrics = ("--metric", "seqlen,id_rarity,id_frequency")
        self.shardsim("analyze", "data.csv", *metrics, "--out", "out", "--plan", "model.toml")
        self.shardsim(
            "tune-zch", "data.csv", "--slots", 4, "--batch-size", 8, "--out", "tuned.toml"
        )
        tuned = tomllib.loads((self.folder / "tuned.toml").read_text())
        self.assertEqual([table["name"] for table in tuned["tables"]], COLUMNS)

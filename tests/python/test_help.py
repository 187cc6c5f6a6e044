"""--help, its examples, --version and colour."""

import contextlib
import os
import pty
import re
import sys
from unittest import mock

from flight_records import as_pickle, job, signalled, stuck
from small_model import SmallModelCase


class HelpTest(SmallModelCase):
    def commands(self):
        listing = self.line("--help").stdout.partition("Commands:\n")[2].partition("\n\n")[0]
        return re.findall(r"^  (\S+)", listing, re.MULTILINE)

    def test_every_command_has_examples_and_they_run(self):
        overview = self.line("--help").stdout
        self.assertGreaterEqual(len(self.commands()), 8)
        for command in self.commands():
            page = self.line(f"{command} --help").stdout
            examples = re.findall(rf"^  # .+\n  shardsim ({command} .+)$", page, re.MULTILINE)
            self.assertGreaterEqual(len(examples), 2, command)
            self.assertIn(examples[0], overview)
            for example in examples:
                with self.subTest(example):
                    self.run_example(example)

    def run_example(self, example):
        line = example.replace("--seconds 60", "--seconds 1")
        if line.startswith("launch"):
            # Without torch, the line gets only as far as importing it.
            (self.folder / "train.py").touch()
            with mock.patch.dict(os.environ, SHARDSIM_PYTHON=sys.executable):
                self.assertIn("launch needs PyTorch", self.line(line, status=3).stderr)
            return
        if line.startswith("explain"):
            self.write("job.log", "\n".join([*stuck(0, 4), signalled(1, 3)]))
            (self.folder / "dumps").mkdir(exist_ok=True)
            (self.folder / "dumps/trace_1").write_bytes(as_pickle(job(2)[1].document()))
            self.line(line, status=1)
            return
        if "--target torchrec" not in line:
            self.line(line, status=1 if "--inject" in line else 0)
            return
        # TorchRec is too large for CI, so the line gets only as far as starting the target.
        self.attempt(line.replace("--target torchrec", "--target 'touch started'"))
        (self.folder / "started").unlink()

    def test_the_version_says_what_can_be_used(self):
        text, facts = self.line("--version").stdout, self.result("--version")
        self.assertRegex(facts["version"], r"^\d+\.\d+\.\d+$")
        self.assertEqual(text.splitlines()[0], "shardsim " + facts["version"])
        for name in ["mpi", "cuda", "nccl", "simd"]:
            word = "yes" if facts[name]["usable"] else "no"
            self.assertRegex(text, rf"{name.upper()} +{word} +{re.escape(facts[name]['detail'])}\n")
        self.assertEqual(
            facts["simd"]["detail"], self.result("run", "model.toml")["runs"][0]["simd"]
        )
        self.assertRegex(
            facts["arrow"]["detail"], r"^\d+\.\d+\.\d+; Parquet with snappy, gzip, zstd"
        )
        self.assertIn(f"Arrow yes  {facts['arrow']['detail']}\n", text)
        on_gpu = self.attempt("run model.toml --device cuda")
        self.assertEqual(facts["cuda"]["usable"], on_gpu.returncode == 0)
        on_processes = self.attempt("run model.toml --backend mpi --world 1")
        self.assertEqual(facts["mpi"]["usable"], "has no MPI" not in on_processes.stderr)

    def on_terminal(self, line, **environment):
        screen, terminal = pty.openpty()
        settings = {"TERM": "xterm", "NO_COLOR": ""} | environment
        self.attempt(line, environment=settings, stdout=terminal)
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while chunk := reader.read(4096):
                shown += chunk
        self.assertIn(b"movie", shown)
        return shown

    def test_colour_needs_a_terminal_and_no_NO_COLOR(self):
        line = "plan model.toml"
        self.assertIn(b"\033[", self.on_terminal(line))
        self.assertNotIn(b"\033", self.on_terminal(line, NO_COLOR="1"))
        self.assertNotIn(b"\033", self.on_terminal(line, TERM="dumb"))
        self.assertNotIn(b"\033", self.on_terminal(line + " --json"))
        self.assertNotIn("\033", self.line(line).stdout)

    def test_repro_takes_a_device_and_replays_on_it(self):
        story = self.line("repro mch-global-size-from-local --device cuda-emu").stdout
        self.assertIn("device cuda-emu,", story)
        self.assertIn("--device cuda-emu", story)

    def test_a_column_of_fractions_is_refused(self):
        self.write("data.csv", "item,price\n1,0.25\n2,1.5\n3,2\n")
        line = "analyze data.csv --metric seqlen --out out".split()
        error = self.result(*line, status=2)["error"]
        self.assertRegex(error["message"], r":2: column 2 .*price.* no id")
        self.assertEqual(self.result(*line, "--feature", "item")["warnings"], [])

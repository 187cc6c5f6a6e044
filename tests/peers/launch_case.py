"""Runs a script that a test has written under `shardsim launch`."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ["SHARDSIM"]

HEADER = """import os, sys, time
import torch
import torch.distributed as dist
dist.init_process_group({backend!r})
rank, world = dist.get_rank(), dist.get_world_size()
"""
# An expression for a tensor whose device launch does not know.
UNPLACED = "torch.from_dlpack(__import__('numpy').arange(4))"


class LaunchCase(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name).resolve()

    def write(self, body, backend="gloo", name="train.py"):
        """With a backend, the script starts by joining a group of it."""
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text((HEADER.format(backend=backend) if backend else "") + textwrap.dedent(body))

    def command(self, *words, fresh=False, **variables):
        """`fresh` uses an interpreter that has imported nothing."""
        environment = (
            os.environ | variables | ({"SHARDSIM_PYTHON": sys.executable} if fresh else {})
        )
        return subprocess.run(
            [PROGRAM, "launch", *map(str, words)],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )

    def launch(self, body, *flags, world=2, backend="gloo", **options):
        """The document of --json."""
        self.write(body, backend)
        worlds = [] if "--spawns" in flags else ["--world", world]
        done = self.command("--json", *worlds, *flags, "train.py", **options)
        document = json.loads(done.stdout)
        self.assertNotIn("error", document)
        self.assertEqual(
            done.returncode, {"pass": 0, "fail": 1, "unchecked": 3}[document["verdict"]]
        )
        return document

    def passes(self, body, *flags, **options):
        """The last run."""
        document = self.launch(body, *flags, **options)
        notes = [n["message"] for r in document["runs"] for n in r["findings"] + r["unchecked"]]
        errors = "".join(each["stderr"] for each in document["runs"][-1]["outputs"])
        self.assertEqual(document["verdict"], "pass", "\n".join([*notes, errors[-3000:]]))
        return document["runs"][-1]

    def fails(self, check, words, body, *flags, **options):
        """The first finding says the words, and points at each line that ends with `# here`."""
        (run,) = self.launch(body, *flags, **options)["runs"]
        checks = [check] if isinstance(check, str) else check
        self.assertEqual([each["check"] for each in run["findings"]], checks, run)
        finding = run["findings"][0]
        for word in [words] if isinstance(words, str) else words:
            self.assertIn(word, finding["message"])
        lines = (self.folder / "train.py").read_text().splitlines()
        marked = {number for number, line in enumerate(lines, 1) if line.endswith("# here")}
        named = {each["line"] for each in finding["where"] if each["file"].endswith("/train.py")}
        self.assertLessEqual(marked, named, finding["message"])
        return finding

    def is_unchecked(self, kind, words, body, *flags, **options):
        (run,) = self.launch(body, *flags, **options)["runs"]
        self.assertEqual((run["verdict"], run["findings"]), ("unchecked", []))
        (note,) = run["unchecked"]
        self.assertEqual(note["kind"], kind, note)
        self.assertIn(words, note["message"])

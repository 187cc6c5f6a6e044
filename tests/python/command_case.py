"""A test case that runs the program in a folder of its own."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = str(Path(os.environ.get("SHARDSIM", "build/release/bin/shardsim")).resolve())
DATA = Path("../shared/data").resolve()


class CommandCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return name

    def shardsim(self, *words, status=0):
        done = subprocess.run(
            [PROGRAM, *map(str, words)], cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode == 3 and "MPI" in done.stderr:
            self.skipTest(done.stderr)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def result(self, *words, status=0):
        return json.loads(self.shardsim(*words, "--json", status=status).stdout)

    def real_data(self, name):
        if not (DATA / name).exists():
            self.skipTest(f"{DATA / name} is absent")
        return DATA / name

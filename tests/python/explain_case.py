"""Runs `explain` on the dumps and logs that a test writes."""

import json
import shutil
import subprocess

from command_case import PROGRAM, CommandCase
from flight_records import as_pickle

STATUSES = {"pass": 0, "fail": 1, "unchecked": 3}


class ExplainCase(CommandCase):
    def write_dumps(self, recorders, encode=as_pickle, name="trace_{}", keep=None):
        shutil.rmtree(self.folder / "dumps", ignore_errors=True)
        for recorder in recorders:
            path = self.folder / "dumps" / name.format(recorder.rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode(recorder.document(keep)))
        return "dumps"

    def write_log(self, lines):
        return self.write("job.log", lines if isinstance(lines, str) else "\n".join(lines) + "\n")

    def explain(self, verdict, *words):
        result = self.result("explain", *words, status=STATUSES[verdict])
        self.assertEqual(result["verdict"], verdict)
        return result

    def assert_blames(self, check, ranks, *words, tie=False):
        finding = self.explain("fail", *words)["findings"][0]
        found = (finding["check"], finding["ranks"], finding["tie"])
        self.assertEqual(found, (check, ranks, tie), finding["message"])
        return finding

    def assert_unchecked(self, phrase, *words):
        self.assertIn(phrase, " ".join(self.shardsim("explain", *words, status=3).stdout.split()))

    def assert_no_crash(self, path, contents):
        words = [PROGRAM, "explain", "--json", path]
        done = subprocess.run(words, cwd=self.folder, capture_output=True)
        result = json.loads(done.stdout or "{}")
        if "verdict" not in result:
            self.assertEqual(result.get("error", {}).get("kind"), "input", (contents, done.stderr))
        self.assertEqual(done.returncode, STATUSES.get(result.get("verdict"), 2), done.stderr)
        return result

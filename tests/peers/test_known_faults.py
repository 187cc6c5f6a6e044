"""Confirms each folder of fixtures/torchrec/, and so each rule of `run --as torchrec`, again."""

import re
import tomllib
import unittest

from peer_support import (
    ROOT,
    findings,
    imported_packages,
    run_script,
    shardsim,
    shardsim_on_torchrec,
)

FOLDERS = sorted(path.parent for path in ROOT.glob("fixtures/torchrec/*/bug.toml"))


def read_bug(folder):
    bug = tomllib.loads((folder / "bug.toml").read_text())
    if "way_round" in bug:  # Format 1 has both spellings.
        bug["workaround"] = bug.pop("way_round")
    return {"rule": folder.name} | bug


class KnownFaults(unittest.TestCase):
    def test_every_rule_has_a_fixture(self):
        rules = (ROOT / "tools/torchrec/torchrec_rules.cpp").read_text()
        ids = re.findall(r'"([\w-]+)",\s*(?:\.effect = )?Effect::(?:AnswersWrongly|Fails)', rules)
        self.assertEqual(sorted(ids), sorted({read_bug(folder)["rule"] for folder in FOLDERS}))

    def confirm(self, folder):
        bug = read_bug(folder)
        run = ("run", folder / "scenario.toml")

        # Rules are all that fails, so our own library gets the scenario right.
        status, result = shardsim(*run, "--as", "torchrec")
        self.assertEqual(status, 1)
        self.assertEqual({finding["check"] for finding in findings(result)}, {"as-torchrec"})
        self.assertIn(bug["rule"], [finding["kind"] for finding in findings(result)])

        script = folder / "repro.py"
        self.assertLessEqual(imported_packages(script), {"torch", "torchrec", "fbgemm_gpu"})
        status, output = run_script(script)
        self.assertNotEqual(status, 0)
        self.assertIn(bug["shows"], output)

        if "check" in bug:
            status, result = shardsim_on_torchrec(*run)
            self.assertEqual(status, 1, result)
            self.assertEqual(findings(result)[0]["check"], bug["check"])
            if bug["kind"] not in ("wrong-answer", "hang"):  # Those raise no error to quote.
                self.assertIn(bug["shows"], findings(result)[0]["message"])

        if "workaround" in bug:
            overrides = [word for key in bug["workaround"] for word in ("--set", key)]
            status, result = shardsim(*run, *overrides, "--as", "torchrec")
            self.assertEqual(status, 0, result)
            status, result = shardsim_on_torchrec(*run, *overrides)
            self.assertEqual(status, 0, result)


for each in FOLDERS:
    name = f"test_{each.name.replace('-', '_')}"
    setattr(KnownFaults, name, lambda self, folder=each: self.confirm(folder))

"""The manual's lists name everything that the program has, and nothing else."""

import re
from pathlib import Path

from command_case import CommandCase

ROOT = Path(__file__).resolve().parents[2]
TABLE = '[[tables]]\nname = "t"\nnum_embeddings = 8\nembedding_dim = 4\n'
# The calls with which the parser takes a key.
TAKES_KEY = r'(?:\.(?:field|derived_field|required)\(|gib_key\(keys, |kKey = |_key\(keys, )"(\w+)"'


def rows_of(page):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]


class ReferencePages(CommandCase):
    def test_scenarios_has_a_row_for_each_key_of_the_parser(self):
        folder = ROOT / "sim/shardsim/scenario/format"
        sources = [folder / "format.cpp", *folder.glob("*_keys.cpp")]
        keys = {key for source in sources for key in re.findall(TAKES_KEY, source.read_text())}
        self.assertLess({"format", "bag_length", "hbm_gib", "inverse_indices"}, keys)
        named = " ".join(cell for row in rows_of("scenarios.md") for cell in row[:2])
        self.assertEqual(keys - set(re.findall(r"`(\w+)`", named)), set())

    def test_checks_says_what_each_check_cannot_see(self):
        (run,) = self.result("run", self.write("one.toml", TABLE))["runs"]
        rows = rows_of("checks.md")
        first = rows.index(["check", "holds when", "cannot see"]) + 2
        described = rows[first : first + len(run["checks"])]
        self.assertEqual(
            [name for name, _, blind_spot in described if blind_spot],
            [f"`{check['name']}`" for check in run["checks"]],
        )

    def test_bugs_lists_each_known_bug_with_its_source(self):
        rows = rows_of("fuzzing.md") + rows_of("launch.md")
        listed = {row[0] for row in rows if re.match(r"\[|[a-z]+-[a-z-]+$", row[0])}
        known = self.result("repro", "--list")["bugs"]
        names = {f"[{b['id']}]({b['source']})" if b["source"] else b["id"] for b in known}
        self.assertEqual(listed, names)

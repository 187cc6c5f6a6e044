"""ci/docs passes a right page, and names the line of each kind of mistake."""

import os
import subprocess
import textwrap
from pathlib import Path

from command_case import PROGRAM, CommandCase

SCRIPT = Path(__file__).resolve().parents[3] / "ci/docs"
SOURCE = "int one() {\n  prepare(1,\n          2);\n  check();\n  return 1;\n}\n"


def block(language, text, mark=""):
    comment = f"<!-- ci: {mark} -->\n" if mark else ""
    return f"{comment}```{language}\n{textwrap.dedent(text).strip()}\n```\n\n"


class DocsCheck(CommandCase):
    def setUp(self):
        super().setUp()
        self.root = self.folder / "checkout"
        for name in ("docs", "src", "fixtures"):
            (self.root / name).mkdir(parents=True)
        (self.root / "src/one.cpp").write_text(SOURCE)
        (self.root / "fixtures/kept.txt").write_text("kept")
        (self.root / "docs/other.md").write_text("# The `[other]` page\n## Twice\n## Twice\n")

    def check(self, page, status, program=PROGRAM):
        (self.root / "README.md").write_text(page + "\n[Other](docs/other.md)\n")
        done = subprocess.run(
            [SCRIPT, "--root", self.root],
            env=os.environ | {"SHARDSIM": program},
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        self.assertNotIn("Traceback", done.stderr)
        return done.stdout + done.stderr

    def expect_each_wrong(self, *cases):
        """Each case is the text of a mistake, and words of the complaint about those lines."""
        output = self.check("".join(text for text, _ in cases), 1)
        first = 1
        for text, words in cases:
            end = first + text.count("\n")
            lines = "|".join(map(str, range(first, end)))
            self.assertRegex(output, rf"(?m)^README\.md:({lines}): .*{words}")
            first = end
        self.assertIn(f"docs: {len(cases)} wrong", output)

    def test_a_right_page_passes_and_leaves_the_checkout_alone(self):
        table = '{ name = "mine", num_embeddings = 5, embedding_dim = 4 }'
        page = (
            "# Top\n[a](#top) [b](docs/other.md#the-other-page) [c](docs/other.md#twice-1)\n"
            "[d](https://example.org/none) `src/one.cpp` `src/NAME.cpp` `run --world 2`\n"
            "`./shardsim --no-install`\n\n"
            + block("toml", f"# mine.toml\ntables = [{table}]")
            + block("toml", '[optimizer]\ntype = "adam"')
            + block(
                "sh", "./shardsim plan mine.toml \\\n  --json > plan.json\nrm fixtures/kept.txt"
            )
            + block(
                "python", "import json\nprint(json.load(open('plan.json'))['tables'][0]['name'])"
            )
            + block("text", "mine")
            + block("sh", "echo 'a   b 3 s' >&2\necho more\necho c\nshardsim plan no", "exit 2")
            + block("", "a b … s\n…\nc")
            + block("sh", "set -- --cases 900; test $2 = 1", "with --cases 1")
            + block("cpp", "prepare(1, 2);\n// …\nreturn 1;", "from src/one.cpp")
            + block("json", '{"a": 1}\n{"b":\n 2}')
            + block("sh", "pip install shardsim nonsense; false", "skip it installs; slowly")
        )
        self.assertIn("0 wrong; 10 blocks held and 1 were skipped", self.check(page, 0))
        self.assertTrue((self.root / "fixtures/kept.txt").exists())
        self.assertFalse((self.root / "plan.json").exists())

    def test_a_command_must_end_as_the_page_says(self):
        self.expect_each_wrong(
            (block("sh", "./shardsim run absent.toml"), "status is 2, not 0"),
            (block("sh", "false\ntrue"), "status is 1, not 0"),
            (block("sh", "false | cat"), "status is 1, not 0"),
            (block("sh", "true", "exit 1"), "status is 0, not 1"),
            (block("sh", "false\nfalse", "exit 1"), "before the last"),
            (block("python", "raise SystemExit(4)"), "status is 4"),
            (
                block("python", "n = 5") + block("python", "def test_n():\n    exit(n)"),
                "status is 5",
            ),
        )

    def test_shown_output_must_be_printed(self):
        command = block("sh", "echo one two\necho three")
        self.expect_each_wrong(
            (block("text", "one two"), "output of no command"),
            (command + block("text", "one"), "does not print"),
            (block("text", "three\none two"), "does not print"),
            (block("text", "one … four"), "does not print"),
            (block("sh", "echo one", "skip slow") + block("text", "one two"), "is skipped"),
        )

    def test_flags_are_checked_even_where_nothing_runs(self):
        self.expect_each_wrong(
            (block("sh", "./shardsim plan x \\\n  --epochs 2", "skip slow"), "no flag --epochs"),
            (block("sh", "for i in 1; do shardsim walk; done", "skip slow"), "no command walk"),
            (block("sh", "mpirun bin/shardsim run --wrld=2", "skip slow"), "no flag --wrld"),
            ("| a |\n|---|\n| `./shardsim fuzz --minutes 1` |\n\n", "no flag --minutes"),
            ("Try `run --like torchrec`.\n\n", "no flag --like"),
            ("Try `shardsim --versions`.\n\n", "no flag --versions"),
        )

    def test_examples_must_be_real(self):
        self.expect_each_wrong(
            (block("cpp", "check();"), "must be marked"),
            (block("cpp", "check();", "from src/two.cpp"), "no src/two.cpp"),
            (block("cpp", "prepare(1, 2);\nreturn 1;", "from src/one.cpp"), "with: return 1;"),
            (block("cpp", "check();\n// …\nprepare(1,", "from src/one.cpp"), "with: prepare"),
            (block("toml", "steps = "), "not TOML"),
            (block("toml", "stepz = 1"), "status is 2"),
            (block("json", '{"a": 1}\n{"b"}'), "not JSON"),
        )

    def test_references_must_resolve(self):
        self.expect_each_wrong(
            ("[a](docs/absent.md)\n\n", "leads to no file"),
            ("[a](docs/other.md#twice-2)\n\n", "no heading #twice-2"),
            ("[a](#nowhere)\n\n", "no heading #nowhere"),
            ("![a](absent.png)\n\n", "leads to no file"),
            ('<img src="absent.png">\n\n', "leads to no file"),
            ("See `src/two.cpp`.\n\n", "no src/two.cpp"),
        )

    def test_a_mark_that_would_do_nothing_is_a_mistake(self):
        self.expect_each_wrong(
            (block("sh", "true", "skip"), "is no mark"),
            (block("sh", "true", "exits 1"), "is no mark"),
            (block("sh", "true", "with --cases 1"), "no such flag"),
            ("<!-- ci: exit 1 -->\nSome words.\n\n", "no code block follows"),
        )

    def test_what_the_machine_lacks_is_skipped_aloud(self):
        page = (
            block("sh", "false", "needs no-such-program")
            + block("sh", "cat mine.csv", "data real.csv as mine.csv")
            + block("text", "other")
        )
        output = self.check(page, 0)
        self.assertIn("no-such-program is not installed", output)
        self.assertIn("real.csv is absent", output)
        (self.folder / "shared/data").mkdir(parents=True)
        (self.folder / "shared/data/real.csv").write_text("real\n")
        self.assertIn("nearest: real", self.check(page, 1))

    def test_the_readme_lists_every_page(self):
        (self.root / "docs/lost.md").write_text("# Lost\n")
        self.assertIn("docs/lost.md:1: the README does not link", self.check("", 1))

    def test_the_guide_for_contributors_is_checked_too(self):
        (self.root / "CONTRIBUTING.md").write_text("# Contributing\n\n`src/absent.cpp`\n")
        output = self.check("[Contributing](CONTRIBUTING.md)", 1)
        self.assertIn("CONTRIBUTING.md:3: there is no src/absent.cpp", output)

    def test_a_missing_program_is_the_environments_fault(self):
        self.assertIn("not a program", self.check("", 3, program=str(self.folder / "none")))
